"""Plain PyTorch on any device: the readable definition of each op, and the other back ends' oracle."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.common.operands import (
    CastRequest,
    CastResult,
    CastState,
    Dense,
    Operand,
    Parts,
    Quantized,
    Restorer,
    empty_codes,
    empty_scales,
    hadamard_shape,
    scales_shape,
)
from octavo.kernels.reference.dequantize import dequantize
from octavo.kernels.reference.hadamard import hadamard
from octavo.kernels.reference.matmul import matmul, values
from octavo.kernels.reference.quantize import quantize

__all__ = ["dequantize", "hadamard", "matmul", "quantize", "values"]


def reference_cast(x: Tensor, request: CastRequest, state: CastState) -> CastResult:
    """Cast `x` for each spec of the request, after a Hadamard transform where its GEMM has one."""
    operands: list[Operand] = []
    for spec in request.specs:
        source = hadamard(x, spec.axis) if spec.product.rotate else x
        operands.append(
            quantize(source, spec, state) if spec.cast else Dense(source.to(request.plain_dtype), spec.axis)
        )
    return operands, column_sums(x, request.sums_dtype)


def column_sums(x: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    return None if dtype is None else x.sum(0, dtype=torch.promote_types(x.dtype, dtype)).to(dtype)


reference_gemm = matmul


def _saved_shape(shape: Sequence[int], spec: OperandSpec) -> tuple[int, ...]:
    return hadamard_shape(tuple(shape), spec.axis) if spec.product.rotate else tuple(shape)


def empty_saved(shape: Sequence[int], spec: OperandSpec, device: torch.device) -> Parts:
    assert spec.cast is not None
    saved = _saved_shape(shape, spec)
    scales, tensor_scale = empty_scales(spec.cast, (1, 1), spec.axis, device)
    if scales is not None and scales.ndim:
        scales = scales.new_empty(math.prod(scales_shape(spec.cast, saved, spec.axis)))
    return empty_codes(spec.cast, saved, device), scales, tensor_scale


def to_parts(operand: Operand) -> Parts:
    return operand.parts


def empty_parts(shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device) -> Parts:
    return empty_saved(shape, spec, device)


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    return False, "plain PyTorch, with float32 GEMMs"


def restorer(shape: Sequence[int], spec: OperandSpec, plain: torch.dtype, device: torch.device) -> Restorer:
    cast, saved = spec.cast, _saved_shape(shape, spec)
    assert cast is not None
    grid = scales_shape(cast, saved, spec.axis)
    return lambda codes, scales, tensor_scale: Quantized(
        codes, None if scales is None else scales.view(grid), tensor_scale, cast, saved, spec.axis
    )
