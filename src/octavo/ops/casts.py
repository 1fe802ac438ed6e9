"""Helpers that the ops of all layers share, for passing operands and scaling state through the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.operands import CastState, Parts
from octavo.kernels.runtime.backends import process_rank


def as_source(matrix: Tensor) -> Tensor:
    """Return a matrix as the cast kernels read it: contiguous, and no wider than float32."""
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def none_as_empty(parts: Sequence[Tensor | None], like: Tensor) -> Any:
    """Replace each None with an empty tensor. An op that writes to an argument may return only tensors."""
    return tuple([like.new_empty(0) if part is None else part for part in parts])


def empty_as_none(parts: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Undo `none_as_empty`."""
    return tuple([None if part is None or part.shape == (0,) else part for part in parts])


def made_contiguous(parts: Sequence[Tensor | None]) -> list[Any]:
    """Make saved tensors contiguous, since hooks that offload them may change their strides."""
    return [None if part is None else part.contiguous() for part in parts]


def flat_parts(parts: Parts) -> Parts:
    """Flatten block scales. Otherwise torch.compile recompiles whenever the tokens fill just one block."""
    codes, scales, tensor_scale = parts
    return parts if scales is None or scales.ndim < 2 else (codes, scales.view(-1), tensor_scale)


def as_saved(parts: Parts | None, like: Tensor) -> Any:
    """Return an operand's three parts as a registered op returns them."""
    return none_as_empty(flat_parts(parts) if parts else (None,) * 3, like)


def source_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type that a cast reads. No cast reads float64."""
    return torch.float32 if dtype == torch.float64 else dtype


def cast_state(scales: Tensor | None, amax: Tensor | None, rng: Tensor | None, *siblings: Any) -> CastState:
    """Build the state from a registered op's arguments. `siblings` is their amaxes and their scales."""
    of_siblings: Any = map(tuple, siblings)
    return CastState(scales, amax, rng, 0 if rng is None else process_rank(), *of_siblings)


def count_backward(state: CastState, passes: int = 1) -> None:
    """Advance the RNG state, so that stochastic rounding draws new bits in the next backward pass."""
    if state.rng is not None:
        state.rng[1].add_(passes)
