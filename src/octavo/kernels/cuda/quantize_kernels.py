"""Triton: the cast. One read of a tile writes both orientations, their scales, the amax and column sums."""

import triton
import triton.language as tl

from octavo.kernels.cuda.amax import FIRST_BLOCK, delayed_scale, grid_index, reviewed_scale
from octavo.kernels.cuda.elements import (
    INFINITY,
    Tensor,
    blackwell_fp4_pairs,
    finite_amax,
    infinity_as_nan,
    magnitude_bits,
    nan,
    random_bits,
    round_to,
    round_up,
    saturate,
    store_codes,
    store_rows,
)
from octavo.kernels.cuda.prologues import source_tile
from octavo.kernels.cuda.scales import block_scales, divide, guarded_ratio, scale_places, scale_values
from octavo.kernels.cuda.tiles import oriented, oriented_place, tile_corner

FIRST_TICKET = tl.constexpr(8)  # the counters before it belong to the two sides' delayed scales


@triton.jit
def _block_amax(tile: Tensor, place: tl.tuple, found: Tensor, SPEC: tl.constexpr) -> Tensor:
    """[rows, blocks]: a square block's amax stands in each of its rows."""
    top, left, rows, cols = place
    ROWS: tl.constexpr = tile.shape[0]
    row = top + tl.arange(0, ROWS)[:, None]
    if SPEC.amax_from == "tile":
        BLOCKS: tl.constexpr = tile.shape[1] // SPEC.block_cols
        amax = tl.max(magnitude_bits(tile).reshape(ROWS, BLOCKS, SPEC.block_cols), 2)
        if SPEC.block_rows > 1:
            bands = amax.reshape(ROWS // SPEC.block_rows, SPEC.block_rows, BLOCKS)
            amax = tl.max(bands, 1, keep_dims=True).broadcast_to(bands.shape).reshape(ROWS, BLOCKS)
    elif SPEC.amax_from == "row":
        amax = tl.load(found + FIRST_BLOCK + row, row < rows, 0)
    else:
        col = left + tl.arange(0, tile.shape[1])[None, :]
        amax = tl.load(found + grid_index(row, col, cols, SPEC), (row < rows) & (col < cols), 0)
    return amax


@triton.jit
def _per_element(per_block: Tensor, COLS: tl.constexpr) -> Tensor:
    ROWS: tl.constexpr = per_block.shape[0]
    BLOCKS: tl.constexpr = per_block.shape[1]
    return per_block[:, :, None].broadcast_to(ROWS, BLOCKS, COLS // BLOCKS).reshape(ROWS, COLS)


@triton.jit
def _scale_by_blocks(
    tile: Tensor, place: tl.tuple, out: tl.tuple, SPEC: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Stores the scales. Gives each element's multiplier and the inverse that is stored for it."""
    top, left, rows, cols = place
    LAYOUT: tl.constexpr = SPEC.layout
    tensor_scale = 1.0
    if SPEC.rule == "e4m3":
        tensor_scale = guarded_ratio(SPEC.e4m3.largest * SPEC.element.largest, tl.load(out.found))
        stored_whole = divide(1.0, tensor_scale) if LAYOUT.for_gemm else tensor_scale
        tl.store(out.tensor_scale, stored_whole, tl.program_id(0) == 0)
    multiplier, stored = block_scales(_block_amax(tile, place, out.found, SPEC), tensor_scale, SPEC)
    if LAYOUT.has_scales:
        row = top + tl.arange(0, stored.shape[0])[:, None]
        col = left + tl.arange(0, stored.shape[1])[None, :] * (tile.shape[1] // stored.shape[1])
        index, inside = scale_places(row, col, rows, cols, LAYOUT)
        starts_row = col == 0 if LAYOUT.cols_per_scale == 0 else col % LAYOUT.cols_per_scale == 0
        padded = tl.where((row < rows) & (col < cols), stored, 0)
        tl.store(out.scales + index, padded, inside & starts_row & (row % LAYOUT.rows_per_scale == 0))
    return _per_element(multiplier, tile.shape[1]), _per_element(scale_values(stored, SPEC), tile.shape[1])


@triton.jit
def _scaled(
    tile: Tensor, place: tl.tuple, out: tl.tuple, delayed: Tensor, SPEC: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Stores the scales. Gives the values to round, and what undoes their scaling."""
    if SPEC.amax_from == "history" or SPEC.amax_from == "none":
        scale = delayed if SPEC.amax_from == "history" else tl.full((), 1.0, tl.float32)
        scaled, unscale = infinity_as_nan(tile) * scale, divide(1.0, scale)
        if SPEC.layout.has_scales:
            tl.store(out.scales, unscale, tl.program_id(0) == 0)
    else:
        if SPEC.amax_from == "tensor":
            multiplier, stored = block_scales(tl.load(out.found), 1.0, SPEC)
            unscale = scale_values(stored, SPEC)
            if SPEC.layout.has_scales:
                tl.store(out.scales, stored, tl.program_id(0) == 0)
        else:
            multiplier, unscale = _scale_by_blocks(tile, place, out, SPEC)
        scaled = tl.where(multiplier > 0, tile * multiplier, 0.0)
    return scaled, unscale


@triton.jit
def _write_side(
    tile: Tensor, source_place: tl.tuple, out: tl.tuple, delayed: Tensor, noise: tl.tuple, SPEC: tl.constexpr
) -> None:
    E4M3: tl.constexpr = SPEC.e4m3
    ELEMENT: tl.constexpr = SPEC.element
    LAYOUT: tl.constexpr = SPEC.layout
    place = oriented_place(*source_place, SPEC)
    top, left, rows, cols = place
    scaled, unscale = _scaled(tile, place, out, delayed, SPEC)
    row = top + tl.arange(0, tile.shape[0])[:, None]
    col = left + tl.arange(0, tile.shape[1])[None, :]
    random = None
    if SPEC.stochastic:  # the index is the element's in the source, whichever way it is written
        major, minor, length = (col, row, rows) if SPEC.transposed else (row, col, cols)
        random = random_bits((major * length).to(tl.uint32) + minor.to(tl.uint32), *noise, SPEC.salt)
    MAY_BE_NAN: tl.constexpr = SPEC.amax_from == "history" or SPEC.amax_from == "none"
    codes, values = round_to(scaled, random, ELEMENT, SPEC.arch, MAY_BE_NAN)
    height = round_up(rows, LAYOUT.row_multiple)
    if LAYOUT.content == "values":
        if not LAYOUT.outer_scaled:
            values = saturate(values * unscale)
        store_rows(out.data, values.to(out.data.dtype.element_ty), row, left, height, out.pitch)
    elif LAYOUT.content == "e4m3":
        store_rows(
            out.data,
            round_to(values, None, E4M3, SPEC.arch)[0],
            row,
            left,
            height,
            out.pitch,
        )
    elif ELEMENT.bits == 4 and SPEC.arch >= 100 and not SPEC.stochastic and not MAY_BE_NAN:
        store_rows(out.data, blackwell_fp4_pairs(scaled), row, left // 2, height, out.pitch)
    else:
        store_codes(out.data, codes, row, left, height, out.pitch, ELEMENT.bits)


@triton.jit
def _record(tile: Tensor, record: Tensor, found: Tensor, SPEC: tl.constexpr) -> None:
    amax = finite_amax(tile)
    if record is not None:
        tl.atomic_max(record.to(tl.pointer_type(tl.int32)) + SPEC.slot, amax, sem="relaxed")
    if SPEC.needs_second_look:
        tl.atomic_max(found, tl.max(magnitude_bits(tile)), sem="relaxed")
        tl.atomic_max(found + 1, amax, sem="relaxed")


@triton.jit
def _sum_columns(tile: Tensor, place: tl.tuple, sums: tl.tuple, counters: Tensor) -> None:
    """Each tile leaves its sums, and the last of a strip adds them up: one launch, in a fixed order."""
    top, left, rows, cols = place
    partial, total = sums
    col, bands = left + tl.arange(0, tile.shape[1]), tl.cdiv(rows, tile.shape[0])
    if (top < rows) & (left < cols):
        tl.store(partial + top // tile.shape[0] * cols + col, tl.sum(tile, 0), col < cols)
        tl.debug_barrier()  # one thread takes the ticket, after all have stored
        ticket = counters + FIRST_TICKET + left // tile.shape[1]
        if tl.atomic_add(ticket, 1) == bands - 1:
            tl.store(ticket, 0)
            running = tl.zeros((16, tile.shape[1]), tl.float32)
            for start in range(0, bands, 16):
                band = start + tl.arange(0, 16).to(tl.int64)[:, None]
                inside = (band < bands) & (col[None, :] < cols)
                running += tl.load(partial + band * cols + col[None, :], inside, 0.0, cache_modifier=".cg")
            tl.store(total + col, tl.sum(running, 0).to(total.dtype.element_ty), col < cols)


@triton.jit(do_not_specialize=["rows", "tiles_across", "rank"])
def cast_kernel(
    x: Tensor,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    first: tl.tuple,
    second: tl.tuple,
    state: tl.tuple,
    rank: Tensor,
    sums: tl.tuple,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PROLOGUE: tl.constexpr = None,
) -> None:
    known, record, rng, counters = state
    OWN_SCALE: tl.constexpr = (
        SECOND is not None and SECOND.amax_from == "history" and SECOND.salt != FIRST.salt
    )
    top, left = tile_corner(tl.program_id(0), tiles_across, ROWS, COLS)
    place = (top, left, rows, cols)
    tile = source_tile(x, place, ROWS, COLS, PROLOGUE, True)
    scale = (
        delayed_scale((x, rows, cols), known, counters, FIRST, PROLOGUE)
        if FIRST.amax_from == "history"
        else 1.0
    )
    turned = oriented(tile, FIRST)
    _write_side(turned, place, first, scale, (rng, rank), FIRST)
    if FIRST.amax_from == "history":
        _record(turned, record, first.found, FIRST)
    if SECOND is not None:
        if OWN_SCALE:
            scale = delayed_scale((x, rows, cols), known, counters + 4, SECOND, PROLOGUE)
        turned = oriented(tile, SECOND)
        _write_side(turned, place, second, scale, (rng, rank), SECOND)
        if OWN_SCALE:
            _record(turned, record, second.found, SECOND)
    if sums is not None:
        _sum_columns(tile, place, sums, counters)


@triton.jit(do_not_specialize=["rows", "tiles_across", "rank"])
def recast_kernel(
    x: Tensor,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    out: tl.tuple,
    state: tl.tuple,
    rank: Tensor,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PROLOGUE: tl.constexpr = None,
) -> None:
    """The second look at a delayed cast. Unless the first one clipped or met a NaN, it reads two numbers."""
    known, _, rng, _ = state
    scale, redo = reviewed_scale(known, out.found, SPEC)
    if redo:
        top, left = tile_corner(tl.program_id(0), tiles_across, ROWS, COLS)
        place = (top, left, rows, cols)
        turned = oriented(source_tile(x, place, ROWS, COLS, PROLOGUE), SPEC)
        _write_side(turned, place, out, scale, (rng, rank), SPEC)
        if SPEC.element.nan_code is None:
            tl.debug_barrier()
            tl.store(out.scales, nan(), (tl.load(out.found) >= INFINITY) & (tl.program_id(0) == 0))
