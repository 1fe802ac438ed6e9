"""The Triton kernel that expands all-gathered codes into a weight, [rows, cols], in one pass.

    value = ±amax for a block's largest code, else code · scale

The product is float32, rounded once to the weight's type. `kernels/reference/fsdp_gather.py` says why.
"""

import torch
import triton
import triton.language as tl

from octavo.core.cast import Cast
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda.elements import Tensor, bits_of, decode, float_of, load_codes, store_rows
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.tiles import tile_corner
from octavo.kernels.runtime.registry import Kernel

_ROWS, _COLS = tl.constexpr(16), tl.constexpr(256)


@triton.jit(do_not_specialize=["rows", "tiles_across", "across", "count"])
def gathered_weight_kernel(
    out: Tensor,
    codes: Tensor,
    blocks: Tensor,
    rows: Tensor,
    cols: Tensor,
    pitch: Tensor,
    tiles_across: Tensor,
    across: Tensor,
    count: Tensor,
    ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program expands one tile. `BLOCK` is the size of the cast's square blocks, or None."""
    first, left = tile_corner(tl.program_id(0), tiles_across, _ROWS, _COLS)
    row, col = first + tl.arange(0, _ROWS)[:, None], left + tl.arange(0, _COLS)[None, :]
    values = decode(load_codes(codes, row, left, rows, pitch, _COLS, ELEMENT.bits), ELEMENT)
    if BLOCK is not None:  # a multiple of `_ROWS`, so the tile lies in one row of blocks
        blocks += first // BLOCK * across + tl.minimum(col // BLOCK, across - 1)
    unit, largest_code, amax = tl.load(blocks), tl.load(blocks + count), tl.load(blocks + 2 * count)
    largest = float_of((bits_of(values) >> 31 << 31) | bits_of(amax))
    result = tl.where(tl.abs(values) < largest_code, values * unit, largest)
    store_rows(out, result.to(out.dtype.element_ty), row, left, rows, cols)


def fill(out: torch.Tensor, codes: torch.Tensor, blocks: torch.Tensor, cast: Cast) -> None:
    rows, cols = out.shape
    down, tiles_across = ceil_div(rows, _ROWS.value), ceil_div(cols, _COLS.value)
    sizes = (rows, cols, codes.shape[1], tiles_across, blocks.shape[2], blocks[0].numel())
    variant = (cast.element, cast.block[0] if cast.block else None)
    run = launcher(gathered_weight_kernel, out.device, *variant, num_warps=4)
    run(down * tiles_across, out, codes, blocks, *sizes)


def kernels() -> dict[str, Kernel]:
    return {"triton": fill}
