"""CPU kernels for y = f(x + bias) and y = f(gate + bias) · (up + bias) on [rows, cols], and their gradients.

The arithmetic is float32, and each result is rounded once. One pass writes y, the next layer's codes and the
E4M3 inputs for backward, a strip of 1,024 elements at a time, so that all three find their data in L1.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.formats import E4M3
from octavo.kernels.common import fused
from octavo.kernels.common.fused import SAVED_BLOCK, Activation, ActivationResult, ConsumerCast, halves
from octavo.kernels.cpu import e4m3, simd
from octavo.kernels.cpu.arithmetic import exponential, multiply_add, polynomial, splat
from octavo.kernels.cpu.elements import Codes, magnitude_bits
from octavo.kernels.cpu.epilogue import Epilogue, EpilogueSpec, EpilogueWriter
from octavo.kernels.cpu.launch import Kernel, TaskRange
from octavo.kernels.cpu.rows import Rows, Span, as_float32, for_kernel, kernel_dtype, spans
from octavo.kernels.cpu.scales import block_scales, scale_values
from octavo.kernels.cpu.simd import F32, I8, I32, LANES, Array, Value, Variable

_STRIP = LANES * SAVED_BLOCK
# Abramowitz and Stegun's 7.1.26 for erfc, halved and in terms of x = z·√2: within 1e-7 of the normal tail.
_TAIL = [c / 2 for c in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)]
_TAIL_STEP = 0.3275911 / math.sqrt(2)


class _Variant(NamedTuple):
    kind: Activation
    dtype: torch.dtype
    bias: bool
    ragged: bool  # the last block is short


def _value_and_derivative(x: Value, function: str) -> tuple[Value, Value]:
    if function in ("relu", "srelu"):
        positive = simd.where(x < 0.0, 0.0, x)
        if function == "relu":
            return positive, simd.where(x > 0.0, splat(1.0), 0.0)
        return positive * positive, positive + positive
    if function == "gelu":
        gaussian = exponential(x * x * -0.5, at_most_zero=True)
        tail = gaussian * polynomial(1.0 / multiply_add(magnitude_bits(x).view(F32), _TAIL_STEP, 1.0), _TAIL)
        cdf = simd.where(x < 0.0, tail, 1.0 - tail)
        return x * cdf, multiply_add(x * gaussian, 1 / math.sqrt(2 * math.pi), cdf)
    cubic = fused.GELU_TANH_SLOPE * fused.GELU_TANH_CUBIC
    inner = x if function == "silu" else x * multiply_add(x * x, cubic, fused.GELU_TANH_SLOPE)
    cdf = 1.0 / (1.0 + exponential(0.0 - inner))
    bend = x * cdf * (1.0 - cdf)
    if function != "silu":
        bend = bend * multiply_add(x * x, 3 * cubic, fused.GELU_TANH_SLOPE)
    return x * cdf, cdf + bend


class _Inputs:
    """Reads the gate (part 0) and `up` (part 1), as they were given or as they are saved."""

    def __init__(self, variant: _Variant, arguments: tuple[Value, ...]) -> None:
        self._rows, self._cols, pitch, gate, up, bias, codes, scales = arguments
        self._variant, self.parts = variant, range(1 + variant.kind.gated)
        self._given = [Rows(address, variant.dtype, pitch) for address in (gate, up)]
        self._bias = [Rows(bias + self._cols * (4 * part), torch.float32, 0) for part in self.parts]
        self._codes, self._scales = Codes(codes, E4M3, self._cols, False), Array(scales, I8)
        self._blocks = (self._cols + (SAVED_BLOCK - 1)) // SAVED_BLOCK

    def blocks(self) -> Iterator[Value]:
        return simd.loop(0, self._blocks)

    def spans(self, block: Value) -> Iterator[Span]:
        start = block * SAVED_BLOCK
        if not self._variant.ragged:
            return (Span(start + offset, None) for offset in range(0, SAVED_BLOCK, LANES))
        return spans(simd.minimum(start + SAVED_BLOCK, self._cols), self._variant.ragged, start)

    def given(self, part: int, row: Value, span: Span) -> Value:
        values = self._given[part].load(row, span)
        return values + self._bias[part].load(row, span) if self._variant.bias else values

    def save(self, part: int, row: Value, first: Value) -> None:
        """Save up to sixteen blocks in E4M3. Their scales fill one vector, so they are computed together."""
        count, saved_row = simd.minimum(self._blocks - first, LANES), self._rows * part + row
        partial, multipliers = Array.on_stack(I32, LANES * LANES), Array.on_stack(F32, LANES)
        for block in simd.loop(0, count):
            largest = Variable(simd.constant([0] * LANES, I32))
            for span in self.spans(first + block):
                largest.set(simd.maximum(largest.get(), magnitude_bits(self.given(part, row, span))))
            partial[block * LANES] = largest.get()
        amax = simd.largest_lanes([partial.load(block * LANES) for block in range(LANES)])
        multipliers[0], stored = block_scales(amax, fused.SAVED_CAST, simd.constant(1.0, F32))
        self._scales.store(saved_row * self._blocks + first, stored, count)
        for block in simd.loop(0, count):
            multiplier = multipliers[block]
            for span in self.spans(first + block):
                codes = e4m3.rounded_codes(self.given(part, row, span), multiplier)
                self._codes.store(saved_row, span.col, codes, span.left)

    def prefetch(self, row: Value, span: Span) -> None:
        for part in self.parts:
            self._given[part].prefetch(row, Span(span.col + _STRIP, None))

    def saved_scale(self, part: int, row: Value, block: Value) -> Value:
        return scale_values(self._scales[(self._rows * part + row) * self._blocks + block], fused.SAVED_CAST)

    def saved(self, part: int, row: Value, span: Span, scale: Value) -> Value:
        return e4m3.finite_values(self._codes.load(self._rows * part + row, span.col, span.left), scale)


@Kernel
def _activate(options: tuple[_Variant, EpilogueSpec], assigned: TaskRange, *arguments: Value) -> Value:
    variant, epilogue_spec = options
    inputs, cols = _Inputs(variant, arguments[:8]), arguments[1]
    writer = EpilogueWriter(epilogue_spec, cols, arguments[8:])
    between = Array.on_stack(F32, _STRIP)
    for row in simd.loop(assigned.first, assigned.last):
        # One loop for all of it would be a chain of dependent steps, too long for the core to overlap.
        for start in simd.loop(0, cols, _STRIP):
            stop = simd.minimum(start + _STRIP, cols)
            for span in spans(stop, variant.ragged, start):
                inputs.prefetch(row, span)
                y, _ = _value_and_derivative(inputs.given(0, row, span), variant.kind.function)
                between[span.col - start] = y * inputs.given(1, row, span) if variant.kind.gated else y
            for span in spans(stop, variant.ragged, start):
                writer.write(row, span, between.load(span.col - start))
            for part in inputs.parts if variant.kind.save_fp8 else ():
                inputs.save(part, row, start // SAVED_BLOCK)
    return writer.amax_bits()


@Kernel
def _backward(variant: _Variant, assigned: TaskRange, *arguments: Value) -> None:
    """Compute g · f'(x), or else g · up · f'(gate) and g · f(gate)."""
    inputs, cols, kind = _Inputs(variant, arguments[:8]), arguments[1], variant.kind
    g = Rows(arguments[8], variant.dtype, cols)
    grad_gate, grad_up = (Rows(address, variant.dtype, arguments[9]) for address in arguments[10:])
    for row in simd.loop(assigned.first, assigned.last):
        for block in inputs.blocks():
            scales = [inputs.saved_scale(part, row, block) for part in inputs.parts if kind.save_fp8]
            for span in inputs.spans(block):
                for rows in (g, grad_gate, grad_up)[: 2 + kind.gated]:
                    rows.prefetch(row, Span(span.col + _STRIP, None))
                parts = [
                    inputs.saved(part, row, span, scales[part])
                    if kind.save_fp8
                    else inputs.given(part, row, span)
                    for part in inputs.parts
                ]
                grad_y = g.load(row, span)
                value, derivative = _value_and_derivative(parts[0], kind.function)
                grad_gate.store(row, span, grad_y * (derivative * parts[1] if kind.gated else derivative))
                if kind.gated:
                    grad_up.store(row, span, grad_y * value)


def _given(x: Tensor, up: Tensor | None, bias: Tensor | None, gated: bool) -> tuple[Tensor | None, ...]:
    source = for_kernel(x)
    assert source is not None
    return *halves(source, for_kernel(up), gated), as_float32(bias)


def forward(
    x: Tensor, up: Tensor | None, bias: Tensor | None, kind: Activation, consumer: ConsumerCast | None
) -> ActivationResult:
    gate, _ = halves(x, up, kind.gated)
    (rows, cols), output = gate.shape, Epilogue(gate, x.dtype, consumer)
    codes, scales = fused.empty_saved_inputs(gate, kind.gated) if kind.save_fp8 else (None, None)
    variant = _Variant(kind, kernel_dtype(x.dtype), bias is not None, cols % SAVED_BLOCK != 0)
    inputs = rows, cols, x.shape[1], *_given(x, up, bias, kind.gated), codes, scales
    amax = _activate.over_rows((variant, output.epilogue_spec), rows, cols, *inputs, *output.arguments)
    y, operands = output.finish(amax)
    return ActivationResult(y, codes, scales, operands)


def backward(
    g: Tensor, first: Tensor, second: Tensor | None, bias: Tensor | None, kind: Activation, packed: bool
) -> tuple[Tensor, Tensor | None]:
    (rows, cols), grad_y = g.shape, g.to(kernel_dtype(g.dtype))
    grad, grad_up = fused.empty_gradients(grad_y, kind.gated, packed)
    saved: Any = None, None, None, first, second
    if not kind.save_fp8:
        saved = *_given(first, second, bias, kind.gated), None, None
    variant = _Variant(kind, grad_y.dtype, bias is not None and not kind.save_fp8, cols % SAVED_BLOCK != 0)
    gradients = grad_y, grad.shape[1], *halves(grad, grad_up, kind.gated)
    _backward.over_rows(variant, rows, cols, rows, cols, grad.shape[1], *saved, *gradients)
    return grad.to(g.dtype), None if grad_up is None else grad_up.to(g.dtype)
