"""Launches the Triton cast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.plan import OperandSpec
from octavo.kernels import reference
from octavo.kernels.common.fused import ConsumerCast
from octavo.kernels.common.operands import (
    CastRequest,
    CastResult,
    CastState,
    Operand,
    Parts,
    Quantized,
    ceil_div,
    round_up,
)
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.amax import FIRST_BLOCK, amax_kernel
from octavo.kernels.cuda.launch import launch, zeroed_counters
from octavo.kernels.cuda.layout import BufferSpec, GemmOperand, gemm_shape, layout_for
from octavo.kernels.cuda.output_spec import Outputs, OutputSpec, Tile, output_spec
from octavo.kernels.cuda.prologues import Prologue
from octavo.kernels.cuda.quantize_kernels import FIRST_TICKET, cast_kernel, recast_kernel
from octavo.kernels.runtime.registry import Kernel

# 32 elements a thread leave room for both orientations in registers.
_TILES = (Tile(64, 128, 8), Tile(64, 64, 4), Tile(128, 64, 8), Tile(128, 128, 16), Tile(128, 128, 8))
_AMAX_TILE = Tile(64, 128, 4)
# A fused op's own arithmetic needs registers too.
_FUSED_TILES = (Tile(64, 64, 8), Tile(128, 128, 16))
_FUSED_FP4_TILE = Tile(64, 64, 4)  # 32 codes a thread fill one 128-bit store
_FUSED_AMAX_TILE = Tile(32, 128, 8)

FusedCast = Callable[[Tensor, tuple[Any, ...], Prologue], list[Operand]]


def kernels(request: CastRequest, device: torch.device) -> dict[str, Kernel]:
    arch = gpu.architecture(device)
    specs = tuple(spec for spec in request.specs if spec.cast)
    sides = tuple(output_spec(spec, layout_for(spec, request.plain_dtype, arch), arch) for spec in specs)
    if not sides:
        return {}
    fitting = [tile for tile in _TILES if all(_holds_blocks(tile, side) for side in sides)]
    offered = fitting[: 2 if any(side.rotate for side in sides) else 3]  # a taller rotation can spill
    return {str(tile): functools.partial(_cast, specs, sides, tile) for tile in offered}


def fused_cast(consumer: ConsumerCast, device: torch.device) -> FusedCast | None:
    """Casts what a prologue computes from a source, given a tensor of that shape; None if no kernel can."""
    chosen = _fused_choice(consumer.request, gpu.architecture(device))
    if chosen is None:
        return None
    return lambda like, *made: _cast(
        consumer.request.specs, *chosen, like, consumer.request, consumer.state, *made
    )[0]


@functools.cache
def _fused_choice(request: CastRequest, arch: int) -> tuple[tuple[OutputSpec, ...], Tile] | None:
    if not all(spec.cast for spec in request.specs):
        return None
    sides = tuple(
        output_spec(spec, layout_for(spec, request.plain_dtype, arch), arch) for spec in request.specs
    )
    nibbles = any(
        side.element.bits == 4 and side.layout.content == "codes" and arch >= gpu.BLACKWELL for side in sides
    )
    tiles = (_FUSED_FP4_TILE,) * nibbles + _FUSED_TILES
    return sides, next(tile for tile in tiles if all(_holds_blocks(tile, side) for side in sides))


def _holds_blocks(tile: Tile, side: OutputSpec) -> bool:
    rows, cols = (tile.cols, tile.rows) if side.transposed else (tile.rows, tile.cols)
    return side.amax_from != "tile" or (side.block_rows <= rows and side.block_cols <= cols)


def _found_length(side: OutputSpec, rows: int, cols: int) -> int:
    if not (side.needs_first_pass or side.needs_second_look):
        return 0
    blocks = {"row": rows, "grid": ceil_div(rows, side.block_rows) * ceil_div(cols, side.block_cols)}
    return round_up(FIRST_BLOCK.value + blocks.get(side.amax_from, 0), 4)


def _share_amax(sides: Sequence[OutputSpec]) -> bool:
    return len(sides) == 2 and sides[0].salt == sides[1].salt and sides[0].amax_from != "grid"


def _register_limit(sides: Sequence[OutputSpec], tile: Tile) -> int:
    """128 keeps 512 threads on a multiprocessor. Given no limit, ptxas spills a little to fit more."""
    threads = 32 * tile.warps
    demanding = any(side.stochastic or side.rotate or side.needs_second_look for side in sides)
    return min(255, 65536 // threads) if demanding or tile.rows * tile.cols > 32 * threads else 128


class _Geometry(NamedTuple):
    """All that a launch derives from the source's shape; working it out costs as much as the launch."""

    shapes: list[tuple[int, int]]
    buffer_specs: list[BufferSpec]
    found_lengths: list[int]  # of the buffers for amaxes that cross tiles; sides with one amax have one
    first_pass: list[int]  # the sides that need it
    down: int
    across: int
    delayed: bool
    options: dict[str, Any]


@functools.lru_cache(maxsize=4096)
def _geometry(
    specs: tuple[OperandSpec, ...], sides: tuple[OutputSpec, ...], tile: Tile, shape: tuple[int, ...]
) -> _Geometry:
    shapes = [gemm_shape(shape, spec) for spec in specs]
    pairs = list(zip(sides, shapes, strict=True))
    distinct = pairs[:1] if _share_amax(sides) else pairs
    extents = [side.layout.extent(*size)[:: -1 if side.transposed else 1] for side, size in pairs]
    down, across = (ceil_div(max(extent[axis] for extent in extents), tile[axis]) for axis in (0, 1))
    return _Geometry(
        shapes,
        [side.layout.buffers(*size) for side, size in pairs],
        [_found_length(side, *size) for side, size in distinct],
        [index for index, (side, _) in enumerate(distinct) if side.needs_first_pass],
        down,
        across,
        any(side.amax_from == "history" for side in sides),
        {
            "ROWS": tile.rows,
            "COLS": tile.cols,
            "num_warps": tile.warps,
            "maxnreg": _register_limit(sides, tile),
            "enable_fp_fusion": False,  # it would round once where `reference` rounds twice
        },
    )


def _found_buffers(lengths: list[int], device: torch.device) -> Sequence[Tensor | None]:
    """One for each of two sides, cleared in one launch."""
    if not any(lengths):
        return None, None
    zeros = torch.zeros(sum(lengths), dtype=torch.int32, device=device)
    return (zeros, zeros) if len(lengths) == 1 else zeros.split(lengths)


def _cast(
    specs: tuple[OperandSpec, ...],
    sides: tuple[OutputSpec, ...],
    tile: Tile,
    x: Tensor,
    request: CastRequest,
    state: CastState,
    made: tuple[Any, ...] | None = None,
    prologue: Prologue | None = None,
) -> CastResult:
    """With a prologue, `x` gives only the shape, and the kernels compute their tiles from `made`."""
    device, (rows, cols) = x.device, x.shape
    shapes, buffer_specs, found_lengths, first_pass, down, across, delayed, options = _geometry(
        specs, sides, tile, (rows, cols)
    )
    if prologue is not None:
        options = options | {"PROLOGUE": prologue}
    origin = x if made is None else made
    found, outputs, operands = _found_buffers(found_lengths, device), [], []
    for index, side in enumerate(sides):
        data, scales, tensor_scale = parts = buffer_specs[index].empty(device)
        outputs.append(Outputs(as_bytes(data), data.shape[1], as_bytes(scales), tensor_scale, found[index]))
        operands.append(_operand(side, parts, shapes[index]))
    if first_pass:
        chosen = [sides[index] for index in first_pass], [found[index] for index in first_pass]
        _find_amaxes(x, *chosen, origin, prologue)

    sums = total = None
    if request.sums_dtype is not None:
        total = x.new_empty(cols, dtype=request.sums_dtype)
        sums = (x.new_empty((ceil_div(rows, tile.rows), cols), dtype=torch.float32), total)
    counters = zeroed_counters(FIRST_TICKET.value + across, device) if sums or delayed else None
    source, shared = (
        (origin, rows, cols, across),
        ((state.scales, state.amax, state.rng, counters), state.rank),
    )
    launch(
        cast_kernel, down * across, device, *source, *_two(outputs), *shared, sums, *_two(sides), **options
    )
    for side, out in zip(sides, outputs, strict=True):
        if side.needs_second_look:
            launch(recast_kernel, down * across, device, *source, out, *shared, side, **options)

    for index, spec in enumerate(request.specs):
        if spec.cast is None:
            operands.insert(
                index,
                reference.reference_cast(x, request._replace(specs=(spec,), sums_dtype=None), state)[0][0],
            )
    return operands, total


def _find_amaxes(
    x: Tensor, sides: list[OutputSpec], found: list[Tensor | None], origin: object, prologue: Prologue | None
) -> None:
    height, width, warps = _AMAX_TILE if prologue is None else _FUSED_AMAX_TILE
    down, across = ceil_div(x.shape[0], height), ceil_div(x.shape[1], width)
    arguments = (origin, *x.shape, across, *_two(found), *_two(sides), height, width, prologue)
    # The cast computes the same values again, and must round them alike.
    options = {} if prologue is None else {"enable_fp_fusion": False, "maxnreg": 128}
    launch(amax_kernel, down * across, x.device, *arguments, num_warps=warps, **options)


def _two(items: Sequence[object]) -> tuple[object, ...]:
    return (*items, None)[:2]


def as_bytes(part: Tensor | None) -> Tensor | None:
    return (
        part.view(torch.uint8)
        if part is not None and part.dtype in (torch.int8, torch.float8_e4m3fn)
        else part
    )


def _operand(side: OutputSpec, parts: Parts, shape: tuple[int, int]) -> Operand:
    layout = side.layout
    return (
        GemmOperand(*parts, layout, shape)
        if layout.for_gemm
        else Quantized(*parts, layout.cast, shape, axis=1)
    )
