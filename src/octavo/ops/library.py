"""Registers Octavo's ops with PyTorch. The compiler and dispatch modes see those; eager code calls past them.

The compiler's disk cache knows an op only by name, so a name's number must rise when its shapes change.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import OctavoError
from octavo.kernels.runtime.registry import Kernel

_library = torch.library.Library("octavo", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_pending: dict[int, Callable[..., Sequence[Tensor | None]]] = {}
_tickets = itertools.count()


def are_plain(*arguments: Any) -> bool:
    """Whether a kernel can read each tensor's memory as it lies, with no help from the dispatcher."""
    for x in arguments:
        if type(x) in _PLAIN_TYPES:
            if x.is_meta or x.is_neg() or x._is_zerotensor():
                return False
        elif isinstance(x, Tensor) or (type(x) is list and not are_plain(*x)):
            return False
    return True


def runs_directly(*arguments: Any) -> bool:
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return are_plain(*arguments) and not torch._C._are_functorch_transforms_active()


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for arguments that run directly, without its look at each for `torch.func`'s sake."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def register(name: str, schema: str, function: Kernel, shapes: Kernel) -> Kernel:
    """Gives the op, which spares the dispatcher wherever nothing needs it."""
    _library.define(name + schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"octavo::{name}", shapes, lib=_library)
    registered = getattr(torch.ops.octavo, name).default

    def op(*arguments: Any) -> Any:
        return function(*arguments) if runs_directly(*arguments) else registered(*arguments)

    return op


def as_one_op(
    function: Callable[..., Sequence[Tensor | None]], unchecked: Sequence[Tensor], *tensors: Tensor | None
) -> Sequence[Any]:
    """`function(*tensors)`, which a dispatch mode sees as one op, since it cannot see the kernels inside.

    Selective checkpointing would otherwise replay a buffer that a kernel has changed in place. All
    tensors but those in `unchecked` are known to be plain.
    """
    if not torch._C._len_torch_dispatch_stack() and (not unchecked or are_plain(*unchecked)):
        return function(*tensors)
    _pending[ticket := next(_tickets)] = function
    try:
        results = torch.ops.octavo.planned_v1(tensors, ticket)
    finally:
        del _pending[ticket]
    return [None if result.dtype == torch.bool else result for result in results]


def _run_pending(tensors: list[Tensor | None], ticket: int) -> list[Tensor]:
    if ticket not in _pending:
        raise OctavoError("A fused layer's op cannot be replayed from a trace; use torch.compile instead.")
    absent = torch.empty(0, dtype=torch.bool)
    return [absent if result is None else result for result in _pending[ticket](*tensors)]


_library.define("planned_v1(Tensor?[] tensors, int ticket) -> Tensor[]")
_library.impl("planned_v1", _run_pending, "CompositeExplicitAutograd")
