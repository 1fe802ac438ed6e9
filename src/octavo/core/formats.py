"""The element types that codes are stored in."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """An element type. Below `2**min_exponent` its values are evenly spaced (subnormal)."""

    name: str
    bits: int
    mantissa_bits: int
    min_exponent: int
    largest: float
    nan_code: int | None = None
    is_integer: bool = False

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    def packed_bytes(self, count: int) -> int:
        """Return the bytes in a row of `count` codes. FP4 is packed in pairs, and FP6 in fours."""
        group = 8 // math.gcd(self.bits, 8)
        return (count + group - 1) // group * (group * self.bits // 8)


FORMATS = {
    entry.name: entry
    for entry in (
        Format("e4m3", 8, 3, -6, 448.0, nan_code=0x7F),
        Format("e5m2", 8, 2, -14, 57344.0, nan_code=0x7F),
        Format("e2m3", 6, 3, 0, 7.5),
        Format("e3m2", 6, 2, -2, 28.0),
        Format("e2m1", 4, 1, 0, 6.0),
        # All of INT8 lies in the evenly spaced range, so one rounding rule serves every format.
        Format("int8", 8, 7, 7, 127.0, is_integer=True),
    )
}
E4M3 = FORMATS["e4m3"]
