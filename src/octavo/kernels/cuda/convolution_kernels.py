"""Triton: convolutions as implicit GEMMs. A tile gathers its pixels for each tap; nothing is unfolded."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from octavo.kernels.cuda.elements import Tensor, round_up


class Matrix(NamedTuple):
    """One operand. Its rows are `pitch` elements apart."""

    data: Any
    pitch: int
    tensor_scale: Any
    scales: Any  # one for each index of the axis that the cast did not sum along


@triton.jit
def _pixel_place(pixel: Tensor, height: Tensor, width: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return pixel // (height * width), pixel // width % height, pixel % width


@triton.jit
def _reach(
    place: Tensor, tap: Tensor, extent: Tensor, AXIS: tl.constexpr, HOW: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """Along one axis: the place that a tap connects `place` with, and whether there is one."""
    STRIDE: tl.constexpr = HOW.window.stride[AXIS]
    PADDING: tl.constexpr = HOW.window.padding[AXIS]
    DILATION: tl.constexpr = HOW.window.dilation[AXIS]
    if HOW.product == "grad_input":
        scaled = place + PADDING - tap * DILATION
        other = scaled // STRIDE
        exists = (scaled >= 0) & (scaled % STRIDE == 0) & (other < extent)
    else:
        other = place * STRIDE - PADDING + tap * DILATION
        exists = (other >= 0) & (other < extent)
    return other, exists


@triton.jit
def _gathered(
    place: tl.tuple, tap: Tensor, height: Tensor, width: Tensor, HOW: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """The row of the other tensor's matrix that a tap connects each pixel with, and whether there is one."""
    ACROSS: tl.constexpr = HOW.window.size[1]
    sample, down, across = place
    row, row_exists = _reach(down, tap // ACROSS, height, 0, HOW)
    col, col_exists = _reach(across, tap % ACROSS, width, 1, HOW)
    return (sample.to(tl.int64) * height + row) * width + col, row_exists & col_exists


@triton.jit
def _with_tensor_scales(sums: Tensor, a: tl.tuple, b: tl.tuple) -> Tensor:
    if a.tensor_scale is not None:
        sums *= tl.load(a.tensor_scale)
    if b.tensor_scale is not None:
        sums *= tl.load(b.tensor_scale)
    return sums


@triton.jit(do_not_specialize=["pixels", "height", "width", "source_height", "source_width", "groups"])
def convolution_kernel(
    a: tl.tuple,
    w: tl.tuple,
    out: Tensor,
    bias: Tensor,
    pixels: Tensor,
    height: Tensor,
    width: Tensor,
    source_height: Tensor,
    source_width: Tensor,
    groups: Tensor,
    summed: Tensor,
    produced: Tensor,
    HOW: tl.constexpr,
) -> None:
    """Forward, or the input's gradient. `summed` and `produced` count the channels of one group."""
    ROWS: tl.constexpr = HOW.rows
    COLS: tl.constexpr = HOW.cols
    STEP: tl.constexpr = HOW.step
    TAPS: tl.constexpr = HOW.window.taps
    PRECISION: tl.constexpr = HOW.precision
    strips = tl.cdiv(produced, COLS)
    group, left = tl.program_id(0) // strips % groups, tl.program_id(0) % strips * COLS
    pixel, channel = (
        tl.program_id(0) // (strips * groups) * ROWS + tl.arange(0, ROWS),
        left + tl.arange(0, COLS),
    )
    place, steps = _pixel_place(pixel, height, width), tl.cdiv(summed, STEP)
    SUM: tl.constexpr = tl.int32 if a.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32 if HOW.promote else SUM)
    for turn in range(TAPS * steps):
        tap, k = turn // steps, turn % steps * STEP + tl.arange(0, STEP)[None, :]
        a_row, exists = _gathered(place, tap, source_height, source_width, HOW)
        exists &= pixel < pixels
        if HOW.product == "forward":  # w is [taps · out, in]
            w_row, w_col = (tap * groups + group) * produced + channel, k
        else:  # w is [in, taps · out]
            w_row, w_col = channel, (tap * groups + group) * summed + k
        a_part = tl.load(
            a.data + a_row[:, None] * a.pitch + group * summed + k, exists[:, None] & (k < summed), 0.0
        )
        w_inside = (channel[:, None] < produced) & (k < summed)
        w_part = tl.load(w.data + w_row.to(tl.int64)[:, None] * w.pitch + w_col, w_inside, 0.0)
        if HOW.promote:
            partial = tl.dot(a_part, w_part.T, input_precision=PRECISION, out_dtype=SUM).to(tl.float32)
            if a.scales is not None:
                partial *= tl.load(a.scales + a_row, exists, 0.0)[:, None]
            if w.scales is not None:
                partial *= tl.load(w.scales + w_row, channel < produced, 0.0)[None, :]
            sums = tl.fma(partial, 1.0, sums)  # Triton would fold a plain `+` back into the dot
        else:
            sums = tl.dot(a_part, w_part.T, sums, input_precision=PRECISION, out_dtype=SUM)
    sums = _with_tensor_scales(sums.to(tl.float32), a, w)
    col = group * produced + channel[None, :]
    if bias is not None:
        sums += tl.load(bias + col, channel[None, :] < produced, 0.0).to(tl.float32)
    if HOW.channels_last:
        target = pixel.to(tl.int64)[:, None] * (groups * produced) + col
    else:
        plane = place[0].to(tl.int64)[:, None] * (groups * produced) + col
        target = plane * (height * width) + (pixel % (height * width))[:, None]
    tl.store(
        out + target, sums.to(out.dtype.element_ty), (pixel[:, None] < pixels) & (channel[None, :] < produced)
    )


@triton.jit(
    do_not_specialize=["pixels", "height", "width", "source_height", "source_width", "groups", "steps"]
)
def weight_gradient_kernel(
    g: tl.tuple,
    x: tl.tuple,
    out: Tensor,
    pixels: Tensor,
    height: Tensor,
    width: Tensor,
    source_height: Tensor,
    source_width: Tensor,
    groups: Tensor,
    outs: Tensor,
    ins: Tensor,
    steps: Tensor,
    HOW: tl.constexpr,
) -> None:
    """g is [out, pixels] and x is [pixels, in]. Each share of `steps` gives one [taps · out, in]."""
    ROWS: tl.constexpr = HOW.rows
    COLS: tl.constexpr = HOW.cols
    STEP: tl.constexpr = HOW.step
    TAPS: tl.constexpr = HOW.window.taps
    PRECISION: tl.constexpr = HOW.precision
    across, down = tl.cdiv(ins, COLS), tl.cdiv(outs, ROWS)
    col = tl.program_id(0) % across * COLS + tl.arange(0, COLS)[None, :]
    row = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)[:, None]
    matrix = tl.program_id(0) // (across * down)
    group, tap, share = matrix % groups, matrix // groups % TAPS, matrix // groups // TAPS
    g_rows = g.data + (group * outs + row).to(tl.int64) * g.pitch
    SUM: tl.constexpr = tl.int32 if g.data.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for step in range(share * steps, tl.minimum((share + 1) * steps, tl.cdiv(pixels, STEP))):
        pixel = step * STEP + tl.arange(0, STEP)
        x_row, exists = _gathered(_pixel_place(pixel, height, width), tap, source_height, source_width, HOW)
        g_part = tl.load(g_rows + pixel[None, :], (row < outs) & (pixel[None, :] < round_up(pixels, 16)), 0.0)
        x_inside = (exists & (pixel < pixels))[:, None] & (col < ins)
        x_part = tl.load(x.data + x_row[:, None] * x.pitch + group * ins + col, x_inside, 0.0)
        if HOW.promote:
            sums = tl.fma(tl.dot(g_part, x_part, out_dtype=SUM).to(tl.float32), 1.0, sums)
        else:
            sums = tl.dot(g_part, x_part, sums, input_precision=PRECISION)
    sums = _with_tensor_scales(sums, g, x)
    if g.scales is not None:
        sums *= tl.load(g.scales + group * outs + row, row < outs, 0.0)
    if x.scales is not None:
        sums *= tl.load(x.scales + group * ins + col, col < ins, 0.0)
    tl.store(out + (matrix.to(tl.int64) * outs + row) * ins + col, sums, (row < outs) & (col < ins))
