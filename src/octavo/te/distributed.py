"""Implements tensor and sequence parallelism for the linear layers, and the tracker of RNG states."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from octavo.core.errors import TensorError, UsageError, require_integer
from octavo.te.context import checkpoint

__all__ = ["CudaRNGStatesTracker", "checkpoint", "prepare_te_modules_for_fsdp"]

Collective = Callable[[Tensor, Any], Tensor]
RngState = list[Tensor]  # of the CPU's generator, and of the current GPU's if there is one


def tensor_parallel_size(tp_group: Any, tp_size: int) -> int:
    """Return the size of the group, or `tp_size` if the group is to be set later."""
    if tp_group is None:
        require_integer("tp_size", tp_size, 1, 2**31 - 1)
        return tp_size
    if not isinstance(tp_group, dist.ProcessGroup):
        raise UsageError(f"tp_group must be a process group that this rank belongs to, not {tp_group!r}.")
    return tp_group.size()


def shard_size(what: str, size: int, tp_size: int) -> int:
    if size % tp_size:
        raise UsageError(f"{what}={size} cannot be split among {tp_size} ranks; choose a multiple of that.")
    return size // tp_size


def _same(x: Tensor, group: Any) -> Tensor:
    return x.view_as(x)


def _all_reduce(x: Tensor, group: Any) -> Tensor:
    dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=group)
    return total


def _all_gather(x: Tensor, group: Any) -> Tensor:
    whole = x.new_empty((len(x) * group.size(), *x.shape[1:]))
    dist.all_gather_into_tensor(whole, x.contiguous(), group)
    return whole


def _reduce_scatter(x: Tensor, group: Any) -> Tensor:
    if len(x) % group.size():
        raise TensorError(
            f"sequence_parallel splits the first axis among {group.size()} ranks, but its size is {len(x)}; "
            "pad it to a multiple of that."
        )
    part = x.new_empty((len(x) // group.size(), *x.shape[1:]))
    dist.reduce_scatter_tensor(part, x.contiguous(), group=group)
    return part


class _Exchange(torch.autograd.Function):
    """One collective in forward, and its adjoint in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(g, ctx.group), None, None, None


def to_columns(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """Return the whole input of a column-parallel GEMM. Backward sums its gradient over the ranks."""
    return _Exchange.apply(
        x, group, *((_all_gather, _reduce_scatter) if sequence_parallel else (_same, _all_reduce))
    )


def from_rows(y: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """Sum the outputs of a row-parallel GEMM over the ranks."""
    return _Exchange.apply(
        y, group, *((_reduce_scatter, _all_gather) if sequence_parallel else (_all_reduce, _same))
    )


def _rng_state() -> RngState:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_available() else [])]


def _set_rng_state(state: RngState) -> None:
    for restore, own in zip((torch.set_rng_state, torch.cuda.set_rng_state), state, strict=False):
        restore(own)


class CudaRNGStatesTracker:
    """Named streams of random numbers, so that ranks can draw different shards and the same dropout.

    A stream stands in for the generators of both the CPU and the current GPU.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all streams."""
        self._states: dict[str, RngState] = {}
        self._seeds: set[int] = set()

    def get_states(self) -> dict[str, RngState]:
        """Return the state of each stream."""
        return dict(self._states)

    def set_states(self, states: dict[str, RngState]) -> None:
        """Restore what `get_states` returned."""
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Start a stream, whose name and seed must both be new."""
        if name in self._states or seed in self._seeds:
            raise UsageError(f"The tracker already has a stream named {name!r} or seeded with {seed}.")
        devices = ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
        self._states[name] = [torch.Generator(own).manual_seed(seed).get_state() for own in devices]
        self._seeds.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draw from a stream inside a `with` block."""
        if name not in self._states:
            raise UsageError(f"The tracker has no stream named {name!r}; call add({name!r}, seed) first.")
        outer = _rng_state()
        _set_rng_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = _rng_state()
            _set_rng_state(outer)


def prepare_te_modules_for_fsdp(fsdp_root: nn.Module) -> None:
    """Check that a model is wrapped in FSDP. Its layers save no weight casts, so they need no more."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    if not isinstance(fsdp_root, FullyShardedDataParallel):
        raise UsageError(f"Wrap the {type(fsdp_root).__name__} in FullyShardedDataParallel first.")
