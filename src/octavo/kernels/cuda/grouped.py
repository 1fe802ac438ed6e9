"""Launches a grouped layer's ops: one launch each, however many groups there are."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec, codes_spec
from octavo.kernels.common.grouped import GroupedOperand, Groups, Task
from octavo.kernels.common.operands import Dense, ceil_div, round_up
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.dequantize import widened, widening
from octavo.kernels.cuda.elements import Tensor, align_up, magnitude_bits
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.layout import PROMOTED_BLOCK, GemmOperand, Layout, Route, emulation_dtype, route_for
from octavo.kernels.cuda.output_spec import output_spec
from octavo.kernels.cuda.scales import block_scales, scale_values
from octavo.kernels.cuda.tiles import load_tile, tile_corner
from octavo.kernels.cuda.triton_gemm import (
    LONGEST_INT32_SUM,
    Config,
    block_scale,
    configs,
    micro_configs,
    output_tile,
    promotes,
    swizzled_scales,
)
from octavo.kernels.runtime.registry import Kernel

_SIZES_AT_ONCE = tl.constexpr(128)


class GroupedFactor(NamedTuple):
    """One operand, as [rows, summed]. The strides count elements of `data`."""

    data: Any
    block_scales: Any
    tensor_scale: Any
    row_scales: Any
    group_scales: Any
    rows: int
    summed: int
    row_stride: int
    summed_stride: int


@triton.jit
def _find_group(
    groups: tl.tuple, wanted: Tensor, BY_ROW: tl.constexpr, MULTIPLE: tl.constexpr
) -> tuple[Tensor, ...]:
    """Group number `wanted`, or the one with that padded row: its number, first row, padded top and size."""
    sizes, count = groups
    group, first, top, passed = 0, 0, 0, 0
    for start in range(0, count, _SIZES_AT_ONCE):
        index = start + tl.arange(0, _SIZES_AT_ONCE)
        size = tl.load(sizes + index, index < count, 0).to(tl.int32)
        padded = align_up(size, MULTIPLE)
        if BY_ROW:
            before = (passed + tl.cumsum(padded, 0) <= wanted) & (index < count)
            passed += tl.sum(padded)
        else:
            before = index < wanted
        group += tl.sum(before.to(tl.int32))
        first += tl.sum(tl.where(before, size, 0))
        top += tl.sum(tl.where(before, padded, 0))
    own_size = tl.load(sizes + group, group < count, 0)
    top = top // MULTIPLE * MULTIPLE  # changes nothing, but tells the compiler that loads are aligned
    return tl.cast(group, tl.int64), tl.cast(first, tl.int64), tl.cast(top, tl.int64), own_size.to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def pad_groups_kernel(
    x: Tensor,
    out: Tensor,
    sizes: Tensor,
    count: Tensor,
    cols: Tensor,
    MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    corner, left = tile_corner(tl.program_id(0), tl.cdiv(cols, COLS), ROWS, COLS)
    _, first, top, size = _find_group((sizes, count), corner, True, MULTIPLE)
    row, col = corner + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
    tile = tl.load(x + (first + row - top) * cols + col, (row - top < size) & (col < cols), 0.0)
    tl.store(out + row * cols + col, tile, col < cols)


@triton.jit(do_not_specialize=["count", "height"])
def scale_groups_kernel(
    x: Tensor,
    out: Tensor,
    scales: Tensor,
    sizes: Tensor,
    count: Tensor,
    height: Tensor,
    cols: Tensor,
    SPEC: tl.constexpr,
    MULTIPLE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A program reads one strip of one group twice: for the amaxes, and to scale it."""
    group, left = tile_corner(tl.program_id(0), tl.cdiv(cols, COLS), 1, COLS)
    _, _, top, size = _find_group((sizes, count), group, False, MULTIPLE)
    end = top + align_up(size, MULTIPLE)
    largest = tl.zeros((ROWS, COLS), tl.int32)
    for start in range(top, end, ROWS):
        largest = tl.maximum(largest, magnitude_bits(load_tile(x, start, left, end, cols, ROWS, COLS)))
    multiplier, stored = block_scales(tl.max(largest, 0), 1.0, SPEC)
    col = left + tl.arange(0, COLS)
    tl.store(scales + group * cols + col, scale_values(stored, SPEC), col < cols)
    # The last group also clears the rows that no group needed.
    for start in range(top, tl.where(group == count - 1, height, end), ROWS):
        tile = load_tile(x, start, left, end, cols, ROWS, COLS)
        scaled = tl.where(multiplier[None, :] > 0, tile * multiplier[None, :], 0.0)
        row = start + tl.arange(0, ROWS)[:, None]
        tl.store(out + row * cols + col[None, :], scaled, col[None, :] < cols)


@triton.jit
def _first_elements(
    factor: tl.tuple,
    tile: Tensor,
    start: Tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    UNCAST: tl.constexpr = False,
) -> Tensor:
    """Rows past the end repeat others, which needs no mask; their results are not stored."""
    row = tile * ROWS + tl.arange(0, ROWS)
    # An uncast operand may lie transposed, and only a remainder lets the compiler see its rows as adjacent.
    row = row % factor.rows if UNCAST else tl.minimum(row, factor.rows - 1)
    summed = start + tl.arange(0, STEP)
    return factor.data + row[:, None] * factor.row_stride + summed[None, :] * factor.summed_stride


@triton.jit
def _sums(
    a: tl.tuple, b: tl.tuple, a_place: tl.tuple, b_place: tl.tuple, depth: Tensor, HOW: tl.constexpr
) -> Tensor:
    """A place is the tile of rows, and where the sum starts."""
    ROWS: tl.constexpr = HOW.rows
    COLS: tl.constexpr = HOW.cols
    STEP: tl.constexpr = HOW.step
    A: tl.constexpr = HOW.a_layout
    B: tl.constexpr = HOW.b_layout
    PRECISION: tl.constexpr = HOW.precision
    a_rows = _first_elements(a, *a_place, ROWS, STEP, A is None)
    b_rows = _first_elements(b, *b_place, COLS, STEP, B is None)
    SUM: tl.constexpr = tl.int32 if a.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32 if HOW.promote else SUM)
    for start in range(0, depth, STEP):
        inside = start + tl.arange(0, STEP)[None, :] < depth
        a_part = tl.load(a_rows + tl.cast(start, tl.int64) * a.summed_stride, inside, 0.0)
        b_part = tl.load(b_rows + tl.cast(start, tl.int64) * b.summed_stride, inside, 0.0)
        if HOW.promote:
            partial = tl.dot(a_part, b_part.T, out_dtype=SUM).to(tl.float32)
            if a.block_scales is not None:
                a_scale = block_scale(
                    a.block_scales, a_place[0], a.rows, a_place[1] + start, a.summed, ROWS, A
                )
                partial *= a_scale[:, None]
            if b.block_scales is not None:
                b_scale = block_scale(
                    b.block_scales, b_place[0], b.rows, b_place[1] + start, b.summed, COLS, B
                )
                partial *= b_scale[None, :]
            sums = tl.fma(partial, 1.0, sums)  # Triton would fold a plain `+` back into the dot
        else:
            sums = tl.dot(a_part, b_part.T, sums, input_precision=PRECISION, out_dtype=SUM)
    return sums.to(tl.float32)


@triton.jit
def _micro_sums(
    a: tl.tuple, b: tl.tuple, a_place: tl.tuple, b_place: tl.tuple, depth: Tensor, HOW: tl.constexpr
) -> Tensor:
    """Blackwell's block-scaled instructions, on tiles of 128 by 128 by 128."""
    A_FORMAT: tl.constexpr = HOW.formats[0]
    B_FORMAT: tl.constexpr = HOW.formats[1]
    BYTES: tl.constexpr = 64 if A_FORMAT == "e2m1" else 128
    BLOCKS: tl.constexpr = 128 // HOW.a_layout.cols_per_scale
    a_first, b_first = a_place[1] // 128, b_place[1] // 128
    a_rows = _first_elements(a, a_place[0], a_first * BYTES, 128, BYTES)
    b_rows = _first_elements(b, b_place[0], b_first * BYTES, 128, BYTES)
    sums = tl.zeros((128, 128), tl.float32)
    for step in range(tl.cdiv(depth, 128)):
        a_scales = swizzled_scales(a.block_scales, a_place[0], a_first + step, tl.cdiv(a.summed, 128), BLOCKS)
        b_scales = swizzled_scales(b.block_scales, b_place[0], b_first + step, tl.cdiv(b.summed, 128), BLOCKS)
        a_part, b_part = tl.load(a_rows + step * BYTES), tl.load(b_rows + step * BYTES)
        sums = tl.dot_scaled(
            a_part, a_scales, tl.constexpr(A_FORMAT), b_part.T, b_scales, tl.constexpr(B_FORMAT), sums
        )
    return sums


@triton.jit
def _scaled_after(sums: Tensor, factor: tl.tuple, row: Tensor, group: Tensor) -> Tensor:
    if factor.tensor_scale is not None:
        sums *= tl.load(factor.tensor_scale)
    if factor.row_scales is not None:
        sums *= tl.load(factor.row_scales + row, row < factor.rows, 0.0)
    if factor.group_scales is not None:
        sums *= tl.load(factor.group_scales + group * factor.rows + row, row < factor.rows, 0.0)
    return sums


@triton.jit(do_not_specialize=["count"])
def grouped_matmul_kernel(
    a: tl.tuple,
    b: tl.tuple,
    out: Tensor,
    sizes: Tensor,
    count: Tensor,
    n: Tensor,
    depth: Tensor,
    pitch: Tensor,
    HOW: tl.constexpr,
) -> None:
    """All groups' GEMMs. `out` has `n` columns and no padding."""
    ROWS: tl.constexpr = HOW.rows
    COLS: tl.constexpr = HOW.cols
    MULTIPLE: tl.constexpr = HOW.multiple
    if HOW.product == "grad_weight":
        tiles = tl.cdiv(a.rows, ROWS) * tl.cdiv(n, COLS)
        down, across = tile_corner(tl.program_id(0) % tiles, tl.cdiv(n, COLS), 1, 1)
        group, _, top, size = _find_group((sizes, count), tl.program_id(0) // tiles, False, MULTIPLE)
        a_place, b_place, length = (down, top), (across, top), align_up(size, 16).to(tl.int32)
        first_row, rows_left = group * a.rows + down * ROWS, a.rows - down * ROWS
    else:
        down, across = output_tile(a.rows, n, ROWS, COLS)
        group, first, top, size = _find_group((sizes, count), down * ROWS, True, MULTIPLE)
        a_place, length = (down, 0), depth
        if HOW.product == "forward":
            b_place = (group * (pitch // COLS) + across, 0)
        else:
            b_place = (across, group * pitch)
        first_row, rows_left = first + down * ROWS - top, top + size - down * ROWS
    if rows_left > 0:
        if HOW.formats is None:
            sums = _sums(a, b, a_place, b_place, length, HOW)
        else:
            sums = _micro_sums(a, b, a_place, b_place, length, HOW)
        row, col = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
        sums = _scaled_after(sums, a, a_place[0] * ROWS + row, group)
        sums = _scaled_after(sums, b, b_place[0] * COLS + col, group)
        target = out + (first_row + row) * n + across * COLS + col
        tl.store(target, sums.to(out.dtype.element_ty), (row < rows_left) & (across * COLS + col < n))


_ROWS, _COLS = 32, 128  # of the kernels that only copy or scale


@dataclass(frozen=True)
class _Kernel:
    plan: Callable[..., Kernel]  # from one call's arguments, of which it keeps only shapes and types

    def __call__(self, *arguments: Any) -> Any:
        return self.plan(*arguments)(*arguments)


def kernels(step: str, *subject: Any) -> dict[str, Kernel]:
    if step == "matmul":
        return _matmul_kernels(*subject)
    if step == "pad":
        return {"triton": _Kernel(_plan_padding)}
    # NVFP4's rule needs the whole tensor's amax first, which is left to plain PyTorch.
    return {} if subject[0].scale == "e4m3" else {"triton": _Kernel(_plan_scaling)}


def _plan_padding(x: torch.Tensor, groups: Groups) -> Kernel:
    count, height, cols = len(groups.sizes), groups.height, x.shape[1]
    launch = launcher(pad_groups_kernel, x.device, groups.multiple, _ROWS, _COLS)
    programs = height // _ROWS * ceil_div(cols, _COLS)

    def pad(x: torch.Tensor, groups: Groups) -> torch.Tensor:
        launch(programs, x, out := x.new_empty((height, cols)), groups.sizes, count, cols)
        return out

    return pad


def _plan_scaling(x: torch.Tensor, groups: Groups, cast: Cast) -> Kernel:
    count, (height, cols) = len(groups.sizes), x.shape
    spec = output_spec(codes_spec(cast, 1), Layout(cast), gpu.architecture(x.device))
    constants, programs = (spec, groups.multiple, _ROWS, _COLS), count * ceil_div(cols, _COLS)
    launch = launcher(scale_groups_kernel, x.device, *constants, num_warps=8, enable_fp_fusion=False)

    def scale(x: torch.Tensor, groups: Groups, _: Cast) -> tuple[torch.Tensor, torch.Tensor]:
        out = x.new_empty((height, cols), dtype=torch.float32)
        scales = x.new_empty((count, cols), dtype=torch.float32)
        launch(programs, x, out, scales, groups.sizes, count, height, cols)
        return out, scales

    return scale


@dataclass(frozen=True)
class _How:
    """What the GEMM is compiled for."""

    product: str
    multiple: int
    rows: int
    cols: int
    step: int
    promote: bool
    precision: str | None
    a_layout: Layout | None
    b_layout: Layout | None
    formats: tuple[str, ...] | None  # for the block-scaled instructions


def _promotes(task: Task, arch: int) -> bool:
    product = task.specs[0].product
    if route_for(product, arch) is not Route.SCALED:
        return False
    # A group's number of rows is not known here, and could overflow an int32 sum.
    unbounded = task.product == "grad_weight" and product.lhs is not None and product.lhs.format == "int8"
    return unbounded or promotes(product, arch)


def _wide_dtype(task: Task, arch: int) -> torch.dtype:
    product = task.specs[0].product
    return emulation_dtype(product, task.plain, arch) if product.lhs or product.rhs else task.plain


def _matmul_kernels(task: Task, device: torch.device) -> dict[str, Kernel]:
    arch = gpu.architecture(device)
    route = route_for(task.specs[0].product, arch)
    if route is Route.MICRO:
        offered = micro_configs(arch)
    elif route is not Route.SCALED and _wide_dtype(task, arch) == torch.float32:
        offered = [Config(64, 64, 8, 2)]
    else:  # a wider tile could span two groups' weights
        offered = [config for config in configs(_promotes(task, arch), arch) if config.cols <= 128]
    return {str(config): _Kernel(functools.partial(_plan_matmul, config)) for config in offered}


class _Reader:
    """Gives an operand as the GEMM's kernel takes it."""

    def __init__(self, operand: GroupedOperand, spec: OperandSpec, task: Task, arch: int) -> None:
        matrix, self.layout = operand.matrix, None
        if isinstance(matrix, Dense):
            self.dtype = _wide_dtype(task, arch)
            self.rows, self.summed = matrix.values.shape[:: 1 if matrix.axis == 1 else -1]
            return
        assert isinstance(matrix, GemmOperand)
        self._wider = widening(matrix.layout, spec.product, task.plain, matrix.device)
        self.layout = layout = self._wider or matrix.layout
        self.dtype, (self.rows, self.summed) = layout.gemm_dtype, matrix.shape
        self._outer_scaled, self._by_row = layout.outer_scaled, layout.cast.block is not None

    def __call__(self, operand: GroupedOperand) -> GroupedFactor:
        matrix: Any = operand.matrix
        scales: tuple[torch.Tensor | None, ...] = (None,) * 4
        if self.layout is None:
            data = matrix.values.to(self.dtype)
            data = data if matrix.axis == 1 else data.T
        else:
            data, own, whole, _, _ = widened(matrix, self._wider) if self._wider else matrix
            data, scales = data.view(self.dtype), (own, whole, None, operand.scales)
            if self._outer_scaled:
                scales = (None, *((None, own) if self._by_row else (own, None)), operand.scales)
        return GroupedFactor._make((data, *scales, self.rows, self.summed, *data.stride()))


def _plan_matmul(config: Config, task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> Kernel:
    device, product = lhs.matrix.device, task.specs[0].product
    arch = gpu.architecture(device)
    a, b = _Reader(lhs, task.specs[0], task, arch), _Reader(rhs, task.specs[1], task, arch)
    a_layout, b_layout = a.layout, b.layout
    # Cast operands are padded with zeros, and a depth that is a multiple of 16 keeps the loads wide.
    depth = round_up(a.summed, 16) if a_layout and b_layout else a.summed
    promote = _promotes(task, arch)
    if a.dtype == torch.int8 and depth > LONGEST_INT32_SUM and not promote:
        promote, config = True, configs(True, arch)[0]
    formats = None
    if a_layout and b_layout and route_for(product, arch) is Route.MICRO:
        formats = tuple(
            "e4m3" if side.content == "e4m3" else side.cast.format for side in (a_layout, b_layout)
        )
    precision = "ieee" if a.dtype == torch.float32 else None
    tile = (config.rows, config.cols, PROMOTED_BLOCK // a.dtype.itemsize)
    how = _How(task.product, task.groups.multiple, *tile, promote, precision, a_layout, b_layout, formats)
    # Given no limit on registers, ptxas spills a little to fit more programs.
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": 255}
    launch, shape = launcher(grouped_matmul_kernel, device, how, **options), task.result_shape
    count, n = len(task.groups.sizes), shape[-1]
    tiles = ceil_div(a.rows, config.rows) * ceil_div(n, config.cols)
    programs = tiles * count if task.product == "grad_weight" else tiles

    def matmul(task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> torch.Tensor:
        out = torch.empty(shape, dtype=task.dtype, device=device)
        launch(programs, a(lhs), b(rhs), out, task.groups.sizes, count, n, depth, task.pitch)
        return out

    return matmul
