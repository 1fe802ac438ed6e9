"""Vectorised, threaded Numba kernels that give `reference`'s bits at the speed of memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.plan import Use
from octavo.kernels import reference
from octavo.kernels.cpu.dequantize import dequantize
from octavo.kernels.cpu.matmul import matmul, rounded_operand
from octavo.kernels.cpu.quantize import CastLaunch
from octavo.kernels.cpu.rotate import rotate
from octavo.kernels.operands import CastState, Dense, Operand, Quantized, sharing_groups
from octavo.kernels.reference import empty_kept_codes, is_native, kept_layout

__all__ = ["dequantize", "empty_kept_codes", "is_native", "kept_layout", "matmul", "prepare", "quantize"]


def quantize(x: Tensor, use: Use, state: CastState) -> Quantized:
    if x.numel() == 0 or x.is_meta:
        return reference.quantize(x, use, state)
    return CastLaunch(x, use, state, codes=True, values=False).quantized(use.axis)


def prepare(x: Tensor, uses: Sequence[Use], state: CastState, dtype: torch.dtype) -> list[Operand]:
    """Only a kept use gets codes. The others go straight to the rounded values that the product reads."""
    operands: list[Operand] = []
    for group in sharing_groups(uses):
        first = group[0]
        source = rotate(x, first.axis) if first.product.rotate else x
        if first.cast is None:
            values, exact = source.to(dtype).float(), dtype == torch.bfloat16
            operands += [Dense(values, use.axis, exact_in_bf16=exact) for use in group]
        elif x.numel() == 0:
            operands += [reference.quantize(source, use, state) for use in group]
        else:
            kept = [use.keep for use in group]
            done = CastLaunch(source, first, state, codes=any(kept), values=not all(kept))
            operands += [
                done.quantized(use.axis)
                if use.keep or done.values is None
                else rounded_operand(done.values, first.cast, done.scales, done.tensor_scale, use.axis)
                for use in group
            ]
    return operands
