"""The CPU kernel of dequantisation: value = code · scale / tensor_scale, in float32, on [rows, cols]."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.kernels.common.operands import Quantized, block_extent
from octavo.kernels.common.precision import scale_follows_gemm
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.elements import Codes, decode, saturate
from octavo.kernels.cpu.launch import Kernel, TaskRange
from octavo.kernels.cpu.scales import compiled_as, scale_values, stored_type
from octavo.kernels.cpu.scratch import scratch_matrix
from octavo.kernels.cpu.simd import F32, LANES, Array, Value


class _Variant(NamedTuple):
    cast: Cast
    ragged: bool
    scale_per_column: bool
    for_gemm: bool


@Kernel
def _decode_rows(variant: _Variant, assigned: TaskRange, *arguments: Value) -> None:
    """Decode some rows. A block of whole vectors has one scale; otherwise each column loads its own."""
    codes_at, scales_at, tensor_scale_at, values_at, cols, tile_rows, tile_cols = arguments
    cast = variant.cast
    codes, values = Codes(codes_at, cast.element, cols, variant.ragged), Array(values_at, F32)
    scales, per_row = Array(scales_at, stored_type(cast)), (cols + tile_cols - 1) // tile_cols
    scaled = cast.scale != "none" and not (variant.for_gemm and scale_follows_gemm(cast))
    divisor = Array(tensor_scale_at, F32)[0] if cast.scale == "e4m3" and not variant.for_gemm else None

    def remaining(col: Value) -> Value | None:
        return cols - col if variant.ragged else None

    def write(row: Value, col: Value, scale: Value | None) -> None:
        vector = decode(codes.load(row, col, remaining(col)), cast.element)
        if scale is not None:
            vector = saturate(vector * scale if divisor is None else vector * scale / divisor)
        values.store(row * cols + col, vector, remaining(col))

    for row in simd.loop(assigned.first, assigned.last):
        first_scale = row // tile_rows * per_row
        if variant.scale_per_column or not scaled:
            for col in simd.loop(0, cols, LANES):
                stored = scales.load(first_scale + col, remaining(col)) if scaled else None
                write(row, col, None if stored is None else scale_values(stored, cast))
            continue
        for block in simd.loop(0, per_row):
            scale = scale_values(scales[first_scale + block], cast)
            for col in simd.loop(block * tile_cols, simd.minimum((block + 1) * tile_cols, cols), LANES):
                write(row, col, scale)


def dequantize(matrix: Quantized, *, for_gemm: bool = False) -> Tensor:
    """Return the values. With `for_gemm`, the scales that can multiply the GEMM's result are left out."""
    rows, cols = matrix.shape
    values = (
        scratch_matrix(rows, cols) if for_gemm else matrix.codes.new_empty((rows, cols), dtype=torch.float32)
    )
    tile_rows, tile_cols = block_extent(matrix.cast, matrix.shape, matrix.axis)
    scales, per_column = matrix.scales, tile_cols % LANES != 0 and tile_cols != cols
    if per_column and tile_cols > 1 and scales is not None:
        scales, tile_cols = scales.repeat_interleave(tile_cols, 1)[:, :cols].contiguous(), 1
    variant = _Variant(compiled_as(matrix.cast), cols % LANES != 0, per_column, for_gemm)
    buffers = (matrix.codes, scales, matrix.tensor_scale, values)
    _decode_rows.over_rows(variant, rows, cols, *buffers, cols, tile_rows, tile_cols)
    return values


def kernels() -> dict[str, Callable[..., object]]:
    return {"numba": dequantize}
