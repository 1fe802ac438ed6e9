"""The definition of a weight's stand-in: made from its codes, it casts to those codes and scales again."""

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.kernels.reference.elements import decode, unpack
from octavo.kernels.reference.quantize import spread


def fill(out: Tensor, codes: Tensor, blocks: Tensor, cast: Cast) -> None:
    """`blocks` is [3, blocks down, blocks across]: a code's unit, the block's largest code, and its amax.

    The largest code becomes the amax itself, so that a cast finds the same scale. No other value comes near
    enough to a neighbouring code to round to it.
    """
    unit, top, amax = (spread(each, cast, out.shape, 1) for each in blocks)
    values = decode(unpack(codes[: len(out)], cast.element.bits, out.shape[1]), cast.element)
    out.data.copy_(torch.where(values.abs() < top, values * unit, amax.copysign(values)))
