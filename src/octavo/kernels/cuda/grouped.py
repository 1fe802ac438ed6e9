"""Triton kernels for a grouped layer: out[rows of group i] = x[rows of group i] · w[i]ᵀ, and its gradients.

Each op is one launch however many groups there are. The group sizes stay on the GPU, since reading them would
make the host wait, so each program finds its own group by a prefix sum. Groups are padded to 128 rows, so
that no tile spans two. Sums are float32, or int32 for INT8, and the result is rounded once, after the scales.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec, codes_spec
from octavo.kernels.common.grouped import GroupedGemm, GroupedOperand, Groups
from octavo.kernels.common.operands import Dense, ceil_div, round_up
from octavo.kernels.cuda import gpu, triton_gemm
from octavo.kernels.cuda.dequantize import widened, widening
from octavo.kernels.cuda.elements import Tensor, align_up, magnitude_bits
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.layout import PROMOTED_BLOCK, GemmOperand, Layout, Route, emulation_dtype, route_for
from octavo.kernels.cuda.output_spec import output_spec
from octavo.kernels.cuda.scales import block_scales, scale_values
from octavo.kernels.cuda.tiles import load_tile, tile_corner
from octavo.kernels.cuda.triton_gemm import Config, block_scale, output_tile, swizzled_scales
from octavo.kernels.runtime.registry import Kernel

_SIZES_AT_ONCE = tl.constexpr(128)


class KernelOperand(NamedTuple):
    """One operand as the GEMM kernel takes it, [rows, summed]. The strides count elements of `data`."""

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
    """Return a group's number, first row, first padded row and size.

    `wanted` is the group's number or, with `BY_ROW`, one of its padded rows.
    """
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
    """Copy x [rows, cols] so that each group starts at a multiple of `MULTIPLE` rows, with zeros between."""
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
    """Give each column of a group its own scale, and store the scaled values in float32.

    A program reads one strip of one group twice: for the amaxes, and to scale it.
    """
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
    operand: tl.tuple,
    tile: Tensor,
    start: Tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    UNCAST: tl.constexpr = False,
) -> Tensor:
    """Return the addresses of a tile's first step.

    Rows past the end repeat others, which spares the loop a mask. Their results are not stored.
    """
    row = tile * ROWS + tl.arange(0, ROWS)
    # An uncast operand may lie transposed, and only a remainder lets the compiler see its rows as adjacent.
    row = row % operand.rows if UNCAST else tl.minimum(row, operand.rows - 1)
    summed = start + tl.arange(0, STEP)
    return operand.data + row[:, None] * operand.row_stride + summed[None, :] * operand.summed_stride


@triton.jit
def _sums(
    a: tl.tuple, b: tl.tuple, a_place: tl.tuple, b_place: tl.tuple, depth: Tensor, CONFIG: tl.constexpr
) -> Tensor:
    """Return one tile of the GEMM in float32. A place is a tile of rows and the start of the sum."""
    ROWS: tl.constexpr = CONFIG.rows
    COLS: tl.constexpr = CONFIG.cols
    STEP: tl.constexpr = CONFIG.step
    A: tl.constexpr = CONFIG.a_layout
    B: tl.constexpr = CONFIG.b_layout
    PRECISION: tl.constexpr = CONFIG.precision
    a_rows = _first_elements(a, *a_place, ROWS, STEP, A is None)
    b_rows = _first_elements(b, *b_place, COLS, STEP, B is None)
    SUM: tl.constexpr = tl.int32 if a.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32 if CONFIG.promote else SUM)
    for start in range(0, depth, STEP):
        inside = start + tl.arange(0, STEP)[None, :] < depth
        a_part = tl.load(a_rows + tl.cast(start, tl.int64) * a.summed_stride, inside, 0.0)
        b_part = tl.load(b_rows + tl.cast(start, tl.int64) * b.summed_stride, inside, 0.0)
        if CONFIG.promote:
            # Promotion, as in `triton_gemm.py`: each step's sum is scaled and added in full float32.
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
def _block_scaled_sums(
    a: tl.tuple, b: tl.tuple, a_place: tl.tuple, b_place: tl.tuple, depth: Tensor, CONFIG: tl.constexpr
) -> Tensor:
    """Return one tile of the GEMM from Blackwell's block-scaled instructions, 128 by 128 by 128."""
    A_FORMAT: tl.constexpr = CONFIG.formats[0]
    B_FORMAT: tl.constexpr = CONFIG.formats[1]
    BYTES: tl.constexpr = 64 if A_FORMAT == "e2m1" else 128
    BLOCKS: tl.constexpr = 128 // CONFIG.a_layout.cols_per_scale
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
def _apply_outer_scales(sums: Tensor, operand: tl.tuple, row: Tensor, group: Tensor) -> Tensor:
    """Multiply finished sums by those scales of one operand that are constant along the sum."""
    if operand.tensor_scale is not None:
        sums *= tl.load(operand.tensor_scale)
    if operand.row_scales is not None:
        sums *= tl.load(operand.row_scales + row, row < operand.rows, 0.0)
    if operand.group_scales is not None:
        sums *= tl.load(operand.group_scales + group * operand.rows + row, row < operand.rows, 0.0)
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
    CONFIG: tl.constexpr,
) -> None:
    """A program computes one tile of one group. `out` has `n` columns and no padding.

    `depth` is the length of the sum, and `pitch` the number of rows between two groups' weights.
    """
    ROWS: tl.constexpr = CONFIG.rows
    COLS: tl.constexpr = CONFIG.cols
    MULTIPLE: tl.constexpr = CONFIG.multiple
    if CONFIG.role == "grad_weight":
        # Each group has a whole [out, in] result, and sums over its own rows.
        tiles = tl.cdiv(a.rows, ROWS) * tl.cdiv(n, COLS)
        down, across = tile_corner(tl.program_id(0) % tiles, tl.cdiv(n, COLS), 1, 1)
        group, _, top, size = _find_group((sizes, count), tl.program_id(0) // tiles, False, MULTIPLE)
        a_place, b_place, length = (down, top), (across, top), align_up(size, 16).to(tl.int32)
        first_row, rows_left = group * a.rows + down * ROWS, a.rows - down * ROWS
    else:
        down, across = output_tile(a.rows, n, ROWS, COLS)
        group, first, top, size = _find_group((sizes, count), down * ROWS, True, MULTIPLE)
        a_place, length = (down, 0), depth
        if CONFIG.role == "forward":
            b_place = (group * (pitch // COLS) + across, 0)
        else:
            b_place = (across, group * pitch)
        first_row, rows_left = first + down * ROWS - top, top + size - down * ROWS
    # The grid covers the largest padded height that the sizes could give, so some programs have no rows.
    if rows_left > 0:
        if CONFIG.formats is None:
            sums = _sums(a, b, a_place, b_place, length, CONFIG)
        else:
            sums = _block_scaled_sums(a, b, a_place, b_place, length, CONFIG)
        row, col = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
        sums = _apply_outer_scales(sums, a, a_place[0] * ROWS + row, group)
        sums = _apply_outer_scales(sums, b, b_place[0] * COLS + col, group)
        target = out + (first_row + row) * n + across * COLS + col
        tl.store(target, sums.to(out.dtype.element_ty), (row < rows_left) & (across * COLS + col < n))


_ROWS, _COLS = 32, 128  # of the kernels that only copy or scale


@dataclass(frozen=True)
class _Kernel:
    """A registry kernel that is planned from one call's arguments."""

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
class _Constants:
    """The compile-time constants of the GEMM kernel."""

    role: str  # "forward", "grad_input" or "grad_weight"
    multiple: int
    rows: int
    cols: int
    step: int
    promote: bool
    precision: str | None
    a_layout: Layout | None
    b_layout: Layout | None
    formats: tuple[str, ...] | None  # for the block-scaled instructions


def _promotes(gemm: GroupedGemm, arch: int) -> bool:
    product = gemm.specs[0].product
    if route_for(product, arch) is not Route.SCALED:
        return False
    # A group's number of rows is not known here, and could overflow an int32 sum.
    unbounded = gemm.role == "grad_weight" and product.lhs is not None and product.lhs.format == "int8"
    return unbounded or triton_gemm.promotes(product, arch)


def _wide_dtype(gemm: GroupedGemm, arch: int) -> torch.dtype:
    product = gemm.specs[0].product
    return emulation_dtype(product, gemm.plain, arch) if product.lhs or product.rhs else gemm.plain


def _matmul_kernels(gemm: GroupedGemm, device: torch.device) -> dict[str, Kernel]:
    arch = gpu.architecture(device)
    route = route_for(gemm.specs[0].product, arch)
    if route is Route.BLOCK_SCALED:
        offered = triton_gemm.block_scaled_configs(arch)
    elif route is not Route.SCALED and _wide_dtype(gemm, arch) == torch.float32:
        offered = [Config(64, 64, 8, 2)]
    else:  # a wider tile could span two groups' weights
        offered = [
            config for config in triton_gemm.configs(_promotes(gemm, arch), arch) if config.cols <= 128
        ]
    return {str(config): _Kernel(functools.partial(_plan_matmul, config)) for config in offered}


class _OperandView:
    """Turns an operand into the `KernelOperand` that the GEMM kernel takes."""

    def __init__(self, operand: GroupedOperand, spec: OperandSpec, gemm: GroupedGemm, arch: int) -> None:
        matrix, self.layout = operand.matrix, None
        if isinstance(matrix, Dense):
            self.dtype = _wide_dtype(gemm, arch)
            self.rows, self.summed = matrix.values.shape[:: 1 if matrix.axis == 1 else -1]
            return
        assert isinstance(matrix, GemmOperand)
        self._wider = widening(matrix.layout, spec.product, gemm.plain, matrix.device)
        self.layout = layout = self._wider or matrix.layout
        self.dtype, (self.rows, self.summed) = layout.gemm_dtype, matrix.shape
        self._outer_scaled, self._by_row = layout.outer_scaled, layout.cast.block is not None

    def __call__(self, operand: GroupedOperand) -> KernelOperand:
        matrix: Any = operand.matrix
        scales: tuple[torch.Tensor | None, ...] = (None,) * 4
        if self.layout is None:
            data = matrix.values.to(self.dtype)
            data = data if matrix.axis == 1 else data.T
        else:
            data, own, tensor_scale, _, _ = widened(matrix, self._wider) if self._wider else matrix
            data, scales = data.view(self.dtype), (own, tensor_scale, None, operand.scales)
            if self._outer_scaled:
                scales = (None, *((None, own) if self._by_row else (own, None)), operand.scales)
        return KernelOperand._make((data, *scales, self.rows, self.summed, *data.stride()))


def _plan_matmul(config: Config, gemm: GroupedGemm, lhs: GroupedOperand, rhs: GroupedOperand) -> Kernel:
    device, product = lhs.matrix.device, gemm.specs[0].product
    arch = gpu.architecture(device)
    a, b = _OperandView(lhs, gemm.specs[0], gemm, arch), _OperandView(rhs, gemm.specs[1], gemm, arch)
    a_layout, b_layout = a.layout, b.layout
    # Cast operands are padded with zeros, and a depth that is a multiple of 16 keeps the loads wide.
    depth = round_up(a.summed, 16) if a_layout and b_layout else a.summed
    promote = _promotes(gemm, arch)
    if a.dtype == torch.int8 and depth > triton_gemm.LONGEST_INT32_SUM and not promote:
        promote, config = True, triton_gemm.configs(True, arch)[0]
    formats = None
    if a_layout and b_layout and route_for(product, arch) is Route.BLOCK_SCALED:
        formats = tuple(
            "e4m3" if layout.content == "e4m3" else layout.cast.format for layout in (a_layout, b_layout)
        )
    precision = "ieee" if a.dtype == torch.float32 else None
    tile = (config.rows, config.cols, PROMOTED_BLOCK // a.dtype.itemsize)
    constants = _Constants(
        gemm.role, gemm.groups.multiple, *tile, promote, precision, a_layout, b_layout, formats
    )
    # Given no limit on registers, ptxas spills a little to fit more programs.
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": 255}
    launch, shape = launcher(grouped_matmul_kernel, device, constants, **options), gemm.result_shape
    count, n = len(gemm.groups.sizes), shape[-1]
    tiles = ceil_div(a.rows, config.rows) * ceil_div(n, config.cols)
    programs = tiles * count if gemm.role == "grad_weight" else tiles

    def matmul(gemm: GroupedGemm, lhs: GroupedOperand, rhs: GroupedOperand) -> torch.Tensor:
        out = torch.empty(shape, dtype=gemm.dtype, device=device)
        launch(programs, a(lhs), b(rhs), out, gemm.groups.sizes, count, n, depth, gemm.pitch)
        return out

    return matmul
