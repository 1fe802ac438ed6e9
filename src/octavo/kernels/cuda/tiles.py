"""Triton functions that locate and load a tile, and turn it so that the summed axis is last."""

import triton
import triton.language as tl

from octavo.kernels.common.operands import NEGATIVE_SIGN_BITS
from octavo.kernels.cuda.elements import Tensor, saturate

_NEGATIVE_SIGNS = tl.constexpr(NEGATIVE_SIGN_BITS)


@triton.jit
def tile_corner(
    number: Tensor, tiles_across: Tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Return a tile's top row and left column in 64 bits, so that addresses past 2³¹ stay right."""
    return (number // tiles_across).to(tl.int64) * ROWS, (number % tiles_across).to(tl.int64) * COLS


@triton.jit
def load_tile(
    x: Tensor, top: Tensor, left: Tensor, rows: Tensor, cols: Tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> Tensor:
    row, col = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
    return tl.load(x + row * cols + col, (row < rows) & (col < cols), 0.0).to(tl.float32)


@triton.jit
def _hadamard(tile: Tensor) -> Tensor:
    """Multiply each run of 16 along the last axis by `diag(signs) · H / 4`, in float32.

    It uses the reference's butterflies in the same order, and not a tensor core, so the bits are the same.
    """
    RUNS: tl.constexpr = tile.numel // 16
    negative = (tl.full((16,), _NEGATIVE_SIGNS, tl.int32) >> tl.arange(0, 16)) & 1
    sixteenth = tl.where(negative == 1, -0.0625, 0.0625)
    mixed = tile.reshape(RUNS, 16) * sixteenth[None, :]
    for _ in tl.static_range(4):
        # Combining the lowest index bit and moving it to the top brings all four home in the end.
        low, high = tl.split(mixed.reshape(RUNS, 8, 2))
        mixed = tl.join(low + high, low - high).permute(0, 2, 1).reshape(RUNS, 16)
    return tl.fma(mixed, 0.0, saturate(mixed * 4)).reshape(tile.shape)


@triton.jit
def oriented(tile: Tensor, SPEC: tl.constexpr) -> Tensor:
    """Transpose a tile for a columnwise output, and apply the Hadamard transform if its GEMM has one."""
    if SPEC.transposed:
        tile = tl.trans(tile)
    if SPEC.hadamard:
        tile = _hadamard(tile)
    return tile


@triton.jit
def oriented_place(
    top: Tensor, left: Tensor, rows: Tensor, cols: Tensor, SPEC: tl.constexpr
) -> tuple[Tensor, ...]:
    """Return the tile's corner and the matrix's size, as `oriented` leaves them."""
    if SPEC.transposed:
        top, left, rows, cols = left, top, cols, rows
    if SPEC.hadamard:
        cols = tl.cdiv(cols, 16) * 16
    return top, left, rows, cols
