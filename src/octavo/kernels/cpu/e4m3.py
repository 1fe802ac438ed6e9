"""E4M3 by way of float16, whose fields line up with E4M3's once a value is scaled by 2^-8.

Sixteen float16 values fill one AVX2 register, so these functions give the codes and values of `elements.py`
in about half the instructions.
"""

import functools
from typing import Any

import torch

from octavo.core.formats import E4M3
from octavo.kernels.cpu import elements, simd
from octavo.kernels.cpu.simd import F16, F32, I8, I16, I32, Value

_STICKY = 0x1FFFF  # what lies below the six mantissa bits that float16 holds of any E4M3 neighbourhood


@functools.cache
def has_float16() -> bool:
    features: Any = torch.cpu.get_capabilities()
    return bool(features.get("f16c")) or features.get("architecture") in ("arm64", "aarch64")


def _with_sign(magnitude: Value, half: Value) -> Value:
    return (magnitude | ((half >> 8) & 0x80)).to(I8)


def rounded_codes(x: Value, multiplier: Value) -> Value:
    """Return the codes of `x * multiplier`, where the multiplier is a power of two that brings x in range."""
    if not has_float16():
        return elements.round_to(x * multiplier, E4M3)[0].to(I8)
    bits = (x * (multiplier * 2.0**-8)).view(I32)
    # Any lower bit sets the last one kept, so that rounding twice gives what rounding once would.
    half = ((bits | ((bits & _STICKY) + _STICKY)) & ~_STICKY).view(F32).to(F16).view(I16)
    return _with_sign(((half + (((half >> 7) & 1) + 0x3F)) >> 7) & 0x7F, half)


def exact_codes(values: Value) -> Value:
    """Return the codes of values that E4M3 holds exactly, or of NaN."""
    half = (values * 2.0**-8).to(F16).view(I16)
    return _with_sign(simd.minimum((half >> 7) & 0xFF, 0x7F), half)


def finite_values(codes: Value, scale: Value) -> Value:
    """Return `codes` times a power of two. A NaN code reads as a number, so its scale must be NaN."""
    if not has_float16():
        return elements.decode(codes, E4M3) * scale
    half = (codes.to(I16, signed=True) << 7) & ~0x4000
    return half.view(F16).to(F32) * 2.0**8 * scale
