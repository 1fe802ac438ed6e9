"""The CPU back end: vectorised, threaded Numba kernels that give the reference's bits at the speed of memory.

Kernels are written in the notation of `simd.py`, and `launch.py` compiles and runs them. A CPU cannot
multiply FP8, so a cast writes the rounded values in float32 for the GEMM, and packed codes only for saving.
"""

from collections.abc import Sequence

import torch

from octavo.core.operand_plan import OperandSpec
from octavo.kernels import reference
from octavo.kernels.common import precision
from octavo.kernels.common.operands import Operand, Parts, Restorer, hadamard_shape
from octavo.kernels.cpu.bf16_range import bounds_from_scales
from octavo.kernels.cpu.dense import Rounded, as_dense
from octavo.kernels.cpu.matmul import describe

reference_cast, reference_gemm, values = reference.reference_cast, reference.reference_gemm, reference.values
empty_saved = reference.empty_saved

__all__ = ["describe"]


def to_parts(operand: Operand) -> Parts:
    values, scale, _ = as_dense(operand).parts
    # The scale is copied, since the saved codes may have the same one and an op's outputs must not alias.
    return values, None if scale is None else scale.reshape(-1).clone(), None


def empty_parts(shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device) -> Parts:
    assert spec.cast is not None
    size = hadamard_shape(tuple(shape), spec.axis) if spec.product.rotate else tuple(shape)
    values, scale = torch.empty(size, dtype=torch.float32, device=device), None
    if spec.cast.scale == "e4m3" or precision.scale_follows_gemm(spec.cast):
        scale = values.new_empty(size[0] if spec.cast.block == (1, -1) and spec.cast.scale != "e4m3" else 1)
    return values, scale, None


def restorer(shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device) -> Restorer:
    if spec.keep:
        return reference.restorer(shape, spec, plain, device)
    bounds = None if spec.cast is None else bounds_from_scales(spec.cast, None)
    return lambda values, scale, _: Rounded(
        values, spec.axis, None if scale is None else scale.view(-1, 1), bounds
    )
