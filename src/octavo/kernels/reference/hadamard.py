"""The definition of the Hadamard transform, which spreads an outlier over its 16 neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.kernels.common.operands import FLOAT32_MAX, HADAMARD_SIZE, NEGATIVE_SIGN_BITS


def hadamard(x: Tensor, axis: int) -> Tensor:
    """Multiply each run of 16 along `axis`, zero-padded, by `diag(signs) · H / 4` on the right.

    Butterflies fix the order of the sums, so that other back ends can give the same bits.
    """
    if axis == 1:
        return hadamard(x.T, 0).T.contiguous()
    padded = pad(x.float(), (0, 0, 0, -len(x) % HADAMARD_SIZE))
    rows, cols = padded.shape
    negative = (NEGATIVE_SIGN_BITS >> torch.arange(HADAMARD_SIZE, device=x.device)[:, None]) & 1
    # Sixteenths cannot overflow in a sum of sixteen.
    mixed = padded.reshape(rows // HADAMARD_SIZE, HADAMARD_SIZE, cols) * (1 - 2 * negative).float().div(16)
    for distance in (1, 2, 4, 8):
        low, high = mixed.reshape(rows // (2 * distance), 2, distance, cols).unbind(1)
        mixed = torch.stack((low + high, low - high), dim=1)
    # Finite sums saturate, and the second term makes the others NaN.
    return ((mixed * 4).clamp(-FLOAT32_MAX, FLOAT32_MAX) + mixed * 0).reshape(rows, cols)
