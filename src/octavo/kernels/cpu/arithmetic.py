"""Vector functions beyond the operators, each accurate to about one unit in float32's last place."""

import math
from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from octavo.kernels.cpu import simd
from octavo.kernels.cpu.simd import BUILDER, F32, I32, LANES, Number, Value, _alike

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HEAD = 0.693359375  # has so few bits that its multiples are exact


def _intrinsic(name: str, *numbers: Number) -> Value:
    builder, operands = BUILDER.get(), _alike(*numbers)
    kind = operands[0].type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
    signature = ir.FunctionType(kind, [kind] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return Value(builder.call(function, operands))


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    return _intrinsic("fmuladd", a, b, c)


def square_root(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def ceiling(x: Value) -> Value:
    return _intrinsic("ceil", x)


def logarithm(x: Value) -> Value:
    """Return the natural logarithm of a scalar."""
    return _intrinsic("log", x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The highest power's coefficient comes first."""
    total = multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = multiply_add(total, x, coefficient)
    return total


def exponential(x: Value, *, at_most_zero: bool = False) -> Value:
    """Return e^x as 2^n · e^r, with r = x − n · ln 2 and a series for e^r.

    NaN passes. Results below the normal range are zero, and those above 2^127.5 are infinite.
    """
    x = simd.where(x < -88.0, -88.0, x)
    if not at_most_zero:
        x = simd.where(x > 88.7, 88.7, x)
    lifted = multiply_add(x, 1 / math.log(2), _ROUNDER + 127)
    power = lifted - (_ROUNDER + 127)
    remainder = multiply_add(power, _LN2_HEAD - math.log(2), multiply_add(power, -_LN2_HEAD, x))
    # The even and odd terms are two independent chains, which halves the latency.
    square = remainder * remainder
    even, odd = (
        polynomial(square, [1 / math.factorial(n) for n in powers]) for powers in ((6, 4, 2), (5, 3, 1))
    )
    series = multiply_add(even, square, multiply_add(odd, remainder, 1.0))
    return series * (lifted.view(I32) << 23).view(F32)


def splat(number: float) -> Value:
    """Return a vector with `number` in every lane."""
    return simd.constant([number] * LANES, F32)


def lane_sum(vector: Value) -> Value:
    lanes = vector.raw.type.count
    while lanes > 1:
        lanes //= 2
        vector = vector.pick(range(lanes)) + vector.pick(range(lanes, 2 * lanes))
    return vector.lane(0)
