"""Decodes a weight's codes into float32 vectors with shifts and masks, and no arithmetic.

If a code's sign, exponent and mantissa are put where a wider float has them, they read as its value divided
by a power of two. That float is float16, which one instruction widens, or float32 itself. The latter needs no
conversion, but a subnormal code is then a subnormal float32, which only AMD's cores multiply quickly.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from octavo.core.formats import Format
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.e4m3 import has_float16
from octavo.kernels.cpu.elements import Codes, bits_of, decode
from octavo.kernels.cpu.simd import BUILDER, F16, F32, I8, I16, I32, LANES, Array, Value

_E2M1_AS_BF16 = [
    bits_of(sign * value) >> 16 for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)
]
_PREFETCH_BYTES = 4096
_FLUSHING = 0x8040  # the two bits of x86's control word that turn subnormals into zero


class CodeReader(NamedTuple):
    """How the codes of one format are decoded."""

    element: Format
    direct: bool  # straight into float32

    @property
    def vectors(self) -> int:
        """The number of vectors that one step decodes."""
        return 2 if not self.direct else 8 if self.element.bits == 4 else 4

    @property
    def step(self) -> int:
        return self.vectors * LANES

    def order(self, vector: int) -> range:
        """Return which of a step's weights lie in the lanes of one vector."""
        if self.direct or self.element.bits == 4:
            return range(vector, self.step, self.vectors)
        return range(vector * LANES, (vector + 1) * LANES)

    @property
    def gain(self) -> float:
        """The factor by which the decoded numbers are smaller than the codes' values."""
        if self.direct:
            return 1.0 if self.element.bits == 4 else 2.0 ** (126 + self.element.min_exponent)
        return (
            1.0 if self.element.is_integer or not has_float16() else 2.0 ** (14 + self.element.min_exponent)
        )

    @property
    def is_tiny(self) -> bool:
        """Whether the decoded numbers are so small that the input must be scaled up to meet them."""
        return self.direct and self.element.bits == 8


def _moved(lanes: Value, element: Format, lowest_bit: int, width: int, exponent_bits: int) -> Value:
    """Shift the code at `lowest_bit` of each lane into a wider float's fields, without masking it."""
    own_exponent = element.bits - 1 - element.mantissa_bits
    return (lanes << (width - element.bits - lowest_bit)).shifted_with_sign(exponent_bits - own_exponent)


def _mask(element: Format, width: int, mantissa_bits: int) -> int:
    return (((1 << (element.bits - 1)) - 1) << (mantissa_bits - element.mantissa_bits)) - (1 << (width - 1))


class CodeVectors:
    """Reads a matrix of packed codes, one step at a time."""

    def __init__(self, reader: CodeReader, codes: Value, cols: Value) -> None:
        self._reader, self._element = reader, reader.element
        self._bytes, self._codes = Array(codes, I8), Codes(codes, reader.element, cols, True)
        self._bytes_of: Callable[..., Any] = lambda count: reader.element.packed_bytes(count)
        self._pitch = self._bytes_of(cols)

    def read(self, row: Value, col: Value, left: Value | None) -> list[Value]:
        """Decode one step. `left` counts the row's remaining weights, if they are fewer than a step."""
        element, size = self._element, self._element.packed_bytes(self._reader.step)
        place = row * self._pitch + (col * element.bits >> 3)
        self._bytes.prefetch(place + _PREFETCH_BYTES)
        if self._reader.direct or element.bits == 4:
            packed = self._bytes.load(place, None if left is None else self._bytes_of(left), size)
            if not self._reader.direct:
                return [self._widened(packed, bit) for bit in (0, 4)]
            return _by_table(packed) if element.bits == 4 else _by_shifts(packed, element)
        counts = (None, None) if left is None else (left, left - simd.minimum(left, LANES))
        return [self._widened(self._codes.load(row, col + half * LANES, counts[half]), 0) for half in (0, 1)]

    def _widened(self, codes: Value, lowest_bit: int) -> Value:
        if self._element.is_integer or not has_float16():
            return decode(codes >> lowest_bit, self._element)
        moved = _moved(codes.to(I16), self._element, lowest_bit, 16, 5)
        return (moved & _mask(self._element, 16, 10)).view(F16).to(F32)


def _by_shifts(packed: Value, element: Format) -> list[Value]:
    # Shifts are the scarce instruction, and in 16-bit lanes one serves two codes.
    pairs = [_moved(packed.view(I16), element, bit, 16, 8).view(I32) for bit in (0, 8)]
    return [(words & _mask(element, 32, 23)).view(F32) for words in (*(pair << 16 for pair in pairs), *pairs)]


def _by_table(packed: Value) -> list[Value]:
    """Look up the BF16 bits of E2M1 codes with AVX2's byte shuffle, since a quarter would be subnormal."""
    # Bytes interleave within runs of sixteen. This order brings each back to the 32-bit lane that it was in.
    sources = [
        run + 4 * (place % 8 // 2) + place // 8 * 2 + place % 2
        for run in range(0, 64, 16)
        for place in range(16)
    ]
    packed, vectors = packed.pick(sources), {}
    for odd, nibbles in enumerate((packed & 15, (packed.view(I16) >> 4).view(I8) & 15)):
        low, high = (
            _looked_up([bits >> shift & 0xFF for bits in _E2M1_AS_BF16], nibbles) for shift in (0, 8)
        )
        for half in (0, 1):
            places = [
                run + half * 8 + place + source
                for run in range(0, 64, 16)
                for place in range(8)
                for source in (0, 64)
            ]
            words = low.pick(places, high).view(I32)
            vectors[4 * half + odd], vectors[4 * half + 2 + odd] = words << 16, words & -0x10000
    return [vectors[index].view(F32) for index in range(8)]


def _looked_up(table: list[int], indices: Value) -> Value:
    builder, kind = BUILDER.get(), ir.VectorType(I8, 32)
    shuffle = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * 2), "llvm.x86.avx2.pshuf.b"
    )
    low, high = (
        Value(
            builder.call(
                shuffle, [simd.constant(table * 2, I8).raw, indices.pick(range(start, start + 32)).raw]
            )
        )
        for start in (0, 32)
    )
    return low.pick(range(64), high)


@contextlib.contextmanager
def without_flush_to_zero() -> Iterator[None]:
    """Keep subnormals on x86, whatever `torch.set_flush_denormal` has set for this thread."""
    builder = BUILDER.get()
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
    store, load = (
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.sse.{name}mxcsr")
        for name in ("st", "ld")
    )
    before, during = (cgutils.alloca_once(builder, I32) for _ in range(2))
    builder.call(store, [builder.bitcast(before, I8.as_pointer())])
    builder.store((Value(builder.load(before)) & ~_FLUSHING).raw, during)
    builder.call(load, [builder.bitcast(during, I8.as_pointer())])
    yield
    builder.call(load, [builder.bitcast(before, I8.as_pointer())])
