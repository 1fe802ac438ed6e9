"""Launches the Triton cast."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.plan import Use
from octavo.kernels import reference
from octavo.kernels.cuda import card
from octavo.kernels.cuda.amax import FIRST_BLOCK, amax_kernel
from octavo.kernels.cuda.launch import launch, zeroed_counters
from octavo.kernels.cuda.layout import Staged, layout_for, staged_shape
from octavo.kernels.cuda.quantize_kernels import FIRST_TICKET, cast_kernel, recast_kernel
from octavo.kernels.cuda.sides import Outputs, Side, Tile, side_for
from octavo.kernels.operands import (
    CastRequest,
    CastResult,
    CastState,
    Operand,
    Parts,
    Quantized,
    ceil_div,
    round_up,
)
from octavo.kernels.selection import Kernel

# 32 elements a thread leave room for both orientations in registers.
_TILES = (Tile(64, 128, 8), Tile(64, 64, 4), Tile(128, 64, 8), Tile(128, 128, 16), Tile(128, 128, 8))
_AMAX_TILE = Tile(64, 128, 4)


def cast_kernels(request: CastRequest, device: torch.device) -> dict[str, Kernel]:
    arch = card.architecture(device)
    uses = tuple(use for use in request.uses if use.cast)
    sides = tuple(side_for(use, layout_for(use, request.plain_dtype, arch), arch) for use in uses)
    if not sides:
        return {}
    fitting = [tile for tile in _TILES if all(_holds_blocks(tile, side) for side in sides)]
    return {str(tile): functools.partial(_cast, uses, sides, tile) for tile in fitting[:3]}


def _holds_blocks(tile: Tile, side: Side) -> bool:
    rows, cols = (tile.cols, tile.rows) if side.transposed else (tile.rows, tile.cols)
    return side.amax_from != "tile" or (side.block_rows <= rows and side.block_cols <= cols)


def _found_length(side: Side, rows: int, cols: int) -> int:
    if not (side.needs_first_pass or side.needs_second_look):
        return 0
    blocks = {"row": rows, "grid": ceil_div(rows, side.block_rows) * ceil_div(cols, side.block_cols)}
    return round_up(FIRST_BLOCK.value + blocks.get(side.amax_from, 0), 4)


def _found_buffers(
    sides: tuple[Side, ...], shapes: list[tuple[int, int]], device: torch.device
) -> list[Tensor | None]:
    """Room for the amaxes that cross tiles, cleared in one launch. Sides with the same codes share theirs."""
    lengths = [_found_length(side, *shape) for side, shape in zip(sides, shapes, strict=True)]
    if not any(lengths):
        return [None] * len(sides)
    if len(sides) == 1 or _share_amax(*sides):
        return [torch.zeros(lengths[0], dtype=torch.int32, device=device)] * len(sides)
    return list(torch.zeros(sum(lengths), dtype=torch.int32, device=device).split(lengths))


def _share_amax(first: Side, second: Side) -> bool:
    return first.salt == second.salt and first.amax_from != "grid"


def _cast(
    uses: tuple[Use, ...],
    sides: tuple[Side, ...],
    tile: Tile,
    x: Tensor,
    request: CastRequest,
    state: CastState,
) -> CastResult:
    device, (rows, cols) = x.device, x.shape
    shapes = [staged_shape(x.shape, use) for use in uses]
    parts = [side.layout.empty(*shape, device) for side, shape in zip(sides, shapes, strict=True)]
    outputs = [
        Outputs(as_bytes(data), data.shape[1], as_bytes(scales), tensor_scale, found)
        for (data, scales, tensor_scale), found in zip(
            parts, _found_buffers(sides, shapes, device), strict=True
        )
    ]
    _find_amaxes(x, sides, outputs)

    extents = [
        side.layout.extent(*shape)[:: -1 if side.transposed else 1]
        for side, shape in zip(sides, shapes, strict=True)
    ]
    down, across = (ceil_div(max(extent[axis] for extent in extents), tile[axis]) for axis in (0, 1))
    sums = total = counters = None
    if request.sums_dtype is not None:
        total = x.new_empty(cols, dtype=request.sums_dtype)
        sums = (x.new_empty((ceil_div(rows, tile.rows), cols), dtype=torch.float32), total)
    if sums or any(side.amax_from == "history" for side in sides):
        counters = zeroed_counters(FIRST_TICKET.value + across, device)
    source, shared = (x, rows, cols, across), ((state.scales, state.amax, state.stream, counters), state.rank)
    # A fused multiply-add would round once where `reference` rounds twice.
    options = {"ROWS": tile.rows, "COLS": tile.cols, "num_warps": tile.warps, "enable_fp_fusion": False}
    launch(
        cast_kernel, down * across, device, *source, *_two(outputs), *shared, sums, *_two(sides), **options
    )
    for side, out in zip(sides, outputs, strict=True):
        if side.needs_second_look:
            launch(recast_kernel, down * across, device, *source, out, *shared, side, **options)

    done = {
        use: _operand(side, part, shape)
        for use, side, part, shape in zip(uses, sides, parts, shapes, strict=True)
    }
    for use in request.uses:
        if use not in done:
            (done[use],), _ = reference.cast_twin(x, request._replace(uses=(use,), sums_dtype=None), state)
    return [done[use] for use in request.uses], total


def _find_amaxes(x: Tensor, sides: tuple[Side, ...], outputs: list[Outputs]) -> None:
    wanted = [index for index, side in enumerate(sides) if side.needs_first_pass]
    if len(wanted) == 2 and _share_amax(*sides):
        del wanted[1]
    if wanted:
        height, width, warps = _AMAX_TILE
        down, across = ceil_div(x.shape[0], height), ceil_div(x.shape[1], width)
        found, chosen = [outputs[index].found for index in wanted], [sides[index] for index in wanted]
        arguments = (x, *x.shape, across, *_two(found), *_two(chosen), height, width)
        launch(amax_kernel, down * across, x.device, *arguments, num_warps=warps)


def _two(items: Sequence[object]) -> tuple[object, ...]:
    return (*items, None)[:2]


def as_bytes(part: Tensor | None) -> Tensor | None:
    return (
        part.view(torch.uint8)
        if part is not None and part.dtype in (torch.int8, torch.float8_e4m3fn)
        else part
    )


def _operand(side: Side, parts: Parts, shape: tuple[int, int]) -> Operand:
    layout = side.layout
    return (
        Staged(*parts, layout, shape) if layout.for_product else Quantized(*parts, layout.cast, shape, axis=1)
    )
