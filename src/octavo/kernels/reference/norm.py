"""The definition of LayerNorm and RMSNorm, over the rows of [rows, cols].

    x_hat = (x + residual − mean) · rstd
    y = x_hat · weight + bias

RMSNorm takes the mean to be zero. `x + residual` is rounded to the input's type, since it is an output too.
Everything else is float32 until y is stored.
"""

import torch
from torch import Tensor

from octavo.core.formats import E4M3
from octavo.kernels.common.fused import ConsumerCast, Norm, NormResult, normalised_scale, wide


def _gain(weight: Tensor | None, norm: Norm) -> Tensor | float:
    return 1.0 if weight is None else wide(weight) + norm.zero_centred


def _normalised(x: Tensor, moments: Tensor) -> Tensor:
    mean_high, mean_low, rstd = moments.split(1, 1)
    return (wide(x) - mean_high - mean_low) * rstd


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: Norm,
    _: ConsumerCast | None,
) -> NormResult:
    total = None if residual is None else x + residual
    values = wide(x if total is None else total)
    # One float32 cannot hold a mean of 10,000 as finely as a spread of 1 needs, so the mean has two parts.
    mean_high = mean_low = values.new_zeros((len(x), 1))
    if norm.centred:
        mean_high = values.mean(1, keepdim=True)
        mean_low = (values - mean_high).mean(1, keepdim=True)
    variance = (values - mean_high - mean_low).square().mean(1, keepdim=True)
    moments = torch.cat([mean_high, mean_low, (variance + norm.eps).rsqrt()], 1)
    normalised = _normalised(values, moments)
    y = normalised * _gain(weight, norm)
    saved = None
    if norm.save_fp8:
        scaled = (normalised * normalised_scale(x.shape[1])).clamp(-E4M3.largest, E4M3.largest)
        saved = scaled.to(torch.float8_e4m3fn).view(torch.uint8)
    return NormResult((y if bias is None else y + bias).to(norm.dtype), total, moments, saved)


def backward(
    g: Tensor, g_total: Tensor | None, saved_input: Tensor, moments: Tensor, weight: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    """Return the input's gradient, and [2, cols] with the weight's and the bias's.

        g_hat = g · weight
        grad = (g_hat − x_hat · mean(g_hat · x_hat) − mean(g_hat)) · rstd + g_total

    RMSNorm has no mean(g_hat). `g_total` is the gradient of `x + residual` as an output. `saved_input` is
    that sum, or x_hat in E4M3.
    """
    if norm.save_fp8:
        normalised = saved_input.view(torch.float8_e4m3fn).to(moments.dtype) / normalised_scale(g.shape[1])
    else:
        normalised = _normalised(saved_input, moments)
    g = g.to(moments.dtype)
    g_hat = g * _gain(weight, norm)
    grad = g_hat - normalised * (g_hat * normalised).mean(1, keepdim=True)
    if norm.centred:
        grad = grad - g_hat.mean(1, keepdim=True)
    grad = grad * moments[:, 2:]
    sums = torch.stack([(g * normalised).sum(0), g.sum(0)])
    return (grad if g_total is None else grad + g_total).to(norm.dtype), sums
