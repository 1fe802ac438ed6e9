"""Bias and activation. One pass writes the output, the next layer's codes and the 8-bit inputs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.formats import E4M3
from octavo.kernels.common.fused import (
    GELU_TANH_CUBIC,
    GELU_TANH_SLOPE,
    SAVED_BLOCK,
    SAVED_CAST,
    Activated,
    Activation,
    ConsumerCast,
    empty_gradients,
    empty_saved_inputs,
    halves,
)
from octavo.kernels.cpu import e4m3
from octavo.kernels.cpu.arithmetic import exponential, filled, multiply_add, polynomial
from octavo.kernels.cpu.elements import Codes, magnitude_bits
from octavo.kernels.cpu.epilogue import Outlet, Output, Writer
from octavo.kernels.cpu.launch import Kernel, Share, worker_count
from octavo.kernels.cpu.rows import Rows, Span, as_float32, for_kernel, kernel_dtype, spans
from octavo.kernels.cpu.scales import block_scales, scale_values
from octavo.kernels.cpu.simd import (
    F32,
    I8,
    I32,
    LANES,
    Array,
    Value,
    Variable,
    constant,
    largest_lanes,
    loop,
    maximum,
    minimum,
    where,
)

_STRIP = LANES * SAVED_BLOCK
# Abramowitz and Stegun's 7.1.26 for erfc, halved and in terms of x = z·√2: within 1e-7 of the normal tail.
_TAIL = [c / 2 for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)]
_TAIL_STEP = 0.3275911 / math.sqrt(2)


class _Variant(NamedTuple):
    how: Activation
    dtype: torch.dtype
    bias: bool
    ragged: bool  # the last block is short


def _value_and_slope(x: Value, function: str) -> tuple[Value, Value]:
    if function in ("relu", "srelu"):
        positive = where(x < 0.0, 0.0, x)
        if function == "relu":
            return positive, where(x > 0.0, filled(1.0), 0.0)
        return positive * positive, positive + positive
    if function == "gelu":
        bell = exponential(x * x * -0.5, at_most_zero=True)
        tail = bell * polynomial(1.0 / multiply_add(magnitude_bits(x).view(F32), _TAIL_STEP, 1.0), _TAIL)
        share = where(x < 0.0, tail, 1.0 - tail)
        return x * share, multiply_add(x * bell, 1 / math.sqrt(2 * math.pi), share)
    cubic = GELU_TANH_SLOPE * GELU_TANH_CUBIC
    inner = x if function == "silu" else x * multiply_add(x * x, cubic, GELU_TANH_SLOPE)
    share = 1.0 / (1.0 + exponential(0.0 - inner))
    bend = x * share * (1.0 - share)
    if function != "silu":
        bend = bend * multiply_add(x * x, 3 * cubic, GELU_TANH_SLOPE)
    return x * share, share + bend


class _Inputs:
    """The gate and what it multiplies, as they were given and as they are saved."""

    def __init__(self, variant: _Variant, arguments: tuple[Value, ...]) -> None:
        self._rows, self._cols, pitch, gate, up, bias, codes, scales = arguments
        self._variant, self.parts = variant, range(1 + variant.how.gated)
        self._given = [Rows(address, variant.dtype, pitch) for address in (gate, up)]
        self._bias = [Rows(bias + self._cols * (4 * part), torch.float32, 0) for part in self.parts]
        self._codes, self._scales = Codes(codes, E4M3, self._cols, False), Array(scales, I8)
        self._blocks = (self._cols + (SAVED_BLOCK - 1)) // SAVED_BLOCK

    def blocks(self) -> Iterator[Value]:
        return loop(0, self._blocks)

    def spans(self, block: Value) -> Iterator[Span]:
        start = block * SAVED_BLOCK
        if not self._variant.ragged:
            return (Span(start + offset, None) for offset in range(0, SAVED_BLOCK, LANES))
        return spans(minimum(start + SAVED_BLOCK, self._cols), self._variant.ragged, start)

    def given(self, part: int, row: Value, span: Span) -> Value:
        values = self._given[part].load(row, span)
        return values + self._bias[part].load(row, span) if self._variant.bias else values

    def save(self, part: int, row: Value, first: Value) -> None:
        """Up to sixteen blocks, whose scales are worked out together."""
        count, saved_row = minimum(self._blocks - first, LANES), self._rows * part + row
        partial, multipliers = Array.on_stack(I32, LANES * LANES), Array.on_stack(F32, LANES)
        for block in loop(0, count):
            largest = Variable(constant([0] * LANES, I32))
            for span in self.spans(first + block):
                largest.set(maximum(largest.get(), magnitude_bits(self.given(part, row, span))))
            partial[block * LANES] = largest.get()
        amax = largest_lanes([partial.load(block * LANES) for block in range(LANES)])
        multipliers[0], stored = block_scales(amax, SAVED_CAST, constant(1.0, F32))
        self._scales.store(saved_row * self._blocks + first, stored, count)
        for block in loop(0, count):
            multiplier = multipliers[block]
            for span in self.spans(first + block):
                codes = e4m3.rounded_codes(self.given(part, row, span), multiplier)
                self._codes.store(saved_row, span.col, codes, span.left)

    def prefetch(self, row: Value, span: Span) -> None:
        for part in self.parts:
            self._given[part].prefetch(row, Span(span.col + _STRIP, None))

    def saved_scale(self, part: int, row: Value, block: Value) -> Value:
        return scale_values(self._scales[(self._rows * part + row) * self._blocks + block], SAVED_CAST)

    def saved(self, part: int, row: Value, span: Span, scale: Value) -> Value:
        return e4m3.finite_values(self._codes.load(self._rows * part + row, span.col, span.left), scale)


@Kernel
def _activate(options: tuple[_Variant, Outlet], share: Share, *arguments: Value) -> Value:
    variant, outlet = options
    inputs, cols = _Inputs(variant, arguments[:8]), arguments[1]
    writer = Writer(outlet, cols, arguments[8:])
    between = Array.on_stack(F32, _STRIP)
    for row in loop(share.first, share.last):
        # One loop for all of it would be a chain of dependent steps, too long for the core to overlap.
        for start in loop(0, cols, _STRIP):
            stop = minimum(start + _STRIP, cols)
            for span in spans(stop, variant.ragged, start):
                inputs.prefetch(row, span)
                y, _ = _value_and_slope(inputs.given(0, row, span), variant.how.function)
                between[span.col - start] = y * inputs.given(1, row, span) if variant.how.gated else y
            for span in spans(stop, variant.ragged, start):
                writer.write(row, span, between.load(span.col - start))
            for part in inputs.parts if variant.how.compact else ():
                inputs.save(part, row, start // SAVED_BLOCK)
    return writer.amax_bits()


@Kernel
def _differentiate(variant: _Variant, share: Share, *arguments: Value) -> None:
    inputs, cols, how = _Inputs(variant, arguments[:8]), arguments[1], variant.how
    g = Rows(arguments[8], variant.dtype, cols)
    grad_gate, grad_up = (Rows(address, variant.dtype, arguments[9]) for address in arguments[10:])
    for row in loop(share.first, share.last):
        for block in inputs.blocks():
            scales = [inputs.saved_scale(part, row, block) for part in inputs.parts if how.compact]
            for span in inputs.spans(block):
                for rows in (g, grad_gate, grad_up)[: 2 + how.gated]:
                    rows.prefetch(row, Span(span.col + _STRIP, None))
                parts = [
                    inputs.saved(part, row, span, scales[part])
                    if how.compact
                    else inputs.given(part, row, span)
                    for part in inputs.parts
                ]
                incoming, (value, slope) = g.load(row, span), _value_and_slope(parts[0], how.function)
                grad_gate.store(row, span, incoming * (slope * parts[1] if how.gated else slope))
                if how.gated:
                    grad_up.store(row, span, incoming * value)


def _given(x: Tensor, up: Tensor | None, bias: Tensor | None, gated: bool) -> tuple[Tensor | None, ...]:
    source = for_kernel(x)
    assert source is not None
    return *halves(source, for_kernel(up), gated), as_float32(bias)


def forward(
    x: Tensor, up: Tensor | None, bias: Tensor | None, how: Activation, consumer: ConsumerCast | None
) -> Activated:
    gate, _ = halves(x, up, how.gated)
    (rows, cols), output = gate.shape, Output(gate, x.dtype, consumer)
    codes, scales = empty_saved_inputs(gate, how.gated) if how.compact else (None, None)
    amax = _activate(
        (_Variant(how, kernel_dtype(x.dtype), bias is not None, cols % SAVED_BLOCK != 0), output.outlet),
        rows,
        worker_count(rows, rows * cols),
        *(rows, cols, x.shape[1], *_given(x, up, bias, how.gated), codes, scales, *output.arguments),
    )
    y, operands = output.finish(amax)
    return Activated(y, codes, scales, operands)


def backward(
    g: Tensor, first: Tensor, second: Tensor | None, bias: Tensor | None, how: Activation, packed: bool
) -> tuple[Tensor, Tensor | None]:
    (rows, cols), incoming = g.shape, g.to(kernel_dtype(g.dtype))
    grad, grad_up = empty_gradients(incoming, how.gated, packed)
    kept = (
        (None, None, None, first, second) if how.compact else (*_given(first, second, bias, how.gated), 0, 0)
    )
    _differentiate(
        _Variant(how, incoming.dtype, bias is not None and not how.compact, cols % SAVED_BLOCK != 0),
        rows,
        worker_count(rows, rows * cols),
        *(rows, cols, grad.shape[1], *kept, incoming, grad.shape[1], *halves(grad, grad_up, how.gated)),
    )
    return grad.to(g.dtype), None if grad_up is None else grad_up.to(g.dtype)
