"""What the ops of all layers share: one pass's casts, and how they are saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.plan import OperandPlan, OperandSpec
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand, Parts
from octavo.kernels.runtime.backends import load_backend, process_rank
from octavo.ops.quantize import cast_matrix
from octavo.ops.weight_cache import cast_weight


class Casts:
    """The casts of one pass of one layer. Their matrices come from `as_source`."""

    def __init__(self, plan: OperandPlan, backend: str, dtype: torch.dtype, *state: Tensor | None) -> None:
        scales, amax, rng = state
        self.backend = backend
        self.state = CastState(scales, amax, rng, 0 if rng is None else process_rank())
        self.plain = plan.dtype or (torch.float32 if dtype == torch.float64 else dtype)

    def cast(
        self, matrix: Tensor, specs: tuple[OperandSpec, ...], sums: torch.dtype | None = None
    ) -> CastResult:
        return cast_matrix(
            self.backend, matrix, CastRequest(specs, matrix.dtype, self.plain, sums), self.state
        )

    def cast_weight(self, w: Tensor, matrix: Tensor, spec: OperandSpec) -> Operand:
        return cast_weight(
            self.backend, w, matrix, CastRequest((spec,), matrix.dtype, self.plain), self.state
        )

    def restore(self, saved: Sequence[Tensor], shape: tuple[int, int], spec: OperandSpec) -> Operand:
        # Hooks that offload saved tensors may give them back with other strides.
        codes, *rest = (part.contiguous() for part in saved)
        scales, tensor_scale = (None if part.shape == (0,) else part for part in rest)
        return load_backend(self.backend).restore((codes, scales, tensor_scale), shape, spec)


def as_source(matrix: Tensor) -> Tensor:
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def filled(parts: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op that writes to an argument must return only tensors, so None travels as an empty one."""
    return tuple([like.new_empty(0) if part is None else part for part in parts])


def as_saved(parts: Parts | None, like: Tensor) -> tuple[Tensor, ...]:
    """Scales travel flat: torch.compile would compile again whenever the tokens fill exactly one block."""
    codes, scales, tensor_scale = parts or (None, None, None)
    return filled((codes, None if scales is None else scales.view(-1), tensor_scale), like)
