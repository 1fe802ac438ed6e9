"""What the ops of all layers share: one pass's casts, and how they are saved."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.plan import Plan, Use
from octavo.kernels import ops
from octavo.kernels.dispatch import load_backend, process_rank
from octavo.kernels.operands import CastRequest, CastResult, CastState, Operand, Parts
from octavo.kernels.reuse import cast_weight


class Casts:
    """The casts of one pass of one layer. Their matrices come from `as_source`."""

    def __init__(self, plan: Plan, backend: str, dtype: torch.dtype, *state: Tensor | None) -> None:
        scales, amax, stream = state
        self.backend = backend
        self.state = CastState(scales, amax, stream, 0 if stream is None else process_rank())
        self.plain = plan.dtype or (torch.float32 if dtype == torch.float64 else dtype)

    def cast(self, matrix: Tensor, uses: tuple[Use, ...], sums: torch.dtype | None = None) -> CastResult:
        return ops.cast(self.backend, matrix, CastRequest(uses, matrix.dtype, self.plain, sums), self.state)

    def cast_weight(self, w: Tensor, matrix: Tensor, use: Use) -> Operand:
        return cast_weight(self.backend, w, matrix, CastRequest((use,), matrix.dtype, self.plain), self.state)

    def restore(self, kept: Sequence[Tensor], shape: tuple[int, int], use: Use) -> Operand:
        # Hooks that offload saved tensors may give them back with other strides.
        codes, *rest = (part.contiguous() for part in kept)
        scales, tensor_scale = (None if part.shape == (0,) else part for part in rest)
        return load_backend(self.backend).restore((codes, scales, tensor_scale), shape, use)


def as_source(matrix: Tensor) -> Tensor:
    return (matrix.float() if matrix.dtype == torch.float64 else matrix).contiguous()


def filled(parts: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op that writes to an argument must return only tensors, so None travels as an empty one."""
    return tuple([like.new_empty(0) if part is None else part for part in parts])


def as_saved(parts: Parts | None, like: Tensor) -> tuple[Tensor, ...]:
    """Scales travel flat: torch.compile would compile again whenever the tokens fill exactly one block."""
    codes, scales, tensor_scale = parts or (None, None, None)
    return filled((codes, None if scales is None else scales.view(-1), tensor_scale), like)
