"""Triton: amaxes that reach beyond one tile."""

import triton
import triton.language as tl

from octavo.kernels.cuda.elements import INFINITY, Tensor, finite_amax, float_of, magnitude_bits
from octavo.kernels.cuda.prologues import source_tile
from octavo.kernels.cuda.scales import float_scale
from octavo.kernels.cuda.tiles import oriented, oriented_place, tile_corner

FIRST_BLOCK = tl.constexpr(4)  # where the blocks' amaxes start in `Outputs.found`


@triton.jit
def grid_index(row: Tensor, col: Tensor, cols: Tensor, SPEC: tl.constexpr) -> Tensor:
    return FIRST_BLOCK + row // SPEC.block_rows * tl.cdiv(cols, SPEC.block_cols) + col // SPEC.block_cols


@triton.jit
def _report(tile: Tensor, place: tl.tuple, found: Tensor, SPEC: tl.constexpr) -> None:
    bits = magnitude_bits(oriented(tile, SPEC))
    top, left, rows, cols = oriented_place(*place, SPEC)
    row = top + tl.arange(0, bits.shape[0])
    if SPEC.amax_from == "tensor" or SPEC.rule == "e4m3":
        tl.atomic_max(found, tl.max(bits), sem="relaxed")
    if SPEC.amax_from == "row":
        tl.atomic_max(found + FIRST_BLOCK + row, tl.max(bits, 1), row < rows, sem="relaxed")
    if SPEC.amax_from == "grid":
        col = left + tl.arange(0, bits.shape[1])[None, :]
        inside = (row[:, None] < rows) & (col < cols)
        tl.atomic_max(found + grid_index(row[:, None], col, cols, SPEC), bits, inside, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def amax_kernel(
    x: Tensor,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    first_found: Tensor,
    second_found: Tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PROLOGUE: tl.constexpr = None,
) -> None:
    """The pass before a cast with current scaling. One read serves both sides."""
    top, left = tile_corner(tl.program_id(0), tiles_across, ROWS, COLS)
    tile = source_tile(x, (top, left, rows, cols), ROWS, COLS, PROLOGUE)
    _report(tile, (top, left, rows, cols), first_found, FIRST)
    if SECOND is not None:
        _report(tile, (top, left, rows, cols), second_found, SECOND)


@triton.jit
def _amax_together(source: tl.tuple, counters: Tensor, SPEC: tl.constexpr, PROLOGUE: tl.constexpr) -> Tensor:
    """The whole tensor's finite amax, found by the programs of this launch.

    The host cannot know that a history is empty without waiting for the device, so the cast itself must
    cope. Running programs claim tiles until none is left and wait only for each other, so it cannot hang
    however few of them fit the GPU at once. The last to leave clears the counters.
    """
    x, rows, cols = source
    claimed, finished, largest, departed = counters, counters + 1, counters + 2, counters + 3
    across = tl.cdiv(cols, 64).to(tl.int32)
    tiles = tl.cdiv(rows, 32).to(tl.int32) * across
    number = tl.atomic_add(claimed, 1)
    while number < tiles:
        top, left = tile_corner(number, across, 32, 64)
        tile = source_tile(x, (top, left, rows, cols), 32, 64, PROLOGUE)
        tl.atomic_max(largest, finite_amax(oriented(tile, SPEC)))
        tl.atomic_add(finished, 1)
        number = tl.atomic_add(claimed, 1)
    while tl.atomic_add(finished, 0) < tiles:
        pass
    amax = tl.atomic_max(largest, 0)
    if tl.atomic_add(departed, 1) == tl.num_programs(0) - 1:
        tl.store(counters + tl.arange(0, 4), 0)
    return amax


@triton.jit
def _known_scale(known: Tensor, SPEC: tl.constexpr) -> Tensor:
    return tl.zeros((), tl.float32) if known is None else tl.load(known + SPEC.slot)


@triton.jit
def delayed_scale(
    source: tl.tuple, known: Tensor, counters: Tensor, SPEC: tl.constexpr, PROLOGUE: tl.constexpr = None
) -> Tensor:
    scale = _known_scale(known, SPEC)
    if scale == 0:
        scale = float_scale(_amax_together(source, counters, SPEC, PROLOGUE), SPEC)
    return scale


@triton.jit
def reviewed_scale(known: Tensor, found: Tensor, SPEC: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Now that the amax is known: the scale to use, and whether the first launch's result must change."""
    scale, amax = _known_scale(known, SPEC), tl.load(found + 1)
    clipped = (float_of(amax) * scale > SPEC.element.largest) & SPEC.may_rescale
    lost_nan = (tl.load(found) >= INFINITY) & (SPEC.element.nan_code is None)
    return tl.where(clipped | (scale == 0), float_scale(amax, SPEC), scale), clipped | lost_nan
