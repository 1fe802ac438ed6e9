"""Decides whether BF16 instructions give the same sums as a float32 GEMM.

They flush subnormal inputs and sums to zero, and they round the largest float32, which a saturated value is,
to infinity. Bounds from an operand's format and scales rule that out for most GEMMs. Only the others have
their values read.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.formats import E4M3
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.common.precision import scale_follows_gemm
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.elements import INFINITY, Floats, float_of, magnitude_bits
from octavo.kernels.cpu.launch import Kernel, TaskRange, worker_count
from octavo.kernels.cpu.simd import I32, I64, LANES, Value, Variable

_SMALLEST_NORMAL, _LARGEST = torch.finfo(torch.bfloat16).tiny, torch.finfo(torch.bfloat16).max
_SPAN = 4096


class Bounds(NamedTuple):
    """All of an operand's values are whole multiples of a power of two that is `quantum` or more."""

    quantum: float
    largest: float


def bounds_from_scales(cast: Cast, scales: Tensor | None) -> Bounds | None:
    """Return the bounds of values that include their block scales but no outer scale, if known."""
    element = cast.element
    if cast.scale == "none" or scale_follows_gemm(cast):
        low = high = 1.0
    elif cast.scale == "e4m3":
        low, high = 2.0 ** (E4M3.min_exponent - E4M3.mantissa_bits), E4M3.largest
    elif scales is None or scales.numel() == 0:
        return None
    elif cast.scale.startswith("e8m0"):
        exponents = scales.view(torch.uint8).numpy()
        low, high = 2.0 ** (int(exponents.min()) - 127), 2.0 ** (int(exponents.max()) - 127)
    else:
        factors = scales.numpy()
        low, high = float(factors.min()), float(factors.max())
    return Bounds(low * 2.0 ** (element.min_exponent - element.mantissa_bits), high * element.largest)


@Kernel
def _smallest(variant: tuple[()], assigned: TaskRange, values: Value, length: Value) -> Value:
    """Return how far the bits of the smallest non-zero magnitude lie below those of infinity.

    Workers' results are merged by their maximum, hence the distance. A finite value that BF16 would round to
    infinity counts as the smallest of all.
    """
    source, farthest = Floats(values, torch.float32), Variable(simd.constant(0, I32).splat())

    def take(index: Value, count: Value | None) -> None:
        bits = magnitude_bits(source.load(index, count))
        below = simd.where(bits > 0, simd.constant(INFINITY, I32).splat() - bits, 0)
        farthest.set(
            simd.maximum(farthest.get(), simd.where((below > 0) & (below < 1 << 16), INFINITY, below))
        )

    end = simd.minimum(assigned.last * _SPAN, length)
    for index in simd.loop(assigned.first * _SPAN, end & -LANES, LANES):
        take(index, None)
    take(end & -LANES, end % LANES)
    return simd.largest_lane(farthest.get()).to(I64)


def _quantum_of(values: Tensor) -> float:
    """Return a power of two that divides all values, or zero if BF16 instructions would misread one."""
    values = values.T if values.T.is_contiguous() else values.contiguous()
    length = values.numel()
    tasks = ceil_div(length, _SPAN)
    smallest = float_of(INFINITY - _smallest((), tasks, worker_count(tasks, length), values, length))
    return smallest * 2.0**-8 if smallest >= _SMALLEST_NORMAL else 0.0


def sums_are_exact(a: Tensor, a_bounds: Bounds | None, b: Tensor, b_bounds: Bounds | None) -> bool:
    """Whether no partial sum can be subnormal. Each is a multiple of the product of the two quanta."""
    if a.numel() == 0 or b.numel() == 0:
        return True
    known = [
        own.quantum if own and own.quantum >= _SMALLEST_NORMAL and own.largest <= _LARGEST else None
        for own in (a_bounds, b_bounds)
    ]
    return (known[0] or _quantum_of(a)) * (known[1] or _quantum_of(b)) >= _SMALLEST_NORMAL
