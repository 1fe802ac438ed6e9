"""The scope in which a weight is cast once for all micro-batches."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from octavo.kernels.common.operands import CastRequest, CastState
from octavo.kernels.runtime.backends import is_capturing
from octavo.ops.process_hooks import after_step

# Each entry holds the storages whose identities are in its key, so that those cannot pass to others.
_casts: dict[Hashable, tuple[Any, object]] | None = None
Made = TypeVar("Made")
_open_scopes = Counter[int]()  # by thread
_scopes_lock = threading.Lock()


@contextlib.contextmanager
def reuse_weight_casts() -> Iterator[None]:
    """Cast each weight once inside a `with` block, however many micro-batches pass through it.

    The casts are kept until the block or an optimizer step ends, and they serve all threads. Do not write to
    weights through `.data` inside the block, since nothing can see such a write.
    """
    global _casts
    thread = threading.get_ident()
    with _scopes_lock:
        _open_scopes[thread] += 1
        _casts = {} if _casts is None else _casts
    listener = after_step.add(lambda *_: drop_weight_casts())
    try:
        yield
    finally:
        listener.remove()
        with _scopes_lock:
            _open_scopes[thread] -= 1
            if _open_scopes[thread] == 0:  # this thread may now write through `.data`
                del _open_scopes[thread]
                _casts = {} if _open_scopes else None


def drop_weight_casts() -> None:
    """Forget all kept casts. The table is replaced, not cleared, as another thread may be reading it."""
    global _casts
    if _casts is not None:
        with _scopes_lock:
            _casts = None if _casts is None else {}


def is_reusing() -> bool:
    return _casts is not None


def reused(purpose: Hashable, weights: Sequence[Tensor], state: CastState, make: Callable[[], Made]) -> Made:
    """Return `make()`, which derives something from `weights`. Inside the scope, it is called only once."""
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
    """Whether the cast gives the same codes each time, which stochastic rounding does not."""
    return not any(spec.cast and spec.cast.stochastic for spec in request.specs)
