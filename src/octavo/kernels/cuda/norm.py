"""Triton: LayerNorm and RMSNorm, a row to a program.

If only the next layer's codes are wanted, this finds the moments and the cast normalises its own tiles.
"""

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import ConsumerCast, Norm, Normed, normalised_scale
from octavo.kernels.cuda.elements import Tensor, decode, round_to
from octavo.kernels.cuda.launch import launch
from octavo.kernels.cuda.prologues import Prologue, affine, gain_of
from octavo.kernels.cuda.quantize import fused_cast
from octavo.kernels.cuda.rows import prologue_for, row_options

_BACKWARD_PROGRAMS = 1024  # each keeps its own sums for the weight's gradient


@triton.jit
def _read(x: Tensor, col: Tensor, cols: Tensor) -> Tensor:
    return tl.load(x + col, col < cols, 0.0).to(tl.float32)


@triton.jit
def _summed(inputs: tl.tuple, start: Tensor, col: Tensor, cols: Tensor) -> Tensor:
    x, residual, _ = inputs
    values = _read(x + start, col, cols)
    if residual is not None:
        values = (values + _read(residual + start, col, cols)).to(x.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _write(
    values: Tensor,
    moment: tl.tuple,
    place: tl.tuple,
    total: Tensor,
    outputs: tl.tuple,
    PROLOGUE: tl.constexpr,
) -> None:
    rough, rest, inverse = moment
    start, col, cols = place
    y, weight, bias, saved, saved_scale = outputs
    E4M3: tl.constexpr = PROLOGUE.e4m3
    if total is not None:
        tl.store(total + start + col, values.to(total.dtype.element_ty), col < cols)
    unit = (values - rough - rest if PROLOGUE.centred else values) * inverse
    if saved is not None:
        tl.store(
            saved + start + col, round_to(unit * saved_scale, None, E4M3, PROLOGUE.arch, True)[0], col < cols
        )
    if y is not None:
        tl.store(
            y + start + col, affine(unit, weight, bias, col, cols, PROLOGUE).to(PROLOGUE.dtype), col < cols
        )


@triton.jit
def norm_kernel(
    inputs: tl.tuple,
    outputs: tl.tuple,
    moments: Tensor,
    cols: Tensor,
    eps: Tensor,
    PROLOGUE: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    start = row * cols
    head = _summed(inputs, start, col, cols)
    rough, rest = 0.0, 0.0
    if PROLOGUE.centred:
        running = head
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                running += _summed(inputs, start, left + col, cols)
        rough = tl.sum(running) / cols
    offsets = tl.where(col < cols, head - rough, 0.0)
    squares = offsets * offsets
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            offset = tl.where(left + col < cols, _summed(inputs, start, left + col, cols) - rough, 0.0)
            offsets += offset
            squares += offset * offset
    if PROLOGUE.centred:
        rest = tl.sum(offsets) / cols
    variance = tl.sum(squares) / cols - rest * rest
    inverse = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    tl.store(moments + row * 3, rough)
    tl.store(moments + row * 3 + 1, rest)
    tl.store(moments + row * 3 + 2, inverse)
    _write(head, (rough, rest, inverse), (start, col, cols), inputs[2], outputs, PROLOGUE)
    if LONG:
        for left in range(BLOCK, cols, BLOCK):
            values = _summed(inputs, start, left + col, cols)
            _write(values, (rough, rest, inverse), (start, left + col, cols), inputs[2], outputs, PROLOGUE)


@triton.jit
def _terms(
    kept: tl.tuple, row: Tensor, col: Tensor, cols: Tensor, PROLOGUE: tl.constexpr
) -> tuple[Tensor, ...]:
    """The incoming gradient, that times the weight, and the normalised values."""
    g, x, moments, weight, unscale = kept
    E4M3: tl.constexpr = PROLOGUE.e4m3
    if x.dtype.element_ty == tl.uint8:
        unit = decode(tl.load(x + row * cols + col, col < cols, 0), E4M3) * unscale
    else:
        values = _read(x + row * cols, col, cols)
        if PROLOGUE.centred:
            values = tl.where(
                col < cols, values - tl.load(moments + row * 3) - tl.load(moments + row * 3 + 1), 0.0
            )
        unit = values * tl.load(moments + row * 3 + 2)
    incoming = _read(g + row * cols, col, cols)
    return incoming, incoming * gain_of(weight, col, cols, PROLOGUE), unit


@triton.jit
def _store_gradient(
    result: Tensor, g_total: Tensor, grad: Tensor, start: Tensor, col: Tensor, cols: Tensor
) -> None:
    if g_total is not None:
        result += _read(g_total + start, col, cols)
    tl.store(grad + start + col, result.to(grad.dtype.element_ty), col < cols)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    kept: tl.tuple,
    g_total: Tensor,
    grad: Tensor,
    sums: Tensor,
    rows: Tensor,
    cols: Tensor,
    PROLOGUE: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    program, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own = sums + program * 2 * cols
    for_weight, for_bias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for row in range(program, rows, tl.num_programs(0)):
        incoming, pull, unit = _terms(kept, row, col, cols, PROLOGUE)
        for_weight += incoming * unit
        for_bias += incoming
        along, level = tl.sum(pull * unit), tl.sum(pull) if PROLOGUE.centred else 0.0
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                far = left + col
                far_incoming, far_pull, far_unit = _terms(kept, row, far, cols, PROLOGUE)
                tl.store(own + far, _read(own, far, cols) + far_incoming * far_unit, far < cols)
                tl.store(own + cols + far, _read(own + cols, far, cols) + far_incoming, far < cols)
                along += tl.sum(far_pull * far_unit)
                if PROLOGUE.centred:
                    level += tl.sum(far_pull)
        along, level, inverse = along / cols, level / cols, tl.load(kept[2] + row * 3 + 2)
        _store_gradient((pull - unit * along - level) * inverse, g_total, grad, row * cols, col, cols)
        if LONG:
            for left in range(BLOCK, cols, BLOCK):
                _, far_pull, far_unit = _terms(kept, row, left + col, cols, PROLOGUE)
                result = (far_pull - far_unit * along - level) * inverse
                _store_gradient(result, g_total, grad, row * cols, left + col, cols)
    tl.store(own + col, for_weight, col < cols)
    tl.store(own + cols + col, for_bias, col < cols)


def _maker(norm: Norm, device: torch.device) -> Prologue:
    return prologue_for("norm", norm.dtype, device, centred=norm.centred, zero_centred=norm.zero_centred)


def forward(
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    norm: Norm,
    consumer: ConsumerCast | None,
) -> Normed:
    (rows, cols), prologue = x.shape, _maker(norm, x.device)
    cast = None if consumer is None or consumer.real else fused_cast(consumer, x.device)
    y = None if cast else torch.empty_like(x, dtype=norm.dtype)
    total = None if residual is None else torch.empty_like(x)
    saved = torch.empty_like(x, dtype=torch.uint8) if norm.compact else None
    moments = x.new_empty((rows, 3), dtype=torch.float32)
    arguments = (
        (x, residual, total),
        (y, weight, bias, saved, normalised_scale(cols)),
        moments,
        cols,
        norm.eps,
    )
    launch(norm_kernel, rows, x.device, *arguments, prologue, **row_options(cols))
    source = (None, x if total is None else total, moments, weight, bias)
    return Normed(y, total, moments, saved, cast(x, source, prologue) if cast else None)


def backward(
    g: torch.Tensor,
    g_total: torch.Tensor | None,
    kept: torch.Tensor,
    moments: torch.Tensor,
    weight: torch.Tensor | None,
    norm: Norm,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, cols = g.shape
    options = row_options(cols, per_thread=8)
    programs = min(rows, _BACKWARD_PROGRAMS, max(128, 2**21 // cols))
    sums = (moments.new_zeros if options["LONG"] else moments.new_empty)((programs, 2, cols))
    grad, saved = (
        torch.empty_like(g, dtype=norm.dtype),
        (g, kept, moments, weight, 1 / normalised_scale(cols)),
    )
    arguments = (saved, g_total, grad, sums, rows, cols, _maker(norm, g.device))
    launch(norm_backward_kernel, programs, g.device, *arguments, **options)
    return grad, sums.sum(0)
