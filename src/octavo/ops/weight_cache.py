"""The scope in which a weight is cast once for all micro-batches."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.kernels.common.operands import CastRequest, CastState
from octavo.kernels.runtime.backends import is_capturing

# Each entry holds the storages whose identities are in its key, so that those cannot pass to others.
_casts: dict[Hashable, tuple[Any, object]] | None = None
Made = TypeVar("Made")


@contextlib.contextmanager
def reuse_weight_casts() -> Iterator[None]:
    """Cast each weight once inside the block, however many micro-batches pass through it.

    The casts are kept until the block or an optimizer step ends. Do not write to weights through `.data`
    inside it: nothing can see such a write. It holds for all threads.
    """
    global _casts
    if _casts is not None:
        yield
        return
    _casts = {}
    hook = register_optimizer_step_post_hook(lambda *_: drop_weight_casts())
    try:
        yield
    finally:
        hook.remove()
        _casts = None


def drop_weight_casts() -> None:
    if _casts is not None:
        _casts.clear()


def is_reusing() -> bool:
    return _casts is not None


def reused(purpose: Hashable, weights: Sequence[Tensor], state: CastState, make: Callable[[], Made]) -> Made:
    """What `make` derives from some weights; inside the scope, what it gave for them before."""
    casts = _casts
    if casts is None:
        return make()
    # Storages keep their identity through recomputation, FSDP's gathers and torch.compile; tensors do not.
    owners = [tensor.untyped_storage() for tensor in (*weights, state.scales) if tensor is not None]
    views = [
        (w.storage_offset(), w.shape, w.stride(), None if w.is_inference() else w._version) for w in weights
    ]
    key = (purpose, *map(id, owners), *views, state.amax is None, is_capturing(weights[0].device))
    if (entry := casts.get(key)) is None:
        entry = casts[key] = make(), owners
    return entry[0]


def is_reusable(request: CastRequest) -> bool:
    return not any(spec.cast and spec.cast.stochastic for spec in request.specs)
