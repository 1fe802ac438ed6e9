"""What the ops of all layers share: one pass's casts, and how they are saved."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandPlan, OperandSpec
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand, Parts
from octavo.kernels.runtime.backends import load_backend, process_rank
from octavo.ops.quantize import cast_matrix
from octavo.ops.weight_cache import is_reusable, reused


class Casts:
    """The casts of one pass of one layer. Their matrices come from `as_source`."""

    def __init__(self, plan: OperandPlan, backend: str, dtype: torch.dtype, *state: Any) -> None:
        self.backend = backend
        self.state = cast_state(*state)
        self.plain = plan.dtype or source_dtype(dtype)

    def cast(
        self, matrix: Tensor, specs: tuple[OperandSpec, ...], sums: torch.dtype | None = None
    ) -> CastResult:
        return cast_matrix(
            self.backend, matrix, CastRequest(specs, matrix.dtype, self.plain, sums), self.state
        )

    def cast_weight(self, w: Tensor, matrix: Tensor, spec: OperandSpec) -> Operand:
        request = CastRequest((spec,), matrix.dtype, self.plain)
        cast = functools.partial(cast_matrix, self.backend, matrix, request, self.state)
        return (reused((self.backend, request), (w,), self.state, cast) if is_reusable(request) else cast())[
            0
        ][0]

    def restore(self, saved: Sequence[Tensor], shape: tuple[int, int], spec: OperandSpec) -> Operand:
        restore = load_backend(self.backend).restorer(shape, spec, self.plain, saved[0].device)
        return restore(*made_contiguous(unfilled(saved)))


def as_source(matrix: Tensor) -> Tensor:
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def filled(parts: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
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


def as_saved(parts: Parts | None, like: Tensor) -> tuple[Tensor, ...]:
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
