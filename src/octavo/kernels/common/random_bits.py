"""The random bits of stochastic rounding.

They are a hash of the RNG state and the element's index, so every back end and tile size draws the same.
"""

from typing import TypeVar

from torch import Tensor

RANDOM_BITS = 23
INDEX_STEP = 0x9E3779B1
MIX_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)  # Chris Wellons's lowbias32
MASK32 = 0xFFFFFFFF

Bits = TypeVar("Bits", int, Tensor)


def mix(bits: Bits) -> Bits:
    """Scramble 32 bits that are held in a wider integer."""
    bits = bits & MASK32
    bits = ((bits ^ (bits >> 16)) * MIX_MULTIPLIERS[0]) & MASK32
    bits = ((bits ^ (bits >> 15)) * MIX_MULTIPLIERS[1]) & MASK32
    return bits ^ (bits >> 16)


def operand_key(salt: int, rank: int) -> int:
    return mix(rank * 8 + salt + 1)


def rng_key(seed: Bits, counter: Bits, salt: int, rank: int) -> Bits:
    """Return the key for one cast. `salt` differs for each operand, and `rank` for each process."""
    return mix(seed + mix(counter + operand_key(salt, rank)))


def random_bits(index: Tensor, key: Tensor) -> Tensor:
    return mix((index & MASK32) * INDEX_STEP + key) >> (32 - RANDOM_BITS)
