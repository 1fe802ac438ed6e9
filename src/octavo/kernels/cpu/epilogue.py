"""The epilogue of a fused CPU kernel, which stores its output and may cast it for the next layer.

It casts only if a delayed scale is known. Any other cast needs an amax first, so the output then goes to a
reused buffer and the usual cast follows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.formats import E4M3, Format
from octavo.kernels.common.fused import ConsumerCast
from octavo.kernels.common.operands import Operand, Quantized, empty_codes, sharing_groups
from octavo.kernels.common.precision import scale_follows_gemm
from octavo.kernels.cpu import e4m3, simd
from octavo.kernels.cpu.arithmetic import multiply_add, splat
from octavo.kernels.cpu.dense import rounded_operand
from octavo.kernels.cpu.elements import INFINITY, SIGN, Codes, bits_of, float_of, magnitude_bits, round_to
from octavo.kernels.cpu.rows import Rows, Span, float_argument, kernel_dtype
from octavo.kernels.cpu.scales import compiled_as
from octavo.kernels.cpu.scratch import scratch_matrix
from octavo.kernels.cpu.simd import F32, I32, I64, Value, Variable

_PREFETCH_ELEMENTS = 512


class EpilogueSpec(NamedTuple):
    """The outputs that a kernel is compiled to write."""

    dtype: torch.dtype
    materialize: bool
    cast: Cast | None = None
    codes: bool = False


def _known_scale(consumer: ConsumerCast, dtype: torch.dtype) -> float:
    """Return the delayed multiplier if one plain FP8 cast serves every spec, and 0 otherwise."""
    spec, cast = consumer.request.specs[0], consumer.request.specs[0].cast
    scales = consumer.state.known_scales
    if cast is None or cast.delayed is None or scales is None or dtype == torch.float16:
        return 0.0
    plain = not (cast.stochastic or spec.product.rotate or cast.delayed.overflow == "rescale")
    if not plain or cast.element.nan_code is None or not scale_follows_gemm(cast):
        return 0.0
    return scales.numpy()[spec.slot].item() if len(sharing_groups(consumer.request.specs)) == 1 else 0.0


class Epilogue:
    """The host's part: it allocates the buffers, and makes operands of them after the launch."""

    def __init__(self, like: Tensor, dtype: torch.dtype, consumer: ConsumerCast | None) -> None:
        self._dtype, self._consumer, self._shape = dtype, consumer, tuple(like.shape)
        self._scale = 0.0 if consumer is None else _known_scale(consumer, dtype)
        self._y = self._values = self._codes = None
        wanted, stored = consumer is None or consumer.materialize, kernel_dtype(dtype)
        if wanted or (not self._scale and stored != torch.float32):
            self._y = like.new_empty(self._shape, dtype=stored)
        elif not self._scale:
            self._y = scratch_matrix(*self._shape)
        self.epilogue_spec = EpilogueSpec(stored, self._y is not None)
        if consumer is not None and self._scale and (cast := consumer.request.specs[0].cast):
            self._values = scratch_matrix(*self._shape)
            if len(consumer.request.specs) > 1:
                self._codes = empty_codes(cast, self._shape, like.device)
            self.epilogue_spec = self.epilogue_spec._replace(
                cast=compiled_as(cast), codes=self._codes is not None
            )
        self.arguments = (self._y, self._values, self._codes, bits_of(self._scale))

    def finish(self, amax_bits: int) -> tuple[Tensor | None, list[Operand] | None]:
        """Record the amax that the kernel found. Return the output, and the operands if it made any."""
        y = None if self._y is None else self._y.to(self._dtype)
        if self._consumer is None or self._values is None:
            return y, None
        (first, *saved), state = self._consumer.request.specs, self._consumer.state
        assert first.cast is not None
        scales = state.known_scales
        assert scales is not None
        assert first.slot is not None
        for recorded in map(Tensor.numpy, state.amaxes):
            recorded[first.slot] = max(recorded[first.slot].item(), float_of(amax_bits))
        inverse = scales[first.slot].reciprocal()
        operands: list[Operand] = [rounded_operand(self._values, first.cast, inverse, None, first.axis)]
        if self._codes is not None:
            operands.append(Quantized(self._codes, inverse, None, first.cast, self._shape, saved[0].axis))
        return y, operands


class EpilogueWriter:
    """The kernel's part: it rounds each vector to the output's type, casts it and stores it."""

    def __init__(self, epilogue_spec: EpilogueSpec, cols: Value, arguments: tuple[Value, ...]) -> None:
        y, values, codes, scale = arguments
        self._spec, self._scale = epilogue_spec, float_argument(scale)
        self._y, self._values = Rows(y, epilogue_spec.dtype, cols), Rows(values, torch.float32, cols)
        self._codes = Codes(codes, epilogue_spec.cast.element, cols, False) if epilogue_spec.cast else None
        self._largest = Variable(splat(0.0))

    def write(self, row: Value, span: Span, y: Value) -> None:
        if self._spec.materialize:
            self._y.store(row, span, y)
        if self._spec.cast is None or self._codes is None:
            return
        element, y = self._spec.cast.element, span.only(self._y.rounded(y), 0.0)
        y = multiply_add(y, 0.0, y)  # infinity becomes NaN, which the maximum passes over
        self._largest.set(simd.maximum(magnitude_bits(y).view(F32), self._largest.get()))
        values = _nearest(y * self._scale, element)
        self._values.prefetch(row, Span(span.col + _PREFETCH_ELEMENTS, None))
        self._values.store(row, span, values)
        if self._spec.codes:
            if element == E4M3 and e4m3.has_float16():
                codes = e4m3.exact_codes(values)
            else:
                codes = simd.where(values.equals(values), round_to(values, element)[0], element.nan_code or 0)
            self._codes.store(row, span.col, codes, span.left)

    def amax_bits(self) -> Value:
        return simd.largest_lane(self._largest.get()).view(I32).to(I64)


def _nearest(x: Value, element: Format) -> Value:
    """Return the values that `round_to` gives, but let NaN pass."""
    x = simd.where(x > element.largest, element.largest, x)
    x = simd.where(x < -element.largest, -element.largest, x)
    binade = simd.maximum(x.view(I32) & INFINITY, (127 + element.min_exponent) << 23)
    # Adding a number whose last place is the format's step makes the hardware round to even.
    lift = (binade + (((23 - element.mantissa_bits) << 23) | 1 << 22)).view(F32)
    return (((x + lift) - lift).view(I32) | (x.view(I32) & SIGN)).view(F32)
