"""Reading and writing the rows of a matrix, for the fused kernels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.kernels.cpu import simd
from octavo.kernels.cpu.elements import INFINITY, QUIET_NAN, Floats, magnitude_bits
from octavo.kernels.cpu.simd import F32, I16, I32, LANES, Array, Number, Value


class Span(NamedTuple):
    """One vector of a row. `left` counts its lanes within the row, and is None if they all are."""

    col: Value
    left: Value | None

    def only(self, vector: Value, filler: float) -> Value:
        """Return the vector with `filler` in the lanes beyond the row."""
        if self.left is None:
            return vector
        return simd.where(simd.constant(list(range(LANES)), I32) < self.left.to(I32), vector, filler)


def spans(cols: Value, ragged: bool, start: Number = 0) -> Iterator[Span]:
    """Loop over a row's whole vectors, and then its short one. If `ragged`, the body is emitted twice."""
    whole = cols & -LANES
    for col in simd.loop(start, whole, LANES):
        yield Span(col, None)
    if ragged:
        with simd.when(whole < cols):
            yield Span(whole, cols - whole)


class Rows:
    """A float32 or bfloat16 matrix whose rows lie `pitch` elements apart. A pitch of 0 repeats one row."""

    def __init__(self, address: Value, dtype: torch.dtype, pitch: Number) -> None:
        self._narrow, self._pitch = dtype == torch.bfloat16, pitch
        self._source, self._target = Floats(address, dtype), Array(address, I16 if self._narrow else F32)

    def load(self, row: Value, span: Span) -> Value:
        return self._source.load(row * self._pitch + span.col, span.left)

    def prefetch(self, row: Value, span: Span) -> None:
        self._source.prefetch(row * self._pitch + span.col)

    def rounded(self, vector: Value) -> Value:
        """Round float32 values to the matrix's type, ties to even, and keep them in float32."""
        if not self._narrow:
            return vector
        bits = vector.view(I32)
        nearest = (bits + (((bits >> 16) & 1) + 0x7FFF)) & -0x10000
        return simd.where(magnitude_bits(vector) > INFINITY, QUIET_NAN, nearest).view(F32)

    def store(self, row: Value, span: Span, vector: Value) -> None:
        stored = (self.rounded(vector).view(I32) >> 16).to(I16) if self._narrow else vector
        self._target.store(row * self._pitch + span.col, stored, span.left)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type that kernels read `dtype` in. Not every CPU has an instruction for float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def for_kernel(x: Tensor | None) -> Tensor | None:
    return x.float() if x is not None and x.dtype == torch.float16 else x


def as_float32(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dtype == torch.float32 else x.float()


def float_argument(word: Value) -> Value:
    """Return the float32 whose bits a kernel was given as an argument, with `bits_of`."""
    return word.to(I32).view(F32)
