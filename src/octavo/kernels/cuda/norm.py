"""Triton: LayerNorm and RMSNorm, a row to a program, with the residual sum in both directions.

A row's program cannot write transposed codes with wide stores, so the next GEMM's operands come in one of
three ways. With one known scale, it writes the rowwise codes and a second kernel transposes those bytes. With
a scale from the tensor's amax, it finds that amax for the cast that follows. Other casts only follow it.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import Fused, Norm, Problem, normalised_scale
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
from octavo.kernels.cuda.launch import launcher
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
    gain = 1.0
    if weight is not None:
        gain = load_inside(weight + col, col < cols, ALIGNED).to(tl.float32)
        if PROLOGUE.zero_centred:
            gain += 1.0
    return gain


@triton.jit
def _affine(
    unit: Tensor,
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
        y = unit * gain
    else:
        y = tl.fma(unit, gain, load_inside(bias + col, col < cols, ALIGNED).to(tl.float32))
    return y


@triton.jit
def _normed(
    source: tl.tuple, tile: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr, WRITE: tl.constexpr
) -> tl.tuple:
    _, x, moments, parameters = source
    row, col, rows, cols = tile[1]
    values, moments = read_tile(x, cols, tile[1], ALIGNED), moments + row * 3
    if PROLOGUE.centred:
        values = values - load_inside(moments, row < rows, ALIGNED)
        values = values - load_inside(moments + 1, row < rows, ALIGNED)
    values *= load_inside(moments + 2, row < rows, ALIGNED)
    return (_affine(values, parameters, col, cols, PROLOGUE, ALIGNED),)


@triton.jit
def _pass_on(
    y: Tensor,
    place: tl.tuple,
    consumer: tl.tuple,
    PROLOGUE: tl.constexpr,
    SPEC: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Gives the cast what a row can: its amax, or its rowwise codes, which needs the whole row at once."""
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
    rough, rest, inverse = moment
    row, col, cols = place
    y, parameters, saved, saved_scale, consumer = outputs
    E4M3: tl.constexpr = PROLOGUE.e4m3
    at, inside = row * cols + col, col < cols
    if total is not None:
        store_inside(total + at, values.to(total.dtype.element_ty), inside, ALIGNED)
    unit = (values - rough - rest if PROLOGUE.centred else values) * inverse
    if saved is not None:
        codes, _ = round_to(unit * saved_scale, None, E4M3, PROLOGUE.arch, True)
        store_inside(saved + at, codes, inside, ALIGNED)
    result = _affine(unit, parameters, col, cols, PROLOGUE, ALIGNED)
    if y is not None:
        store_inside(y + at, result.to(PROLOGUE.dtype), inside, ALIGNED)
    _pass_on(result, place, consumer, PROLOGUE, SPEC, ALIGNED)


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
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start = row * cols
    head = _summed(inputs, start, col, cols, ALIGNED)
    rough, rest = 0.0, 0.0
    if PROLOGUE.centred:
        running = head
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                running += _summed(inputs, start, left + col, cols, ALIGNED)
        rough = tl.sum(running) / cols
    offsets = head - rough if PROLOGUE.centred else head
    if PROLOGUE.centred and not ALIGNED:
        offsets = tl.where(col < cols, offsets, 0.0)
    squares = offsets * offsets
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            offset = tl.where(
                left + col < cols, _summed(inputs, start, left + col, cols, ALIGNED) - rough, 0.0
            )
            offsets += offset
            squares += offset * offset
    if PROLOGUE.centred:
        rest = tl.sum(offsets) / cols
    variance = tl.sum(squares) / cols - rest * rest
    inverse = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    tl.store(moments + row * 3, rough)
    tl.store(moments + row * 3 + 1, rest)
    tl.store(moments + row * 3 + 2, inverse)
    _write(head, (rough, rest, inverse), (row, col, cols), inputs[2], outputs, PROLOGUE, SPEC, ALIGNED)
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            values, place = _summed(inputs, start, left + col, cols, ALIGNED), (row, left + col, cols)
            _write(values, (rough, rest, inverse), place, inputs[2], outputs, PROLOGUE, SPEC, ALIGNED)


@triton.jit
def _terms(inputs: tl.tuple, place: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """The incoming gradient, that times the weight, and the normalised values."""
    incoming_parts, x, moments, weight, unscale = inputs
    row, col, cols = place
    if x.dtype.element_ty == tl.uint8:
        unit = decode_e4m3(load_inside(x + row * cols + col, col < cols, ALIGNED), PROLOGUE) * unscale
    else:
        values = _read(x + row * cols, col, cols, ALIGNED)
        if PROLOGUE.centred:
            values = values - tl.load(moments + row * 3) - tl.load(moments + row * 3 + 1)
            values = tl.where(col < cols, values, 0.0)
        unit = values * tl.load(moments + row * 3 + 2)
    incoming = _read(incoming_parts[0] + row * cols, col, cols, ALIGNED)
    for index in tl.static_range(1, len(incoming_parts)):  # rounded after each sum, as autograd would
        incoming += _read(incoming_parts[index] + row * cols, col, cols, ALIGNED)
        incoming = incoming.to(incoming_parts[0].dtype.element_ty).to(tl.float32)
    return incoming, incoming * _gain(weight, col, cols, PROLOGUE, ALIGNED), unit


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
    row, col, cols = place
    g_total, grad, consumer = outputs
    if g_total is not None:
        if ROUNDS_FIRST:
            result = result.to(grad.dtype.element_ty).to(tl.float32)
        result += _read(g_total + row * cols, col, cols, ALIGNED)
    result = result.to(grad.dtype.element_ty)
    store_inside(grad + row * cols + col, result, col < cols, ALIGNED)
    _pass_on(result, place, consumer, PROLOGUE, SPEC, ALIGNED)


@triton.jit
def _add_into(sums: Tensor, values: Tensor, col: Tensor, cols: Tensor) -> None:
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
    """A program takes every `num_programs`-th row, and leaves its share of the parameters' gradients."""
    program, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    for_weight, for_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(program, rows, tl.num_programs(0)):
        incoming, pull, unit = _terms(inputs, (row, col, cols), PROLOGUE, ALIGNED)
        for_weight += incoming * unit
        for_bias += incoming
        along, level = tl.sum(pull * unit), tl.sum(pull) if PROLOGUE.centred else 0.0
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                far_incoming, far_pull, far_unit = _terms(inputs, (row, left + col, cols), PROLOGUE, ALIGNED)
                _add_into(weight_sums, far_incoming * far_unit, left + col, cols)
                _add_into(bias_sums, far_incoming, left + col, cols)
                along += tl.sum(far_pull * far_unit)
                if PROLOGUE.centred:
                    level += tl.sum(far_pull)
        along, level, inverse = along / cols, level / cols, tl.load(inputs[2] + row * 3 + 2)
        result = (pull - unit * along - level) * inverse
        _write_gradient(result, (row, col, cols), outputs, PROLOGUE, SPEC, ROUNDS_FIRST, ALIGNED)
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                far = (row, left + col, cols)
                _, far_pull, far_unit = _terms(inputs, far, PROLOGUE, ALIGNED)
                far_result = (far_pull - far_unit * along - level) * inverse
                _write_gradient(far_result, far, outputs, PROLOGUE, SPEC, ROUNDS_FIRST, ALIGNED)
    if weight_sums is not None:
        store_inside(weight_sums + program * cols + col, for_weight, col < cols, ALIGNED)
    if bias_sums is not None:
        store_inside(bias_sums + program * cols + col, for_bias, col < cols, ALIGNED)


@triton.jit(do_not_specialize=["rows"])
def column_sums_kernel(
    partial: Tensor, total: Tensor, rows: Tensor, cols: Tensor, COLS: tl.constexpr
) -> None:
    """Adds the programs' shares in a fixed order, and rounds once."""
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    running = tl.zeros((64, COLS), tl.float32)
    for top in range(0, rows, 64):
        row = top + tl.arange(0, 64).to(tl.int64)[:, None]
        running += tl.load(partial + row * cols + col[None, :], (row < rows) & (col[None, :] < cols), 0.0)
    tl.store(total + col, tl.sum(running, 0).to(total.dtype.element_ty), col < cols)


class _Plan:
    def __init__(self, problem: Problem, norm: Norm, cast_dtype: torch.dtype, per_thread: int) -> None:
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
        """An amax workspace to fill, or a target for the rowwise codes and the cast that it stands for."""
        cast = self._cast
        if self._by_rows and cast.is_steady(states[0]):
            return None, *cast.allocate(states[0], (None, None))
        if cast is not None and cast.takes_amax:
            return torch.zeros(FIRST_BLOCK.value, dtype=torch.int32, device=cast.device), None, None
        return None, None, None


class Forward(_Plan):
    def __init__(self, problem: Problem) -> None:
        per_thread = 16 if row_options(problem.shape[1], 32)["LONG"] else 32  # the loops need registers too
        super().__init__(problem, problem.options, problem.options.dtype, per_thread)
        constants = self._prologue, self._spec, self._aligned
        self._launch = launcher(norm_kernel, problem.device, *constants, **self._options)
        self._saved_scale = normalised_scale(problem.shape[1])
        shape, device, dtypes, norm, _, real = problem
        self._new_y = allocator(shape, norm.dtype, device) if real or self._cast is None else None
        self._new_total = dtypes[1] and allocator(shape, dtypes[0], device)  # type: ignore[arg-type]
        self._new_saved = allocator(shape, torch.uint8, device) if norm.compact else None
        self._new_moments = allocator((shape[0], 3), torch.float32, device)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        (x, residual, weight, bias), norm, cast = tensors, self._norm, self._cast
        y, total = self._new_y and self._new_y(), self._new_total and self._new_total()
        saved, moments, shape = (
            self._new_saved and self._new_saved(),
            self._new_moments(),
            self._problem.shape,
        )
        amax, target, result = self._consumer(states)
        outputs = y, (weight, bias), saved, self._saved_scale, (amax, target or _NO_TARGET)
        self._launch(shape[0], (x, residual, total), outputs, moments, shape[1], norm.eps)
        if target is not None:
            cast.transpose(target)
        elif y is None:  # the cast normalises its own tiles
            result = cast((None, x if total is None else total, moments, (weight, bias)), states[0], amax)
        return Fused((y,), (total, moments, saved), result and [result], amax)


class Backward(_Plan):
    def __init__(self, problem: Problem) -> None:
        (rows, cols), device, _, (norm, *dtypes, rounds_first), request, _ = problem
        super().__init__(problem, norm, request.source_dtype if request else norm.dtype, per_thread=8)
        constants = self._prologue, self._spec, rounds_first, self._aligned
        self._launch = launcher(norm_backward_kernel, device, *constants, **self._options)
        self._add_up = launcher(column_sums_kernel, device, _SUMMED_COLS, num_warps=4)
        self._programs = min(rows, _BACKWARD_PROGRAMS, max(128, 2**21 // cols))
        self._unscale, shares = 1 / normalised_scale(cols), (self._programs, cols)
        self._new_grad = allocator((rows, cols), norm.dtype, device)
        self._new_weight, self._new_bias = [dtype and allocator((cols,), dtype, device) for dtype in dtypes]
        self._new_sums = allocator(shares, torch.float32, device)
        if self._options["LONG"]:
            self._new_sums = functools.partial(torch.zeros, shares, dtype=torch.float32, device=device)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        (g_total, saved, moments, weight), (rows, cols) = tensors[:4], self._problem.shape
        grad, programs = self._new_grad(), self._programs
        weight_sums, bias_sums = self._new_weight and self._new_sums(), self._new_bias and self._new_sums()
        amax, target, result = self._consumer(states)
        inputs, outputs = (
            (tensors[4:], saved, moments, weight, self._unscale),
            (g_total, grad, (amax, target or _NO_TARGET)),
        )
        self._launch(programs, inputs, outputs, weight_sums, bias_sums, rows, cols)
        if target is not None:
            self._cast.transpose(target)
        grad_weight = self._new_weight and self._total(weight_sums, self._new_weight())
        grad_bias = self._new_bias and self._total(bias_sums, self._new_bias())
        return Fused((grad,), (grad_weight, grad_bias), result and [result], amax)

    def _total(self, partial: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        cols = self._problem.shape[1]
        self._add_up(ceil_div(cols, _SUMMED_COLS), partial, total, self._programs, cols)
        return total
