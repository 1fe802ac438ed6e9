"""The CPU kernel that expands all-gathered codes into a weight, [rows, cols], in one pass.

    value = ±amax for a block's largest code, else code · scale

The product is float32, rounded once to the weight's type. `kernels/reference/fsdp_gather.py` says why.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.formats import Format
from octavo.kernels.common.operands import block_extent
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.elements import SIGN, Codes, decode, magnitude_bits
from octavo.kernels.cpu.launch import Kernel, TaskRange
from octavo.kernels.cpu.simd import F32, I16, I32, LANES, Array, Value


class _Variant(NamedTuple):
    element: Format
    narrow: bool
    ragged: bool


@Kernel
def _fill_rows(variant: _Variant, assigned: TaskRange, *arguments: Value) -> None:
    out_at, codes_at, blocks_at, cols, tile_rows, tile_cols, across, count = arguments
    codes, blocks = Codes(codes_at, variant.element, cols, variant.ragged), Array(blocks_at, F32)
    out = Array(out_at, I16 if variant.narrow else F32)
    for row in simd.loop(assigned.first, assigned.last):
        for block in simd.loop(0, across):
            unit, largest_code, amax = (
                blocks[part * count + row // tile_rows * across + block] for part in range(3)
            )
            for col in simd.loop(block * tile_cols, simd.minimum((block + 1) * tile_cols, cols), LANES):
                left = cols - col if variant.ragged else None
                values = decode(codes.load(row, col, left), variant.element)
                largest = ((values.view(I32) & SIGN) | amax.view(I32)).view(F32)
                result = simd.where(magnitude_bits(values).view(F32) < largest_code, values * unit, largest)
                if variant.narrow:
                    bits = result.view(I32)
                    result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)
                out.store(row * cols + col, result, left)


def fill(out: Tensor, codes: Tensor, blocks: Tensor, cast: Cast) -> None:
    rows, cols = out.shape
    variant = _Variant(cast.element, out.dtype == torch.bfloat16, cols % LANES != 0)
    sizes = (cols, *block_extent(cast, out.shape, 1), blocks.shape[2], blocks[0].numel())
    _fill_rows.over_rows(variant, rows, cols, out, codes, blocks, *sizes)


def kernels() -> dict[str, Callable[..., object]]:
    return {"numba": fill}
