"""The Triton pass that finds amaxes which reach beyond one tile: a tensor's, a row's or a large block's.

Programs cannot wait for each other, so such a cast takes two launches, and this is the first. Programs merge
their maxima with relaxed atomics in a workspace of int32 zeros, since the bits of non-negative floats order
as the floats do. The workspace holds the tensor's amax, its largest finite magnitude, two spare words that
keep the rest 16-byte aligned, and then each block's amax.
"""

import triton
import triton.language as tl

from octavo.kernels.cuda.elements import INFINITY, Tensor, finite_amax, float_of, magnitude_bits, rounded_to
from octavo.kernels.cuda.prologues import place_of_tile, source_tiles
from octavo.kernels.cuda.scales import float_scale
from octavo.kernels.cuda.tiles import oriented, oriented_place, tile_corner

FIRST_BLOCK = tl.constexpr(4)


@triton.jit
def grid_index(row: Tensor, col: Tensor, cols: Tensor, SPEC: tl.constexpr) -> Tensor:
    """Return where the amax of the block that holds (row, col) lies in the workspace."""
    return FIRST_BLOCK + row // SPEC.block_rows * tl.cdiv(cols, SPEC.block_cols) + col // SPEC.block_cols


@triton.jit
def _record_amax(tile: Tensor, place: tl.tuple, workspace: Tensor, SPEC: tl.constexpr) -> None:
    """Reduce a tile in registers, and merge the result into the workspace."""
    summed_last = oriented(tile, SPEC)
    bits = magnitude_bits(summed_last)
    top, left, rows, cols = oriented_place(*place, SPEC)
    row = top + tl.arange(0, bits.shape[0])
    if SPEC.amax_from == "history":
        tl.atomic_max(workspace + 1, finite_amax(summed_last), sem="relaxed")
    if SPEC.amax_from == "tensor" or SPEC.rule == "e4m3":
        tl.atomic_max(workspace, tl.max(bits), sem="relaxed")
    if SPEC.amax_from == "row":
        tl.atomic_max(workspace + FIRST_BLOCK + row, tl.max(bits, 1), row < rows, sem="relaxed")
    if SPEC.amax_from == "grid":
        col = left + tl.arange(0, bits.shape[1])[None, :]
        inside = (row[:, None] < rows) & (col < cols)
        tl.atomic_max(workspace + grid_index(row[:, None], col, cols, SPEC), bits, inside, sem="relaxed")


@triton.jit
def _known_scale(known: tl.tuple, SPEC: tl.constexpr) -> Tensor:
    """Return the delayed scale: the least of the merged layers' scales, which is 0 if a history is empty."""
    scale = tl.zeros((), tl.float32)
    if known is not None:
        scale = tl.load(known[0] + SPEC.slot)
        for index in tl.static_range(1, len(known)):
            scale = tl.minimum(scale, tl.load(known[index] + SPEC.slot))
    return scale


@triton.jit
def _lacks_amax(known: tl.tuple, SPEC: tl.constexpr) -> Tensor:
    return _known_scale(known, SPEC) == 0 if SPEC.amax_from == "history" else tl.full((), 1, tl.int1)


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def amax_kernel(
    source: Tensor,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    targets: tl.tuple,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PROLOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Compute one tile of the source, store none of it, and record its amaxes for both outputs.

    A target is one matrix's delayed scales and its two workspaces. If those scales are set, the program
    returns without reading the source, which spares the host from asking the GPU whether they are.
    """
    TARGETS: tl.constexpr = PROLOGUE.targets
    needed = tl.full((), 0, tl.int1)
    for index in tl.static_range(TARGETS):
        needed |= _lacks_amax(targets[index][0], FIRST)
        if SECOND is not None:
            needed |= _lacks_amax(targets[index][0], SECOND)
    if needed:
        top, left = tile_corner(tl.program_id(0), tiles_across, TILE.rows, TILE.cols)
        # Rounding keeps the order of magnitudes, so it is enough to round the largest.
        ONE_NUMBER: tl.constexpr = FIRST.needs_only_tensor_amax and SECOND is None
        tiles = source_tiles(source, (top, left, rows, cols), PROLOGUE, TILE, False, not ONE_NUMBER)
        for part in tl.static_range(len(tiles)):
            place = place_of_tile((top, left, rows, cols), part, PROLOGUE)
            workspace = targets[part % TARGETS][1]
            if ONE_NUMBER:
                amax = rounded_to(
                    float_of(tl.max(magnitude_bits(tiles[part]))), PROLOGUE.dtype, PROLOGUE.arch
                )
                tl.atomic_max(workspace, magnitude_bits(amax), sem="relaxed")
            else:
                _record_amax(tiles[part], place, workspace, FIRST)
            if SECOND is not None:
                _record_amax(tiles[part], place, targets[part % TARGETS][2], SECOND)


@triton.jit
def delayed_scale(known: tl.tuple, workspace: Tensor, SPEC: tl.constexpr) -> Tensor:
    """Return the multiplier from the history, or from the amax pass while the history is empty."""
    scale = _known_scale(known, SPEC)
    if SPEC.may_be_empty:
        scale = tl.where(scale == 0, float_scale(tl.load(workspace + 1), SPEC), scale)
    return scale


@triton.jit
def rescaled(known: tl.tuple, workspace: Tensor, SPEC: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Return the multiplier now that the amax is known, and whether the first cast must be done again.

    It must if it clipped under `overflow="rescale"`, or met a NaN that its format has no code for.
    """
    scale, amax = _known_scale(known, SPEC), tl.load(workspace + 1)
    clipped = (float_of(amax) * scale > SPEC.element.largest) & SPEC.may_rescale
    lost_nan = (tl.load(workspace) >= INFINITY) & (SPEC.element.nan_code is None)
    return tl.where(clipped | (scale == 0), float_scale(amax, SPEC), scale), clipped | lost_nan
