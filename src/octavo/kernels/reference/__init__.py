"""Plain PyTorch on any device: the readable definition of each op, and the other back ends' oracle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.plan import Use
from octavo.core.recipe import Product
from octavo.kernels.operands import CastState, Dense, Operand, empty_codes, rotated_shape
from octavo.kernels.reference.dequantize import dequantize
from octavo.kernels.reference.matmul import matmul
from octavo.kernels.reference.quantize import quantize
from octavo.kernels.reference.rotate import rotate

__all__ = ["dequantize", "empty_kept_codes", "is_native", "kept_layout", "matmul", "prepare", "quantize"]


def prepare(x: Tensor, uses: Sequence[Use], state: CastState, dtype: torch.dtype) -> list[Operand]:
    operands: list[Operand] = []
    for use in uses:
        source = rotate(x, use.axis) if use.product.rotate else x
        operands.append(quantize(source, use, state) if use.cast else Dense(source.to(dtype), use.axis))
    return operands


def kept_layout(shape: tuple[int, ...], use: Use, device: torch.device) -> tuple[tuple[int, ...], int]:
    return rotated_shape(shape, use.axis) if use.product.rotate else tuple(shape), use.axis


def empty_kept_codes(shape: tuple[int, ...], use: Use, device: torch.device) -> Tensor:
    assert use.cast is not None
    return empty_codes(use.cast, kept_layout(shape, use, device)[0], device)


def is_native(product: Product, device: torch.device) -> bool:
    return False
