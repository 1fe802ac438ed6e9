"""The Hadamard rotation, which spreads an outlier over its 16 neighbours."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.kernels.operands import ROTATION_SIGNS, ROTATION_SIZE


@functools.cache
def _quarter_signs(device: torch.device) -> Tensor:
    return torch.tensor(ROTATION_SIGNS, dtype=torch.float32, device=device)[:, None] / 4


def rotate(x: Tensor, axis: int) -> Tensor:
    """Multiply each run of 16 along `axis`, zero-padded, by `diag(signs) · H / 4` on the right.

    Butterflies fix the order of the sums, so that other back ends can give the same bits.
    """
    if axis == 1:
        return rotate(x.T, 0).T.contiguous()
    padded = pad(x.float(), (0, 0, 0, -len(x) % ROTATION_SIZE))
    rows, cols = padded.shape
    mixed = padded.reshape(rows // ROTATION_SIZE, ROTATION_SIZE, cols) * _quarter_signs(x.device)
    for distance in (1, 2, 4, 8):
        low, high = mixed.reshape(rows // (2 * distance), 2, distance, cols).unbind(1)
        mixed = torch.stack((low + high, low - high), dim=1)
    return mixed.reshape(rows, cols)
