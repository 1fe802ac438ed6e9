"""The definition of the element formats: values to codes and back, and codes to packed bytes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.core.formats import Format
from octavo.kernels.common.random_bits import RANDOM_BITS


def power_of_two(exponent: Tensor) -> Tensor:
    """Return exactly `2**exponent`, for int32 exponents from -126 to 127."""
    return ((exponent + 127) << 23).view(torch.float32)


def exponent_of(magnitude: Tensor) -> Tensor:
    """Return `floor(log2(magnitude))`, or -127 for zero and subnormals."""
    return (magnitude.view(torch.int32) >> 23) - 127


def encode(values: Tensor, element: Format, random: Tensor | None = None) -> Tensor:
    """Round float32 values to one uint8 code each.

    Ties go to even, or `random` decides between the two neighbours. Zero keeps its sign, large values
    saturate, and NaN gives the format's NaN, or zero where it has none.
    """
    magnitude = values.abs().nan_to_num(nan=0.0).clamp(max=element.largest)
    exponent = exponent_of(magnitude).clamp(min=element.min_exponent)
    # The magnitude in units of the format's spacing at its exponent. Rounding this rounds the value.
    steps = magnitude * power_of_two(element.mantissa_bits - exponent)
    if random is None:
        count = steps.round().int()
    else:
        count = ((steps * 2.0**RANDOM_BITS).int() + random.int()) >> RANDOM_BITS
    # A count that rounds up to the next power of two carries into the exponent field by itself.
    code = ((exponent - element.min_exponent) << element.mantissa_bits) + count
    signed = -code & 0xFF if element.is_integer else code | (1 << (element.bits - 1))
    code = torch.where(values.signbit(), signed, code)
    return torch.where(values.isnan(), element.nan_code or 0, code).to(torch.uint8)


def _value_of_each_code(element: Format, device: torch.device) -> Tensor:
    code = torch.arange(1 << element.bits, dtype=torch.int32, device=device)
    negative, magnitude = code >> (element.bits - 1), code & ((1 << (element.bits - 1)) - 1)
    if element.is_integer:
        return (code - 256 * negative).float()
    binade = ((magnitude >> element.mantissa_bits) - 1).clamp(min=0)
    steps = magnitude - (binade << element.mantissa_bits)
    value = steps * power_of_two(binade + element.min_exponent - element.mantissa_bits)
    return torch.where(value > element.largest, math.nan, value * (1 - 2 * negative))


def decode(codes: Tensor, element: Format) -> Tensor:
    return _value_of_each_code(element, codes.device)[codes.view(torch.uint8).int()]


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack rows of uint8 codes into little-endian bit strings, padded with zero codes to whole groups."""
    return _regroup(codes, bits, 8)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    return _regroup(packed.view(torch.uint8), 8, bits)[:, :count]


def _regroup(fields: Tensor, old_bits: int, new_bits: int) -> Tensor:
    if old_bits == new_bits:
        return fields
    word_bits = math.lcm(old_bits, new_bits)
    group = word_bits // old_bits
    fields = pad(fields, (0, -fields.shape[1] % group)).int()
    grouped = fields.unflatten(1, (fields.shape[1] // group, group))
    old_shifts, new_shifts = (
        torch.arange(0, word_bits, bits, dtype=torch.int32, device=fields.device)
        for bits in (old_bits, new_bits)
    )
    words = (grouped << old_shifts).sum(-1, keepdim=True, dtype=torch.int32)
    return ((words >> new_shifts) & ((1 << new_bits) - 1)).flatten(1).to(torch.uint8)
