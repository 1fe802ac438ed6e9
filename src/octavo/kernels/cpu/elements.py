"""Rounds vectors of values to codes and decodes them, with integer operations that every CPU has."""

import struct
from typing import Any

import torch

from octavo.core.formats import Format
from octavo.kernels.common.operands import FLOAT32_MAX
from octavo.kernels.common.random_bits import INDEX_STEP, MASK32, MIX_MULTIPLIERS, RANDOM_BITS
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.simd import F32, I8, I16, I32, LANES, Array, Number, Value

SIGN, MAGNITUDE, INFINITY, QUIET_NAN = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000


def bits_of(number: float) -> int:
    return struct.unpack("i", struct.pack("f", number))[0]


def float_of(bits: int) -> float:
    return struct.unpack("f", struct.pack("i", bits))[0]


def magnitude_bits(x: Value) -> Value:
    """Return the bits of `abs(x)`. Their integer maximum keeps a NaN, which a float maximum drops."""
    return x.view(I32) & MAGNITUDE


class Floats:
    """Reads a float32 or bfloat16 tensor as float32 vectors."""

    def __init__(self, address: Value, dtype: torch.dtype) -> None:
        self._narrow = dtype == torch.bfloat16
        self._array = Array(address, I16 if self._narrow else F32)
        self.prefetch = self._array.prefetch

    def load(self, index: Number, count: Value | None) -> Value:
        vector = self._array.load(index, count)
        return (vector.to(I32) << 16).view(F32) if self._narrow else vector


def mix(bits: Value) -> Value:
    """Hash 32 bits, as `common/random_bits.py` does."""
    bits = (bits ^ (bits >> 16)) * MIX_MULTIPLIERS[0]
    bits = (bits ^ (bits >> 15)) * MIX_MULTIPLIERS[1]
    return bits ^ (bits >> 16)


def random_bits(index: Value, key: Value) -> Value:
    """Return 23 random bits for each of the sixteen elements from `index` on."""
    lanes = simd.constant([lane * INDEX_STEP & MASK32 for lane in range(LANES)], I32)
    return mix(lanes + (index.to(I32) * INDEX_STEP + key.to(I32))) >> (32 - RANDOM_BITS)


def round_to(x: Value, element: Format, random: Value | None = None) -> tuple[Value, Value]:
    """Return the int32 codes and the float32 values that `x` rounds to. The caller must deal with NaN."""
    shift, least = 23 - element.mantissa_bits, (127 + element.min_exponent) << 23
    magnitude = simd.minimum(magnitude_bits(x).view(F32), element.largest)
    if element.is_integer:
        binade = simd.constant([least] * LANES, I32)
    else:
        binade = simd.maximum(magnitude, 2.0**element.min_exponent).view(I32) & INFINITY
    if random is None:
        # Adding a number whose last place is the format's step makes the hardware round to even.
        lift = (binade + (shift << 23)).view(F32)
        lifted = magnitude + lift
        count, rounded = lifted.view(I32) - lift.view(I32), lifted - lift
    else:
        # Count steps in fixed point, so that adding the random bits carries with the right probability.
        per_step = (((254 + element.mantissa_bits + RANDOM_BITS) << 23 & MASK32) - binade).view(F32)
        count = ((magnitude * per_step).to(I32) + random) >> RANDOM_BITS
        rounded = count.to(F32) * (binade - (element.mantissa_bits << 23)).view(F32)
    sign = x.view(I32) & SIGN
    if element.is_integer:
        codes = simd.where(sign < 0, 0 - count, count)
    else:
        codes = (count + ((binade - least) >> shift)) | (sign >> (32 - element.bits))
    return codes, (rounded.view(I32) | sign).view(F32)


def decode(codes: Value, element: Format) -> Value:
    """Return the float32 values of int8 codes."""
    if element.is_integer:
        return codes.to(I32, signed=True).to(F32)
    wide = codes.to(I32)
    fields = (wide & ((1 << (element.bits - 1)) - 1)) << (23 - element.mantissa_bits)
    as_normal = (fields + ((126 + element.min_exponent) << 23)).view(F32)
    # A subnormal code lacks the leading one that was just assumed; only then is the second term smaller.
    value = simd.minimum(as_normal, as_normal + (as_normal - 2.0**element.min_exponent))
    bits = value.view(I32) | ((wide << (32 - element.bits)) & SIGN)
    if element.nan_code is not None:
        bits = bits | (as_normal > element.largest).to(I32, signed=True)
    return bits.view(F32)


class Codes:
    """Reads and writes a matrix of packed codes, addressed by element."""

    def __init__(self, address: Value, element: Format, cols: Value, ragged: bool) -> None:
        self._array, self._element, self._cols, self._ragged = Array(address, I8), element, cols, ragged
        self._bytes: Any = element.packed_bytes  # it also works on run-time values
        self._vector_bytes = element.packed_bytes(LANES)

    def _place(self, row: Value, col: Value, count: Value | None) -> tuple[Value, Value | None]:
        first = (
            row * self._bytes(self._cols) + self._bytes(col)
            if self._ragged
            else self._bytes(row * self._cols + col)
        )
        return first, None if count is None else self._bytes(count)

    def store(self, row: Value, col: Value, codes: Value, count: Value | None) -> None:
        packed = codes.to(I8)
        if self._element.bits == 4:
            pairs = packed.view(I16)
            packed = (pairs | (pairs >> 4)).to(I8)
        elif self._element.bits == 6:
            fours = packed.view(I32)
            fours = (fours & 0x003F003F) | ((fours >> 2) & 0x0FC00FC0)
            fours = (fours & 0xFFF) | ((fours >> 4) & 0xFFF000)
            packed = fours.view(I8).pick([byte for byte in range(LANES) if byte % 4 != 3])
        first, count = self._place(row, col, count)
        self._array.store(first, packed, count)

    def load(self, row: Value, col: Value, count: Value | None) -> Value:
        """Return one code in each byte. The bits above a narrow code are not cleared."""
        packed = self._array.load(*self._place(row, col, count), lanes=self._vector_bytes)
        if self._element.bits == 4:
            pairs = packed.to(I16)
            return ((pairs & 0xF) | (pairs << 4)).view(I8)
        if self._element.bits == 6:
            fours = packed.pick([byte // 4 * 3 + min(byte % 4, 2) for byte in range(LANES)]).view(I32)
            fours = (fours & 0xFFF) | ((fours << 4) & 0x0FFF0000)
            return ((fours & 0x003F003F) | ((fours << 2) & 0x3F003F00)).view(I8)
        return packed


def saturate(values: Value) -> Value:
    """Clamp infinities to the largest float32, and let NaN pass."""
    values = simd.where(values > FLOAT32_MAX, FLOAT32_MAX, values)
    return simd.where(values < -FLOAT32_MAX, -FLOAT32_MAX, values)
