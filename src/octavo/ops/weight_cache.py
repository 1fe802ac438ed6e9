"""The scope in which a weight is cast once for all micro-batches."""

import contextlib
from collections.abc import Hashable, Iterator

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.kernels.common.operands import CastRequest, CastState, Operand
from octavo.kernels.runtime.backends import is_capturing
from octavo.ops.quantize import cast_matrix

# Each entry holds the storages whose identities are in its key, so that those cannot pass to others.
_casts: dict[Hashable, tuple[Operand, object]] | None = None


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


def cast_weight(backend: str, w: Tensor, source: Tensor, request: CastRequest, state: CastState) -> Operand:
    """`source` is `w` as the kernels read it."""
    casts, cast = _casts, request.specs[0].cast
    if casts is None or (cast is not None and cast.stochastic):
        return cast_matrix(backend, source, request, state)[0][0]
    # Storages keep their identity through recomputation, FSDP's gathers and torch.compile; tensors do not.
    owners = [tensor.untyped_storage() for tensor in (w, state.scales) if tensor is not None]
    version = None if w.is_inference() else w._version
    capturing = is_capturing(w.device)
    weight = (*map(id, owners), w.storage_offset(), w.shape, w.stride(), version)
    key = (backend, request, weight, state.amax is None, capturing)
    if key not in casts:
        casts[key] = cast_matrix(backend, source, request, state)[0][0], owners
    return casts[key][0]
