"""Casts a weight once for all micro-batches: inside a scope, or for as long as its layer asks."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo.kernels.common.operands import CastRequest, CastState
from octavo.kernels.runtime.backends import is_capturing
from octavo.ops.process_hooks import after_step

# An entry goes when a storage whose identity is in its key does, since that identity may pass to another.
_casts: dict[Hashable, tuple[Any, object]] | None = None
Made = TypeVar("Made")
_open_scopes = Counter[int]()  # by thread
_scopes_lock = threading.Lock()
# The table of each `KeptCasts`, with one entry for each purpose, and whose table each weight's casts go to.
# Weights are found by storage and offset, since a flat buffer may hold several.
_kept_tables: dict[int, dict[Hashable, tuple[Any, ...]]] = {}
_keeper_of: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, int]] = weakref.WeakKeyDictionary()
_keepers = itertools.count()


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


class KeptCasts:
    """Keeps the casts of some weights until it is cleared or freed, or an optimizer steps."""

    def __init__(self) -> None:
        self._number = next(_keepers)
        table = _kept_tables[self._number] = {}
        self.clear = table.clear
        self._listener = after_step.add(torch.compiler.disable(lambda *_: table.clear()))
        weakref.finalize(self, _kept_tables.pop, self._number)

    def keep(self, weight: Tensor) -> None:
        _keeper_of.setdefault(weight.untyped_storage(), {})[weight.storage_offset()] = self._number

    def keeps(self, weight: Tensor) -> bool:
        return _keeper(weight) == self._number

    def __reduce__(self) -> tuple[Any, ...]:
        """Become None in a copy or a pickle."""
        return type(None), ()


def _keeper(weight: Tensor) -> int:
    return _keeper_of.get(weight.untyped_storage(), {}).get(weight.storage_offset(), -1)


def stop_keeping(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        _keeper_of.get(weight.untyped_storage(), {}).pop(weight.storage_offset(), None)


def drop_weight_casts() -> None:
    """Forget all kept casts. The scope's table is replaced, as another thread may be reading it."""
    global _casts
    for table in [*_kept_tables.values()]:
        table.clear()
    if _casts is not None:
        with _scopes_lock:
            _casts = None if _casts is None else {}


def is_reusing() -> bool:
    return _casts is not None or len(_kept_tables) > 0


def reused(purpose: Hashable, weights: Sequence[Tensor], state: CastState, make: Callable[[], Made]) -> Made:
    """Return `make()`, which derives something from `weights`. It runs once while their casts are kept."""
    casts = _casts
    kept = _kept_tables.get(_keeper(weights[0])) if _kept_tables else None
    if casts is None and kept is None:
        return make()
    # Storages keep their identity through recomputation, FSDP's gathers and torch.compile; tensors do not.
    owners = [tensor.untyped_storage() for tensor in (*weights, state.scales) if tensor is not None]
    views = [
        (w.storage_offset(), w.shape, w.stride(), None if w.is_inference() else w._version) for w in weights
    ]
    modes = state.amax is None, is_capturing(weights[0].device), torch.is_inference_mode_enabled()
    key = (purpose, *map(id, owners), *views, modes)
    if kept is not None:  # nothing ends this table's life, so a new cast must replace the old
        if (last := kept.get(place := (purpose, id(owners[0]), views[0][0]))) is None or last[2] != key:
            last = kept[place] = make(), owners, key
        return last[0]
    assert casts is not None
    if (entry := casts.get(key)) is None:
        forget = functools.partial(_forget, key)
        entry = casts[key] = make(), [weakref.ref(owner, forget) for owner in owners]
    return entry[0]


def _forget(key: Hashable, _: object) -> None:
    if (casts := _casts) is not None:
        casts.pop(key, None)


def is_reusable(request: CastRequest) -> bool:
    """Whether the cast gives the same codes each time, which stochastic rounding does not.

    An operand that is the weight itself is not worth keeping, and would keep a temporary weight alive.
    """
    unchanged = request.source_dtype == request.plain_dtype
    return not any(spec.cast.stochastic if spec.cast else unchanged for spec in request.specs)
