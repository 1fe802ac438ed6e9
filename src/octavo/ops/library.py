"""Registers Octavo's ops with PyTorch.

torch.compile and dispatch modes see the registered ops, while eager code calls their functions directly. The
compiler's disk cache knows an op only by name, so the number in a name must rise when its schema or its
output shapes change.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import OctavoError
from octavo.kernels.runtime.registry import Kernel
from octavo.kernels.runtime.torch_internals import in_dispatch_mode, in_functorch_transform, is_zero_tensor

Arguments = SimpleNamespace  # a registered op's arguments, by name

_library = torch.library.Library("octavo", "FRAGMENT")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_pending: dict[int, Callable[..., Sequence[Tensor | None]]] = {}
_tickets = itertools.count()


def are_plain(*arguments: Any) -> bool:
    """Whether a kernel can read each tensor's memory as it lies, with no help from the dispatcher."""
    for x in arguments:
        if type(x) in _PLAIN_TYPES:
            if x.is_meta or x.is_neg() or is_zero_tensor(x):
                return False
        elif isinstance(x, Tensor) or (type(x) is list and not are_plain(*x)):
            return False
    return True


def runs_directly(*arguments: Any) -> bool:
    """Whether an op may skip the dispatcher: nothing traces or transforms it, and its tensors are plain."""
    if torch.compiler.is_compiling() or in_dispatch_mode():
        return False
    return are_plain(*arguments) and not in_functorch_transform()


def register(name: str, function: Kernel, shapes: Kernel, mutates: Sequence[str] = ()) -> Kernel:
    """Register `function` as `torch.ops.octavo.<name>`, with the schema that its annotations give.

    `shapes` is the op's fake implementation, and gets the op's arguments by name. The returned function
    skips the dispatcher wherever nothing needs it.
    """
    names = list(inspect.signature(function).parameters)
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _library.impl(name, function, "CompositeExplicitAutograd")

    def fake(*arguments: Any) -> Any:
        return shapes(Arguments(**dict(zip(names, arguments, strict=True))))

    torch.library.register_fake(f"octavo::{name}", fake, lib=_library)
    registered = getattr(torch.ops.octavo, name).default

    # A backward op also advances the RNG state, and is never recomputed.
    may_be_recomputed = "amax" in mutates and "rng" not in mutates

    def op(*arguments: Any) -> Any:
        if runs_directly(*arguments):
            return function(*arguments)
        if may_be_recomputed and torch.compiler.is_compiling():
            return _with_fresh_amax(registered, dict(zip(names, arguments, strict=True)))
        return registered(*arguments)

    return op


def _with_fresh_amax(op: Kernel, arguments: dict[str, Any]) -> Any:
    """Let a forward op record into zeros, and then merge those into the layers' amaxes.

    Compiled activation checkpointing saves an op's inputs to run it again. If the layer's own amax were among
    them, a second forward pass would change it, and the first pass's backward would refuse to run.
    """
    if arguments["amax"] is None:
        return op(*arguments.values())
    targets = [arguments["amax"], *arguments.get("sibling_amaxes", ())]
    arguments["amax"] = recorded = torch.zeros(
        targets[0].shape, dtype=torch.float32, device=targets[0].device
    )
    if "sibling_amaxes" in arguments:
        arguments["sibling_amaxes"] = []
    results = op(*arguments.values())
    for target in targets:
        target.clamp_(min=recorded)
    return results


def as_one_op(
    function: Callable[..., Sequence[Tensor | None]], unchecked: Sequence[Tensor], *tensors: Tensor | None
) -> Sequence[Any]:
    """Call `function(*tensors)` so that a dispatch mode, which cannot see its kernels, sees one op.

    Selective checkpointing would otherwise replay a buffer that a kernel has changed in place. All tensors
    but those in `unchecked` are known to be plain.
    """
    if not in_dispatch_mode() and (not unchecked or are_plain(*unchecked)):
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
    # A list of tensors cannot hold None, and no real result is boolean.
    absent = torch.empty(0, dtype=torch.bool)
    return [absent if result is None else result for result in _pending[ticket](*tensors)]


_library.define("planned_v1(Tensor?[] tensors, int ticket) -> Tensor[]")
_library.impl("planned_v1", _run_pending, "CompositeExplicitAutograd")
