"""Triton kernels for LayerNorm and RMSNorm of [rows, cols], with the residual add in both directions.

    x_hat = (x + residual − mean) · rstd
    y = x_hat · weight + bias

`x + residual` is rounded to x's type. Everything else is float32 until y is rounded to its own type, and a
cast starts from that rounded y. A program holds a row in registers, so memory is read once. Only the part of
a `LONG` row beyond `BLOCK` is read again, from cache.

A program with one row cannot write transposed codes with wide stores, so the next GEMM's operands come in one
of three ways. With one known scale, the norm writes the rowwise codes and a second kernel transposes those
bytes. With current tensor scaling, the norm finds the amax for the cast that follows. Any other cast simply
follows, and normalises its own tiles from the stored moments.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import FusedProblem, FusedResult, Norm, normalised_scale
from octavo.kernels.common.operands import CastState, ceil_div
from octavo.kernels.cuda.amax import FIRST_BLOCK
from octavo.kernels.cuda.elements import (
    Tensor,
    decode_e4m3,
    load_inside,
    magnitude_bits,
    round_to,
    store_inside,
)
from octavo.kernels.cuda.launch import launcher, require_memory
from octavo.kernels.cuda.prologues import prologue_for, read_tile
from octavo.kernels.cuda.quantize import fused_cast
from octavo.kernels.cuda.quantize_kernels import cast_tile
from octavo.kernels.cuda.rows import row_options
from octavo.kernels.runtime.torch_internals import allocator

_BACKWARD_PROGRAMS = 1024  # each keeps its own sums for the weight's gradient
_SUMMED_COLS = 32
_NO_TARGET = ((None,),)  # Triton cannot compare a target with None, as it holds Nones


@triton.jit
def _read(x: Tensor, col: Tensor, cols: Tensor, ALIGNED: tl.constexpr) -> Tensor:
    return load_inside(x + col, col < cols, ALIGNED).to(tl.float32)


@triton.jit
def _gain(weight: Tensor, col: Tensor, cols: Tensor, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr) -> Tensor:
    """Return the weight in float32, plus one if it is zero-centred."""
    gain = 1.0
    if weight is not None:
        gain = load_inside(weight + col, col < cols, ALIGNED).to(tl.float32)
        if PROLOGUE.zero_centred:
            gain += 1.0
    return gain


@triton.jit
def _affine(
    x_hat: Tensor,
    parameters: tl.tuple,
    col: Tensor,
    cols: Tensor,
    PROLOGUE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Tensor:
    weight, bias = parameters
    gain = _gain(weight, col, cols, PROLOGUE, ALIGNED)
    # Spelled out, so that a norm rounds alike with the compiler's own contraction on or off.
    if bias is None:
        y = x_hat * gain
    else:
        y = tl.fma(x_hat, gain, load_inside(bias + col, col < cols, ALIGNED).to(tl.float32))
    return y


@triton.jit
def _normed(
    source: tl.tuple, tile: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr, WRITE: tl.constexpr
) -> tl.tuple:
    """The prologue with which a cast recomputes a tile of y from x and the rows' moments."""
    _, x, moments, parameters = source
    row, col, rows, cols = tile[1]
    values, moments = read_tile(x, cols, tile[1], ALIGNED), moments + row * 3
    if PROLOGUE.centred:
        values = values - load_inside(moments, row < rows, ALIGNED)
        values = values - load_inside(moments + 1, row < rows, ALIGNED)
    values *= load_inside(moments + 2, row < rows, ALIGNED)
    return (_affine(values, parameters, col, cols, PROLOGUE, ALIGNED),)


@triton.jit
def _give_to_cast(
    y: Tensor,
    place: tl.tuple,
    consumer: tl.tuple,
    PROLOGUE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Do the part of the cast that one row can: record its amax, or write its rowwise codes."""
    row, col, cols = place
    workspace, target = consumer
    y = y.to(PROLOGUE.dtype).to(tl.float32)
    if not ALIGNED:
        y = tl.where(col < cols, y, 0.0)
    if workspace is not None:
        tl.atomic_max(workspace, tl.max(magnitude_bits(y)), sem="relaxed")
    if target[0][0] is not None:
        cast_tile(y[None, :], (row, 0, row + 1, cols), target, 0, SPEC, None, ALIGNED)


@triton.jit
def _summed(inputs: tl.tuple, start: Tensor, col: Tensor, cols: Tensor, ALIGNED: tl.constexpr) -> Tensor:
    """Load part of a row of `x + residual`, rounded to x's type."""
    x, residual, _ = inputs
    values = _read(x + start, col, cols, ALIGNED)
    if residual is not None:
        values = (values + _read(residual + start, col, cols, ALIGNED)).to(x.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _write(
    values: Tensor,
    moment: tl.tuple,
    place: tl.tuple,
    total: Tensor,
    outputs: tl.tuple,
    PROLOGUE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Normalise part of a row, and store what is wanted of the sum, x_hat in E4M3, y and its cast."""
    mean_high, mean_low, rstd = moment
    row, col, cols = place
    y, parameters, saved, saved_scale, consumer = outputs
    E4M3: tl.constexpr = PROLOGUE.e4m3
    at, inside = row * cols + col, col < cols
    if total is not None:
        store_inside(total + at, values.to(total.dtype.element_ty), inside, ALIGNED)
    x_hat = (values - mean_high - mean_low if PROLOGUE.centred else values) * rstd
    if saved is not None:
        codes, _ = round_to(x_hat * saved_scale, None, E4M3, PROLOGUE.arch, True)
        store_inside(saved + at, codes, inside, ALIGNED)
    result = _affine(x_hat, parameters, col, cols, PROLOGUE, ALIGNED)
    if y is not None:
        store_inside(y + at, result.to(PROLOGUE.dtype), inside, ALIGNED)
    _give_to_cast(result, place, consumer, PROLOGUE, SPEC, ALIGNED)


@triton.jit
def norm_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    moments: Tensor,
    cols: Tensor,
    eps: Tensor,
    PROLOGUE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """A program normalises one row, and stores its moments for backward."""
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start = row * cols
    head = _summed(inputs, start, col, cols, ALIGNED)
    mean_high, mean_low = 0.0, 0.0
    if PROLOGUE.centred:
        running = head
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                running += _summed(inputs, start, left + col, cols, ALIGNED)
        mean_high = tl.sum(running) / cols
    # Squares are taken around a first estimate of the mean, so that a large mean cannot cancel them.
    offsets = head - mean_high if PROLOGUE.centred else head
    if PROLOGUE.centred and not ALIGNED:
        offsets = tl.where(col < cols, offsets, 0.0)
    squares = offsets * offsets
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            offset = tl.where(
                left + col < cols, _summed(inputs, start, left + col, cols, ALIGNED) - mean_high, 0.0
            )
            offsets += offset
            squares += offset * offset
    if PROLOGUE.centred:
        mean_low = tl.sum(offsets) / cols
    variance = tl.sum(squares) / cols - mean_low * mean_low
    rstd = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    tl.store(moments + row * 3, mean_high)
    tl.store(moments + row * 3 + 1, mean_low)
    tl.store(moments + row * 3 + 2, rstd)
    _write(head, (mean_high, mean_low, rstd), (row, col, cols), inputs[2], outputs, PROLOGUE, SPEC, ALIGNED)
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            values, place = _summed(inputs, start, left + col, cols, ALIGNED), (row, left + col, cols)
            _write(values, (mean_high, mean_low, rstd), place, inputs[2], outputs, PROLOGUE, SPEC, ALIGNED)


@triton.jit
def _terms(inputs: tl.tuple, place: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """Return g, g_hat = g · weight, and x_hat for part of a row. g is the sum of each consumer's gradient."""
    g_parts, x, moments, weight, unscale = inputs
    row, col, cols = place
    if x.dtype.element_ty == tl.uint8:
        x_hat = decode_e4m3(load_inside(x + row * cols + col, col < cols, ALIGNED), PROLOGUE) * unscale
    else:
        values = _read(x + row * cols, col, cols, ALIGNED)
        if PROLOGUE.centred:
            values = values - tl.load(moments + row * 3) - tl.load(moments + row * 3 + 1)
            values = tl.where(col < cols, values, 0.0)
        x_hat = values * tl.load(moments + row * 3 + 2)
    g_row = _read(g_parts[0] + row * cols, col, cols, ALIGNED)
    for index in tl.static_range(1, len(g_parts)):  # rounded after each sum, as autograd would
        g_row += _read(g_parts[index] + row * cols, col, cols, ALIGNED)
        g_row = g_row.to(g_parts[0].dtype.element_ty).to(tl.float32)
    return g_row, g_row * _gain(weight, col, cols, PROLOGUE, ALIGNED), x_hat


@triton.jit
def _write_gradient(
    result: Tensor,
    place: tl.tuple,
    outputs: tl.tuple,
    PROLOGUE: tl.constexpr,
    SPEC: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Add the residual path's gradient, round, store, and pass the result to the cast that follows."""
    row, col, cols = place
    g_total, grad, consumer = outputs
    if g_total is not None:
        if ROUNDS_FIRST:
            result = result.to(grad.dtype.element_ty).to(tl.float32)
        result += _read(g_total + row * cols, col, cols, ALIGNED)
    result = result.to(grad.dtype.element_ty)
    store_inside(grad + row * cols + col, result, col < cols, ALIGNED)
    _give_to_cast(result, place, consumer, PROLOGUE, SPEC, ALIGNED)


@triton.jit
def _add_into(sums: Tensor, values: Tensor, col: Tensor, cols: Tensor) -> None:
    """Add to this program's partial sums in memory, for the columns that do not fit its registers."""
    if sums is not None:
        own = sums + tl.program_id(0).to(tl.int64) * cols
        tl.store(own + col, _read(own, col, cols, False) + values, col < cols)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    weight_sums: Tensor,
    bias_sums: Tensor,
    rows: Tensor,
    cols: Tensor,
    PROLOGUE: tl.constexpr,
    SPEC: tl.constexpr,
    ROUNDS_FIRST: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """Compute grad = (g_hat − x_hat · mean(g_hat · x_hat) − mean(g_hat)) · rstd + g_total.

    A program takes every `num_programs`-th row, and keeps its partial sums of g · x_hat and g in registers.
    Atomics would make the parameters' gradients differ from run to run, so `column_sums_kernel` adds those
    up.
    """
    program, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    for_weight, for_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(program, rows, tl.num_programs(0)):
        g_row, g_hat, x_hat = _terms(inputs, (row, col, cols), PROLOGUE, ALIGNED)
        for_weight += g_row * x_hat
        for_bias += g_row
        projection, g_mean = tl.sum(g_hat * x_hat), tl.sum(g_hat) if PROLOGUE.centred else 0.0
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                far_g_row, far_g_hat, far_x_hat = _terms(inputs, (row, left + col, cols), PROLOGUE, ALIGNED)
                _add_into(weight_sums, far_g_row * far_x_hat, left + col, cols)
                _add_into(bias_sums, far_g_row, left + col, cols)
                projection += tl.sum(far_g_hat * far_x_hat)
                if PROLOGUE.centred:
                    g_mean += tl.sum(far_g_hat)
        projection, g_mean, rstd = projection / cols, g_mean / cols, tl.load(inputs[2] + row * 3 + 2)
        result = (g_hat - x_hat * projection - g_mean) * rstd
        _write_gradient(result, (row, col, cols), outputs, PROLOGUE, SPEC, ROUNDS_FIRST, ALIGNED)
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                far = (row, left + col, cols)
                _, far_g_hat, far_x_hat = _terms(inputs, far, PROLOGUE, ALIGNED)
                far_result = (far_g_hat - far_x_hat * projection - g_mean) * rstd
                _write_gradient(far_result, far, outputs, PROLOGUE, SPEC, ROUNDS_FIRST, ALIGNED)
    if weight_sums is not None:
        store_inside(weight_sums + program * cols + col, for_weight, col < cols, ALIGNED)
    if bias_sums is not None:
        store_inside(bias_sums + program * cols + col, for_bias, col < cols, ALIGNED)


@triton.jit(do_not_specialize=["rows"])
def column_sums_kernel(
    partial: Tensor, total: Tensor, rows: Tensor, cols: Tensor, COLS: tl.constexpr
) -> None:
    """Add the programs' partial sums, [rows, cols], in a fixed order, and round once."""
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    running = tl.zeros((64, COLS), tl.float32)
    for top in range(0, rows, 64):
        row = top + tl.arange(0, 64).to(tl.int64)[:, None]
        running += tl.load(partial + row * cols + col[None, :], (row < rows) & (col[None, :] < cols), 0.0)
    tl.store(total + col, tl.sum(running, 0).to(total.dtype.element_ty), col < cols)


class _Plan:
    def __init__(self, problem: FusedProblem, norm: Norm, cast_dtype: torch.dtype, per_thread: int) -> None:
        self._problem, self._norm, cols = problem, norm, problem.shape[1]
        self._prologue = prologue_for(
            "norm", cast_dtype, problem.device, _normed, centred=norm.centred, zero_centred=norm.zero_centred
        )
        self._options = row_options(cols, per_thread)
        self._aligned = cols % self._options["BLOCK"] == 0
        cast: Any = fused_cast(problem.request, problem.shape, problem.device, self._prologue)
        self._cast = cast
        self._by_rows = self._cast is not None and self._cast.can_go_by_rows and not self._options["LONG"]
        self._spec = cast.specs[0] if self._by_rows else None

    def _consumer(self, states: tuple[CastState, ...]) -> tuple[Any, ...]:
        """Return an amax workspace to fill, or else a target for the rowwise codes and the cast's result."""
        cast = self._cast
        if self._by_rows and cast.is_steady(states[0]):
            return None, *cast.allocate(states[0], (None, None))
        if cast is not None and cast.takes_amax:
            return torch.zeros(FIRST_BLOCK.value, dtype=torch.int32, device=cast.device), None, None
        return None, None, None


class Forward(_Plan):
    def __init__(self, problem: FusedProblem) -> None:
        per_thread = 16 if row_options(problem.shape[1], 32)["LONG"] else 32  # the loops need registers too
        super().__init__(problem, problem.options, problem.options.dtype, per_thread)
        constants = self._prologue, self._spec, self._aligned
        self._launch = launcher(norm_kernel, problem.device, *constants, checks_memory=False, **self._options)
        self._saved_scale = normalised_scale(problem.shape[1])
        shape, device, dtypes, norm, _, materialize = problem
        self._new_y = allocator(shape, norm.dtype, device) if materialize or self._cast is None else None
        self._new_total = dtypes[1] and allocator(shape, dtypes[0], device)  # type: ignore[arg-type]
        self._new_saved = allocator(shape, torch.uint8, device) if norm.save_fp8 else None
        self._new_moments = allocator((shape[0], 3), torch.float32, device)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        require_memory(tensors, self._problem.device)
        (x, residual, weight, bias), norm, cast = tensors, self._norm, self._cast
        y, total = self._new_y and self._new_y(), self._new_total and self._new_total()
        saved = self._new_saved and self._new_saved()
        moments = self._new_moments()
        shape = self._problem.shape
        amax, target, result = self._consumer(states)
        outputs = y, (weight, bias), saved, self._saved_scale, (amax, target or _NO_TARGET)
        self._launch(shape[0], (x, residual, total), outputs, moments, shape[1], norm.eps)
        if target is not None:
            cast.transpose(target)
        elif y is None:  # the cast normalises its own tiles
            result = cast((None, x if total is None else total, moments, (weight, bias)), states[0], amax)
        return FusedResult((y,), (total, moments, saved), result and [result], amax)


class Backward(_Plan):
    def __init__(self, problem: FusedProblem) -> None:
        (rows, cols), device, _, (norm, *dtypes, rounds_first), request, _ = problem
        super().__init__(problem, norm, request.source_dtype if request else norm.dtype, per_thread=8)
        constants = self._prologue, self._spec, rounds_first, self._aligned
        self._launch = launcher(
            norm_backward_kernel, device, *constants, checks_memory=False, **self._options
        )
        self._add_up = launcher(column_sums_kernel, device, _SUMMED_COLS, checks_memory=False, num_warps=4)
        # Enough programs to fill the GPU, but few enough that their partial sums stay small.
        self._programs = min(rows, _BACKWARD_PROGRAMS, max(128, 2**21 // cols))
        self._unscale, partials = 1 / normalised_scale(cols), (self._programs, cols)
        self._new_grad = allocator((rows, cols), norm.dtype, device)
        self._new_weight, self._new_bias = [dtype and allocator((cols,), dtype, device) for dtype in dtypes]
        self._new_sums = allocator(partials, torch.float32, device)
        if self._options["LONG"]:
            self._new_sums = functools.partial(torch.zeros, partials, dtype=torch.float32, device=device)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        require_memory(tensors, self._problem.device)
        (g_total, saved, moments, weight), (rows, cols) = tensors[:4], self._problem.shape
        grad, programs = self._new_grad(), self._programs
        weight_sums, bias_sums = self._new_weight and self._new_sums(), self._new_bias and self._new_sums()
        amax, target, result = self._consumer(states)
        inputs = tensors[4:], saved, moments, weight, self._unscale
        outputs = g_total, grad, (amax, target or _NO_TARGET)
        self._launch(programs, inputs, outputs, weight_sums, bias_sums, rows, cols)
        if target is not None:
            self._cast.transpose(target)
        grad_weight = self._new_weight and self._total(weight_sums, self._new_weight())
        grad_bias = self._new_bias and self._total(bias_sums, self._new_bias())
        return FusedResult((grad,), (grad_weight, grad_bias), result and [result], amax)

    def _total(self, partial: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        cols = self._problem.shape[1]
        self._add_up(ceil_div(cols, _SUMMED_COLS), partial, total, self._programs, cols)
        return total
