"""LayerNorm and RMSNorm over rows: y = (x + residual − mean) / deviation · weight + bias.

The sum is rounded to the input's type, since it is an output too. The rest is float32 until y is stored.
"""

import torch
from torch import Tensor

from octavo.core.formats import E4M3
from octavo.kernels.common.fused import ConsumerCast, Norm, Normed, normalised_scale, wide


def _gain(weight: Tensor | None, norm: Norm) -> Tensor | float:
    return 1.0 if weight is None else wide(weight) + norm.zero_centred


def _normalised(x: Tensor, moments: Tensor) -> Tensor:
    rough, rest, inverse = moments.split(1, 1)
    return (wide(x) - rough - rest) * inverse


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    _: ConsumerCast | None,
) -> Normed:
    total = None if residual is None else x + residual
    values = wide(x if total is None else total)
    # One float32 cannot hold a mean of 10,000 as finely as a spread of 1 needs it, so two do.
    rough = rest = values.new_zeros((len(x), 1))
    if norm.centred:
        rough = values.mean(1, keepdim=True)
        rest = (values - rough).mean(1, keepdim=True)
    variance = (values - rough - rest).square().mean(1, keepdim=True)
    moments = torch.cat([rough, rest, (variance + norm.eps).rsqrt()], 1)
    normalised = _normalised(values, moments)
    y = normalised * _gain(weight, norm)
    saved = None
    if norm.compact:
        scaled = (normalised * normalised_scale(x.shape[1])).clamp(-E4M3.largest, E4M3.largest)
        saved = scaled.to(torch.float8_e4m3fn).view(torch.uint8)
    return Normed((y if bias is None else y + bias).to(norm.dtype), total, moments, saved)


def backward(
    g: Tensor, g_total: Tensor | None, kept: Tensor, moments: Tensor, weight: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and [2, width] with the weight's and the bias's."""
    if norm.compact:
        normalised = kept.view(torch.float8_e4m3fn).to(moments.dtype) / normalised_scale(g.shape[1])
    else:
        normalised = _normalised(kept, moments)
    g = g.to(moments.dtype)
    pull = g * _gain(weight, norm)
    grad = pull - normalised * (pull * normalised).mean(1, keepdim=True)
    if norm.centred:
        grad = grad - pull.mean(1, keepdim=True)
    grad = grad * moments[:, 2:]
    sums = torch.stack([(g * normalised).sum(0), g.sum(0)])
    return (grad if g_total is None else grad + g_total).to(norm.dtype), sums
