"""Triton kernels for a convolution's three GEMMs, as implicit GEMMs.

    y[pixel, out] = Σ over taps and in channels of x[pixel + tap, in] · w[tap, out, in]

A tile gathers its pixels for each tap as it goes, so no im2col matrix is ever written. Sums are float32, or
int32 for INT8, and the result is rounded once, after the scales and the bias.

The input's gradient and a transposed convolution's output gather backwards, where a stride leaves most taps
without a source. So their pixels are grouped by phase, the position modulo the stride, and a tile visits only
the taps of its phase.

Codes go to the tensor cores only if their scales span a tensor or a row. A window shifts smaller blocks
against each other, so their scales are folded into the values, which are then multiplied in a wider type.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.functional import pad

from octavo.core.cast import Cast
from octavo.core.errors import TensorError
from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.common.convolution import OPERANDS, RESULTS, ConvolutionGemm, Geometry, Shape, Window
from octavo.kernels.common.operands import HADAMARD_SIZE, Dense, Operand, ceil_div, round_up
from octavo.kernels.cuda import gpu, matmul
from octavo.kernels.cuda.dequantize import readable
from octavo.kernels.cuda.elements import Tensor, align_up
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.layout import WHOLE, GemmOperand, Route, emulation_dtype, route_for
from octavo.kernels.reference.convolution import inverse_hadamard
from octavo.kernels.runtime.registry import Kernel


class Matrix(NamedTuple):
    """One operand as the kernels take it. Its rows are `pitch` elements apart."""

    data: Any
    pitch: int
    tensor_scale: Any
    scales: Any  # one for each index of the axis that the cast did not sum along


@triton.jit
def _unravelled(index: Tensor, extents: tl.tuple) -> tl.tuple:
    """Return the sample, frame, row and column of a flat index."""
    line = index // extents[2]
    frame = line // extents[1]
    return frame // extents[0], frame % extents[0], line % extents[1], index % extents[2]


@triton.jit
def _ravelled(sample: Tensor, frame: Tensor, row: Tensor, col: Tensor, extents: tl.tuple) -> Tensor:
    return ((sample * extents[0] + frame) * extents[1] + row) * extents[2] + col


@triton.jit
def _source_index(
    place: Tensor, tap: Tensor, extent: Tensor, AXIS: tl.constexpr, CONFIG: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Return the position along one axis that a tap connects `place` with, and whether there is one."""
    STRIDE: tl.constexpr = CONFIG.window.stride[AXIS]
    PADDING: tl.constexpr = CONFIG.window.padding[AXIS]
    DILATION: tl.constexpr = CONFIG.window.dilation[AXIS]
    if CONFIG.backwards:
        scaled = place + PADDING - tap * DILATION
        other = scaled // STRIDE
        exists = (scaled >= 0) & (scaled % STRIDE == 0) & (other < extent)
    else:
        other = place * STRIDE - PADDING + tap * DILATION
        exists = (other >= 0) & (other < extent)
    return other, exists


@triton.jit
def _gathered(
    place: tl.tuple, tap: tl.tuple, extents: tl.tuple, CONFIG: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Return the source row that a tap connects each pixel with, and whether it lies inside the source."""
    frame, frame_exists = _source_index(place[1], tap[1], extents[0], 0, CONFIG)
    row, row_exists = _source_index(place[2], tap[2], extents[1], 1, CONFIG)
    col, col_exists = _source_index(place[3], tap[3], extents[2], 2, CONFIG)
    return _ravelled(place[0].to(tl.int64), frame, row, col, extents), frame_exists & row_exists & col_exists


@triton.jit
def _tap_of_phase(index: Tensor, phase: tl.tuple, CONFIG: tl.constexpr) -> tuple[tl.tuple, Tensor]:
    """Return the place in the window of a phase's `index`th tap, and whether it has so many."""
    tap = _unravelled(index, tl.constexpr(CONFIG.phase_window))
    front = tap[1] * CONFIG.phases[0] + (phase[1] + CONFIG.window.padding[0]) % CONFIG.phases[0]
    down = tap[2] * CONFIG.phases[1] + (phase[2] + CONFIG.window.padding[1]) % CONFIG.phases[1]
    across = tap[3] * CONFIG.phases[2] + (phase[3] + CONFIG.window.padding[2]) % CONFIG.phases[2]
    exists = (
        (front < CONFIG.window.size[0]) & (down < CONFIG.window.size[1]) & (across < CONFIG.window.size[2])
    )
    return (tap[0], front, down, across), exists


@triton.jit
def _with_tensor_scales(sums: Tensor, a: tl.tuple, b: tl.tuple) -> Tensor:
    if a.tensor_scale is not None:
        sums *= tl.load(a.tensor_scale)
    if b.tensor_scale is not None:
        sums *= tl.load(b.tensor_scale)
    return sums


_SIZES = ["pixels", "depth", "height", "width", "source_depth", "source_height", "source_width", "groups"]


@triton.jit(do_not_specialize=_SIZES)
def convolution_kernel(
    a: tl.tuple,
    w: tl.tuple,
    out: Tensor,
    bias: Tensor,
    pixels: Tensor,
    depth: Tensor,
    height: Tensor,
    width: Tensor,
    source_depth: Tensor,
    source_height: Tensor,
    source_width: Tensor,
    groups: Tensor,
    summed: Tensor,
    produced: Tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute y or the input's gradient. A program computes a tile of pixels by channels.

    `summed` and `produced` count the channels of one group, and `pixels` those of one phase.
    """
    ROWS: tl.constexpr = CONFIG.rows
    COLS: tl.constexpr = CONFIG.cols
    STEP: tl.constexpr = CONFIG.step
    TAPS: tl.constexpr = CONFIG.phase_taps
    PHASES: tl.constexpr = CONFIG.phase_count
    PRECISION: tl.constexpr = CONFIG.precision
    extents = (depth if CONFIG.has_depth else 1, height, width)
    source_extents = (source_depth if CONFIG.has_depth else 1, source_height, source_width)
    strips = tl.cdiv(produced, COLS)
    group, left = tl.program_id(0) // strips % groups, tl.program_id(0) % strips * COLS
    phase = _unravelled(tl.program_id(0) // (strips * groups), tl.constexpr(CONFIG.phases))
    pixel = phase[0] * ROWS + tl.arange(0, ROWS)
    channel, inside, steps = left + tl.arange(0, COLS), pixel < pixels, tl.cdiv(summed, STEP)
    if PHASES == 1:
        place = _unravelled(pixel, extents)
    else:
        cells = (
            (extents[0] + CONFIG.phases[0] - 1) // CONFIG.phases[0],
            tl.cdiv(height, CONFIG.phases[1]),
            tl.cdiv(width, CONFIG.phases[2]),
        )
        sample, frame, down, across = _unravelled(pixel, cells)
        frame = frame * CONFIG.phases[0] + phase[1]
        down = down * CONFIG.phases[1] + phase[2]
        across = across * CONFIG.phases[2] + phase[3]
        inside &= (frame < extents[0]) & (down < height) & (across < width)
        place, pixel = (sample, frame, down, across), _ravelled(sample, frame, down, across, extents)
    SUM: tl.constexpr = tl.int32 if a.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32 if CONFIG.promote else SUM)
    # Taps and channels share one loop, so that Triton pipelines the loads across taps too.
    for step_index in range(TAPS * steps):
        tap, k = step_index // steps, step_index % steps * STEP + tl.arange(0, STEP)[None, :]
        offsets, has_tap = _tap_of_phase(tap, phase, CONFIG)
        a_row, exists = _gathered(place, offsets, source_extents, CONFIG)
        exists &= inside
        has_weight = channel < produced
        if PHASES > 1:
            tap = _ravelled(0, offsets[1], offsets[2], offsets[3], tl.constexpr(CONFIG.window.size))
            exists &= has_tap
            has_weight &= has_tap
        if CONFIG.role == "forward":  # w is [taps · out, in]
            w_row, w_col = (tap * groups + group) * produced + channel, k
        else:  # w is [in, taps · out]
            w_row, w_col = channel, (tap * groups + group) * summed + k
        a_part = tl.load(
            a.data + a_row[:, None] * a.pitch + group * summed + k, exists[:, None] & (k < summed), 0.0
        )
        w_inside = has_weight[:, None] & (k < summed)
        w_part = tl.load(w.data + w_row.to(tl.int64)[:, None] * w.pitch + w_col, w_inside, 0.0)
        if CONFIG.promote:
            # Row scales change from tap to tap, and tensor cores sum FP8 in fewer bits than float32.
            partial = tl.dot(a_part, w_part.T, input_precision=PRECISION, out_dtype=SUM).to(tl.float32)
            if a.scales is not None:
                partial *= tl.load(a.scales + a_row, exists, 0.0)[:, None]
            if w.scales is not None:
                partial *= tl.load(w.scales + w_row, has_weight, 0.0)[None, :]
            sums = tl.fma(partial, 1.0, sums)  # Triton would fold a plain `+` back into the dot
        else:
            sums = tl.dot(a_part, w_part.T, sums, input_precision=PRECISION, out_dtype=SUM)
    sums = _with_tensor_scales(sums.to(tl.float32), a, w)
    col = group * produced + channel[None, :]
    if bias is not None:
        sums += tl.load(bias + col, channel[None, :] < produced, 0.0).to(tl.float32)
    if CONFIG.channels_last:
        target = pixel.to(tl.int64)[:, None] * (groups * produced) + col
    else:
        plane = place[0].to(tl.int64)[:, None] * (groups * produced) + col
        volume = extents[0] * height * width
        target = plane * volume + (pixel % volume)[:, None]
    tl.store(out + target, sums.to(out.dtype.element_ty), inside[:, None] & (channel[None, :] < produced))


@triton.jit(do_not_specialize=[*_SIZES, "steps"])
def weight_gradient_kernel(
    g: tl.tuple,
    x: tl.tuple,
    out: Tensor,
    pixels: Tensor,
    depth: Tensor,
    height: Tensor,
    width: Tensor,
    source_depth: Tensor,
    source_height: Tensor,
    source_width: Tensor,
    groups: Tensor,
    outs: Tensor,
    ins: Tensor,
    steps: Tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Compute the weight's gradient from g [out, pixels] and x [pixels, in], split along the pixels.

    A program sums `steps` steps of one tile of one tap. Each split writes its own float32 [taps · out, in].
    """
    ROWS: tl.constexpr = CONFIG.rows
    COLS: tl.constexpr = CONFIG.cols
    STEP: tl.constexpr = CONFIG.step
    TAPS: tl.constexpr = CONFIG.window.taps
    PRECISION: tl.constexpr = CONFIG.precision
    extents = (depth if CONFIG.has_depth else 1, height, width)
    source_extents = (source_depth if CONFIG.has_depth else 1, source_height, source_width)
    across, down = tl.cdiv(ins, COLS), tl.cdiv(outs, ROWS)
    col = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    row = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    matrix = tl.program_id(0) // (across * down)
    group, tap, split = matrix % groups, matrix // groups % TAPS, matrix // groups // TAPS
    offsets = _unravelled(tap, tl.constexpr(CONFIG.window.size))
    g_rows = g.data + (group * outs + row).to(tl.int64) * g.pitch
    SUM: tl.constexpr = tl.int32 if g.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(pixels, STEP))):
        pixel = step * STEP + tl.arange(0, STEP)
        x_row, exists = _gathered(_unravelled(pixel, extents), offsets, source_extents, CONFIG)
        g_part = tl.load(g_rows + pixel[None, :], (row < outs) & (pixel[None, :] < align_up(pixels, 16)), 0.0)
        x_inside = (exists & (pixel < pixels))[:, None] & (col < ins)
        x_part = tl.load(x.data + x_row[:, None] * x.pitch + group * ins + col, x_inside, 0.0)
        if CONFIG.promote:
            sums = tl.fma(tl.dot(g_part, x_part, out_dtype=SUM).to(tl.float32), 1.0, sums)
        else:
            sums = tl.dot(g_part, x_part, sums, input_precision=PRECISION)
    sums = _with_tensor_scales(sums, g, x)
    if g.scales is not None:
        sums *= tl.load(g.scales + group * outs + row, row < outs, 0.0)
    if x.scales is not None:
        sums *= tl.load(x.scales + group * ins + col, col < ins, 0.0)
    tl.store(out + (matrix.to(tl.int64) * outs + row) * ins + col, sums, (row < outs) & (col < ins))


# No GPU multiplies these codes with others, and BF16 holds them. So a cast that is paired with them gives its
# values in a wider type, which is what a block-scaled convolution reads.
_WIDENING_PARTNER = Cast("e2m1", scale="none")
_ENOUGH_PROGRAMS = 1024
_LEAST_STEPS = 16  # in a split, so that storing its partial sum stays cheap beside computing it
_MOST_PIXELS = 2**31 - 256


class _Config(NamedTuple):
    rows: int
    warps: int

    def __str__(self) -> str:
        return f"triton {self.rows} rows, {self.warps} warps"


@dataclass(frozen=True)
class _Constants:
    """The compile-time constants of both kernels."""

    role: str  # "forward", "grad_input" or "grad_weight"
    window: Window  # with three axes
    has_depth: bool
    backwards: bool  # a source's position is the result's divided by the stride, and not multiplied
    rows: int
    cols: int
    step: int
    promote: bool
    precision: str | None
    channels_last: bool

    @functools.cached_property
    def phases(self) -> Shape:
        """The number of phases along each axis. A dilated axis has one, and masks its taps instead."""
        axes = zip(self.window.stride, self.window.dilation, strict=True)
        return tuple([stride if self.backwards and dilation == 1 else 1 for stride, dilation in axes])

    @property
    def phase_window(self) -> Shape:
        """The most taps that one phase has along each axis."""
        return tuple(map(ceil_div, self.window.size, self.phases))

    @property
    def phase_count(self) -> int:
        return math.prod(self.phases)

    @property
    def phase_taps(self) -> int:
        return math.prod(self.phase_window)


def _multiplies_codes(product: Product, arch: int) -> bool:
    """Whether the tensor cores take the codes themselves."""
    whole = all(cast and cast.block in WHOLE for cast in (product.lhs, product.rhs))
    return whole and not product.rotate and route_for(product, arch) is Route.SCALED


@functools.cache
def _adapted(spec: OperandSpec, arch: int) -> OperandSpec:
    product = spec.product
    if spec.keep and spec.cast and spec.cast.transposable and not product.rotate:
        spec = replace(spec, axis=1)  # the same codes, and a gather wants each pixel's together
    if route_for(product, arch) in (Route.SCALED, Route.BLOCK_SCALED) and not _multiplies_codes(
        product, arch
    ):
        spec = replace(spec, product=replace(product, lhs=spec.cast, rhs=_WIDENING_PARTNER))
    return spec


def adapted(spec: OperandSpec, device: torch.device) -> OperandSpec:
    return _adapted(spec, gpu.architecture(device))


def _wide_dtype(product: Product, plain: torch.dtype | None, arch: int) -> torch.dtype | None:
    """Return the type of emulated operands. Values no longer fit BF16 once a Hadamard transform is undone."""
    if product.rotate:
        return torch.float32
    return emulation_dtype(product, plain, arch) if product.lhs or product.rhs else plain


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    arch = gpu.architecture(device)
    if route_for(product, arch) is Route.PLAIN:
        return True, "Triton, unquantised"
    if _multiplies_codes(product, arch):
        return matmul.describe(product, dtype, device)
    wider = "BF16" if _wide_dtype(product, dtype, arch) == torch.bfloat16 else "float32"
    return False, f"{wider} GEMMs, as no instruction convolves these casts"


def kernels(gemm: ConvolutionGemm, device: torch.device) -> dict[str, Kernel]:
    if gemm.role == "grad_weight":
        return {str(config): functools.partial(_weight_gradient, config) for config in (_Config(64, 4),)}
    return {str(config): functools.partial(_convolve, config) for config in (_Config(128, 8), _Config(64, 4))}


def _matrix(gemm: ConvolutionGemm, index: int, operand: Operand, axis: int) -> Matrix:
    """Return an operand as the kernels read it, with `axis` last and zero-padded to 16."""
    spec, arch = gemm.specs[index], gpu.architecture(operand.device)
    shape = gemm.geometry.matrix_shape(OPERANDS[gemm.role][index])
    scale, by_row = None, False
    if isinstance(operand, Dense):
        data = operand.values if spec.axis == 1 else operand.values.T
    else:
        assert isinstance(operand, GemmOperand)
        operand = readable(operand, spec.product, gemm.plain)
        data, scale = operand.data, operand.outer_scale
        by_row = operand.layout.outer_scaled and operand.layout.cast.block is not None
    if spec.product.rotate:
        summed = shape[spec.axis]
        data = inverse_hadamard(data[:, : round_up(summed, HADAMARD_SIZE)].float(), 1)[:, :summed]
    data = data if spec.axis == axis else data.T
    data = (pad(data, (0, -data.shape[1] % 16)) if data.shape[1] % 16 else data).contiguous()
    if isinstance(operand, GemmOperand) and _multiplies_codes(spec.product, arch):
        data = data.view(operand.typed.dtype)
    else:
        data = data.to(functools.reduce(torch.promote_types, _wide_dtypes(gemm, arch)))
    return Matrix(data, data.shape[1], None if by_row else scale, scale if by_row else None)


def _wide_dtypes(gemm: ConvolutionGemm, arch: int) -> list[torch.dtype]:
    return [_wide_dtype(spec.product, gemm.plain, arch) or gemm.plain for spec in gemm.specs]


def _constants(
    gemm: ConvolutionGemm, a: Matrix, rows: int, cols: int, step: int, promote: bool
) -> _Constants:
    precision = None
    if a.data.dtype == torch.float32:  # three TF32 GEMMs carry all the bits of a rounded value
        precision = "tf32x3" if gemm.specs[0].cast and gemm.specs[1].cast else "ieee"
        step, cols = min(step, 32), min(cols, 32)
    geometry = gemm.geometry
    window = Window(*map(_with_depth, geometry.window, (1, 1, 0, 1)))
    backwards = gemm.role == ("forward" if geometry.transposed else "grad_input")
    form = gemm.role, window, len(geometry.x) == 5, backwards
    return _Constants(*form, rows, cols, step, promote, precision, gemm.channels_last)


def _with_depth(numbers: Shape, depth: int = 1) -> Shape:
    return (depth, *numbers)[-3:]


def _pixels(samples: int, extents: Iterable[int]) -> int:
    count = samples * math.prod(extents)
    if count > _MOST_PIXELS:
        raise TensorError(
            f"A converted convolution takes fewer than 2³¹ pixels, not {count}; split the batch."
        )
    return count


def _convolve(
    config: _Config, gemm: ConvolutionGemm, lhs: Operand, rhs: Operand, bias: torch.Tensor | None
) -> torch.Tensor:
    geometry, groups = gemm.geometry, gemm.geometry.groups
    a, w = _matrix(gemm, 0, lhs, 1), _matrix(gemm, 1, rhs, 1 if gemm.role == "forward" else 0)
    source, result = getattr(geometry, OPERANDS[gemm.role][0]), getattr(geometry, RESULTS[gemm.role])
    summed, produced, extents = source[1] // groups, result[1] // groups, _with_depth(result[2:])
    fast = gemm.specs[0].product.fast_accumulate and a.data.dtype != torch.int8
    promote = a.scales is not None or w.scales is not None or (a.data.element_size() == 1 and not fast)
    constants = _constants(
        gemm, a, config.rows, 16 if produced <= 16 else 64, 32 if summed <= 32 else 64, promote
    )
    pixels = _pixels(result[0], extents)
    if constants.phase_count > 1:
        pixels = _pixels(result[0], map(ceil_div, extents, constants.phases))
    out = gemm.empty_result(lhs.device)
    # Given no limit on registers, ptxas spills a little to fit more programs.
    run = launcher(convolution_kernel, out.device, constants, num_warps=config.warps, maxnreg=255)
    programs = (
        ceil_div(pixels, constants.rows) * constants.phase_count * groups * ceil_div(produced, constants.cols)
    )
    sizes = pixels, *extents, *_with_depth(source[2:]), groups, summed, produced
    run(programs, a, w, out, None if bias is None else bias.contiguous(), *sizes)
    return out


def _weight_gradient(
    config: _Config, gemm: ConvolutionGemm, lhs: Operand, rhs: Operand, bias: None
) -> torch.Tensor:
    """Launch a split-K GEMM: the sum is long, and the result has too few tiles to fill the GPU.

    The splits are added in a fixed order and not with atomics, so the result repeats from run to run.
    """
    geometry, groups = gemm.geometry, gemm.geometry.groups
    g, x = (
        _matrix(gemm, 0, lhs, int(geometry.transposed)),
        _matrix(gemm, 1, rhs, int(not geometry.transposed)),
    )
    if geometry.transposed:  # its weight's gradient is that of the ordinary convolution from g to x
        g, x, geometry = x, g, Geometry(geometry.g, geometry.x[1], groups, geometry.window)
        extents = gemm.geometry.x[2:]
    else:
        extents = geometry.g[2:]
    outs, ins, pixels = geometry.out_channels // groups, geometry.w[1], _pixels(geometry.x[0], extents)
    constants = _constants(
        gemm, g, config.rows, 16 if ins <= 16 else 64, 64, promote=g.data.element_size() == 1
    )
    tiles = geometry.window.taps * groups * ceil_div(outs, constants.rows) * ceil_div(ins, constants.cols)
    all_steps = ceil_div(pixels, constants.step)
    steps = max(_LEAST_STEPS, ceil_div(all_steps, ceil_div(_ENOUGH_PROGRAMS, tiles)))
    partials = g.data.new_empty(
        (ceil_div(all_steps, steps), *geometry.matrix_shape("w")), dtype=torch.float32
    )
    warps = config.warps * (2 if constants.precision == "ieee" else 1)  # without tensor cores it would spill
    run = launcher(weight_gradient_kernel, partials.device, constants, num_warps=warps, maxnreg=255)
    sizes = pixels, *_with_depth(extents), *_with_depth(geometry.x[2:]), groups, outs, ins, steps
    run(tiles * len(partials), g, x, partials, *sizes)
    return gemm.empty_result(partials.device).copy_(geometry.from_matrix("w", partials.sum(0)))
