"""What the ops of all layers share: one pass's casts, and how they are saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.operands import CastState, Parts
from octavo.kernels.runtime.backends import process_rank


def as_source(matrix: Tensor) -> Tensor:
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def filled(parts: Sequence[Tensor | None], like: Tensor) -> Any:
    """An op that writes to an argument must return only tensors, so None travels as an empty one."""
    return tuple([like.new_empty(0) if part is None else part for part in parts])


def unfilled(parts: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple([None if part is None or part.shape == (0,) else part for part in parts])


def made_contiguous(parts: Sequence[Tensor | None]) -> list[Any]:
    """Hooks that offload saved tensors may give them back with other strides."""
    return [None if part is None else part.contiguous() for part in parts]


def flat_parts(parts: Parts) -> Parts:
    """Block scales travel flat: torch.compile would compile again whenever the tokens fill one block."""
    codes, scales, tensor_scale = parts
    return parts if scales is None or scales.ndim < 2 else (codes, scales.view(-1), tensor_scale)


def as_saved(parts: Parts | None, like: Tensor) -> Any:
    return filled(flat_parts(parts) if parts else (None,) * 3, like)


def source_dtype(dtype: torch.dtype) -> torch.dtype:
    """No cast reads float64."""
    return torch.float32 if dtype == torch.float64 else dtype


def cast_state(scales: Tensor | None, amax: Tensor | None, rng: Tensor | None, *siblings: Any) -> CastState:
    """From a registered op's arguments. `siblings` is their amaxes and their scales."""
    return CastState(scales, amax, rng, 0 if rng is None else process_rank(), *map(tuple, siblings))


def count_backward(state: CastState, passes: int = 1) -> None:
    """Stochastic rounding draws new bits in the next backward pass."""
    if state.rng is not None:
        state.rng[1].add_(passes)
