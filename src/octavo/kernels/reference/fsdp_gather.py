"""The definition of a gathered weight, which FSDP2's low-precision all-gather builds from received codes.

Casting it gives the very codes and scales that were sent, so a layer can treat it as its weight.
"""

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.kernels.reference.elements import decode, unpack
from octavo.kernels.reference.quantize import spread


def fill(out: Tensor, codes: Tensor, blocks: Tensor, cast: Cast) -> None:
    """Write the gathered weight into `out`.

    `blocks` is [3, blocks down, blocks across]: each block's scale, largest code and amax. The largest code
    becomes the amax itself, so that a cast finds the same scale. Every other value is its code times the
    scale.
    """
    unit, largest_code, amax = (spread(each, cast, out.shape, 1) for each in blocks)
    values = decode(unpack(codes[: len(out)], cast.element.bits, out.shape[1]), cast.element)
    out.data.copy_(torch.where(values.abs() < largest_code, values * unit, amax.copysign(values)))
