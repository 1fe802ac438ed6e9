"""Triton kernels for the GEMMs that cuBLASLt lacks: out [m, n] = a [m, k] · b [n, k]ᵀ · scales + bias.

Sums are float32, or int32 for INT8. The scales that are constant along k and the bias are applied in float32,
and the result is rounded once.

Before Blackwell, tensor cores keep only about 14 bits of an FP8 sum. With promotion, each step of 128 is
summed there, multiplied by its block scales, and added to a float32 sum in ordinary registers.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from octavo.core.recipe import Product
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.elements import Tensor, align_up
from octavo.kernels.cuda.gemm_plan import Gemm, GemmKernel, GemmProblem
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.layout import PROMOTED_BLOCK, WHOLE, GemmOperand
from octavo.kernels.cuda.scales import scale_places
from octavo.kernels.runtime.registry import Kernel

_GROUP = tl.constexpr(8)


class KernelOperand(NamedTuple):
    """The tensors of one operand, as the kernels take them."""

    data: Any
    block_scales: Any
    outer_scale: Any


@triton.jit
def output_tile(m: Tensor, n: Tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Return the row and column of this program's tile.

    Neighbouring programs go down a few rows of tiles before they go across, so they share operands in L2.
    """
    per_group = _GROUP * tl.cdiv(n, COLS)
    first, within = tl.program_id(0) // per_group * _GROUP, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(m, ROWS) - first, _GROUP)
    return (first + within % height).to(tl.int64), (within // height).to(tl.int64)


@triton.jit
def _rows_of(
    data: Tensor, tile: Tensor, count: Tensor, width: Tensor, ROWS: tl.constexpr, STEP: tl.constexpr
) -> Tensor:
    """Return the addresses of a tile's first step.

    Rows past the end repeat the last, which spares the loop a mask. Their results are not stored.
    """
    row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), count - 1)
    return data + row[:, None] * width + tl.arange(0, STEP)[None, :]


@triton.jit
def _outer_scale(scale: Tensor, index: Tensor, count: Tensor, LAYOUT: tl.constexpr) -> Tensor:
    if LAYOUT.outer_scaled and LAYOUT.cast.block is not None:
        result = tl.load(scale + index, index < count, 0.0)
    else:
        result = tl.load(scale)
    return result


@triton.jit
def _epilogue(
    sums: Tensor,
    corner: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    result: tl.tuple,
    A: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Apply the outer scales and the bias to a tile of float32 sums, round it and store it."""
    out, bias, m, n = result
    row = corner[0] * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
    col = corner[1] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    if a.outer_scale is not None:
        sums *= _outer_scale(a.outer_scale, row, m, A)
    if b.outer_scale is not None:
        sums *= _outer_scale(b.outer_scale, col, n, B)
    if bias is not None:
        sums += tl.load(bias + col, col < n, 0.0).to(tl.float32)
    tl.store(out + row * n + col, sums.to(out.dtype.element_ty), (row < m) & (col < n))


@triton.jit
def block_scale(
    scales: Tensor,
    tile: Tensor,
    count: Tensor,
    start: Tensor,
    k: Tensor,
    ROWS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> Tensor:
    """Return the scale of each row of a tile, for the block that starts at `start` along k."""
    if LAYOUT.rows_per_scale >= ROWS:  # one number for the whole tile
        row = tile * ROWS
    else:
        row = tl.minimum(tile * ROWS + tl.arange(0, ROWS), count - 1)
    return tl.load(scales + scale_places(row, start, count, k, LAYOUT)[0]).broadcast_to(ROWS)


@triton.jit(do_not_specialize=["m", "k"])
def scaled_matmul_kernel(
    a: tl.tuple,
    b: tl.tuple,
    out: Tensor,
    bias: Tensor,
    m: Tensor,
    n: Tensor,
    k: Tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    PROMOTE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program computes one tile from FP8, INT8 or BF16 data, `STEP` elements of k at a time."""
    down, across = output_tile(m, n, ROWS, COLS)
    width = align_up(k, A.col_multiple)
    a_rows = _rows_of(a.data, down, m, width, ROWS, STEP)
    b_rows = _rows_of(b.data, across, n, width, COLS, STEP)
    SUM: tl.constexpr = tl.int32 if a.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32 if PROMOTE else SUM)
    for start in range(0, width, STEP):
        inside = start + tl.arange(0, STEP)[None, :] < width
        a_part, b_part = tl.load(a_rows + start, inside, 0.0), tl.load(b_rows + start, inside, 0.0)
        if PROMOTE:
            partial = tl.dot(a_part, b_part.T, out_dtype=SUM).to(tl.float32)
            if a.block_scales is not None:
                partial *= block_scale(a.block_scales, down, m, start, k, ROWS, A)[:, None]
            if b.block_scales is not None:
                partial *= block_scale(b.block_scales, across, n, start, k, COLS, B)[None, :]
            sums = tl.fma(partial, 1.0, sums)  # Triton would fold a plain `+` back into the dot
        else:
            sums = tl.dot(a_part, b_part.T, sums, out_dtype=SUM)
    _epilogue(sums.to(tl.float32), (down, across), a, b, (out, bias, m, n), A, B)


@triton.jit
def swizzled_scales(
    scales: Tensor, tile: Tensor, step: Tensor, steps: Tensor, BLOCKS: tl.constexpr
) -> Tensor:
    """Load the scales of 128 rows by 128 elements of k, which lie together, as [128, blocks]."""
    run = tl.load(scales + (tile * steps + step) * (128 * BLOCKS) + tl.arange(0, 128 * BLOCKS))
    return run.reshape(BLOCKS // 4, 32, 4, 4).permute(2, 1, 0, 3).reshape(128, BLOCKS)


@triton.jit(do_not_specialize=["m", "k"])
def block_scaled_matmul_kernel(
    a: tl.tuple,
    b: tl.tuple,
    out: Tensor,
    bias: Tensor,
    m: Tensor,
    n: Tensor,
    k: Tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
) -> None:
    """A program computes one tile with Blackwell's MX and NVFP4 instructions.

    The tensor cores apply the block scales. Tiles are 128 by 128 by 128, to match the layout of those.
    """
    down, across = output_tile(m, n, 128, 128)
    # Two FP4 codes share a byte.
    BYTES: tl.constexpr = 64 if A_FORMAT == "e2m1" else 128
    BLOCKS: tl.constexpr = 128 // A.cols_per_scale
    steps = tl.cdiv(k, 128)
    a_rows = _rows_of(a.data, down, m, steps * BYTES, 128, BYTES)
    b_rows = _rows_of(b.data, across, n, steps * BYTES, 128, BYTES)
    sums = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        a_scales = swizzled_scales(a.block_scales, down, step, steps, BLOCKS)
        b_scales = swizzled_scales(b.block_scales, across, step, steps, BLOCKS)
        a_part, b_part = tl.load(a_rows + step * BYTES), tl.load(b_rows + step * BYTES)
        sums = tl.dot_scaled(
            a_part, a_scales, tl.constexpr(A_FORMAT), b_part.T, b_scales, tl.constexpr(B_FORMAT), sums
        )
    _epilogue(sums, (down, across), a, b, (out, bias, m, n), A, B)


LONGEST_INT32_SUM = 2**31 // 127**2  # a longer INT8 sum could overflow, and so is promoted


class Config(NamedTuple):
    """A tile size, with its warps and the pipeline stages that it keeps in shared memory."""

    rows: int
    cols: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.cols}, {self.warps} warps, {self.stages} stages"


def promotes(product: Product, arch: int) -> bool:
    """Whether the GEMM needs promotion: for block scales, or for accurate FP8 sums before Blackwell."""
    casts = [cast for cast in (product.lhs, product.rhs) if cast]
    if any(cast.block not in WHOLE for cast in casts):
        return True
    return casts[0].format != "int8" and arch < gpu.BLACKWELL and not product.fast_accumulate


def configs(promote: bool, arch: int) -> list[Config]:
    """Return the tile configurations, best first.

    Promotion keeps two sums in registers, so its tiles are smaller. Ada and sm_120 have 99 KiB of shared
    memory for the stages, and Hopper and sm_100 have 227.
    """
    if promote and arch == gpu.HOPPER:
        return [Config(128, 128, 8, 4), Config(64, 128, 4, 4)]
    if promote:
        return [Config(64, 128, 8, 3), Config(64, 64, 4, 4)]
    if arch not in (gpu.HOPPER, gpu.BLACKWELL):
        return [Config(128, 128, 8, 3), Config(64, 128, 4, 3)]
    return [Config(128, 256, 8, 3), Config(128, 128, 8, 4), Config(64, 128, 4, 4)]


def scaled_kernels(product: Product, arch: int) -> dict[str, Kernel]:
    promote = promotes(product, arch)
    return {
        str(config): GemmKernel(functools.partial(_scaled, config, promote))
        for config in configs(promote, arch)
    }


def bf16_kernels(plain: torch.dtype, arch: int) -> dict[str, Kernel]:
    return {
        str(config): GemmKernel(functools.partial(_scaled, config, False), plain)
        for config in configs(False, arch)
    }


def block_scaled_configs(arch: int) -> list[Config]:
    if arch == gpu.BLACKWELL:
        return [Config(128, 128, 4, 4), Config(128, 128, 8, 3)]
    return [Config(128, 128, 8, 2)]


def block_scaled_kernels(arch: int) -> dict[str, Kernel]:
    return {
        str(config): GemmKernel(functools.partial(_block_scaled, config))
        for config in block_scaled_configs(arch)
    }


def _kernel_operand(operand: GemmOperand) -> KernelOperand:
    return KernelOperand(
        operand.typed, None if operand.layout.outer_scaled else operand.scales, operand.outer_scale
    )


def _plan(kernel: object, config: Config, problem: GemmProblem, *constants: object) -> Gemm:
    a_layout, b_layout, m, n, k, _, dtype, device = problem
    options = {"num_warps": config.warps, "num_stages": config.stages}
    launch = launcher(kernel, device, a_layout, b_layout, *constants, **options)
    tiles = ceil_div(m, config.rows) * ceil_div(n, config.cols)

    def gemm(a: GemmOperand, b: GemmOperand, bias: torch.Tensor | None) -> torch.Tensor:
        out = torch.empty((m, n), dtype=dtype, device=device)
        bias = None if bias is None else bias.contiguous()
        launch(tiles, _kernel_operand(a), _kernel_operand(b), out, bias, m, n, k)
        return out

    return gemm


def _scaled(config: Config, promote: bool, problem: GemmProblem) -> Gemm:
    if problem.a.gemm_dtype == torch.int8 and problem.k > LONGEST_INT32_SUM and not promote:
        promote, config = True, configs(True, gpu.architecture(problem.device))[0]
    step = PROMOTED_BLOCK // problem.a.gemm_dtype.itemsize
    return _plan(scaled_matmul_kernel, config, problem, promote, config.rows, config.cols, step)


def _block_scaled(config: Config, problem: GemmProblem) -> Gemm:
    formats = (
        "e4m3" if layout.content == "e4m3" else layout.cast.format for layout in (problem.a, problem.b)
    )
    return _plan(block_scaled_matmul_kernel, config, problem, *formats)
