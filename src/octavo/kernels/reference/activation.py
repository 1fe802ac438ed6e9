"""y = f(x + bias), or f(gate + bias) · (up + bias): float32 until y is stored."""

import math

import torch
from torch import Tensor

from octavo.core.operand_plan import codes_spec
from octavo.kernels.common.fused import (
    GELU_TANH_CUBIC,
    GELU_TANH_SLOPE,
    SAVED_CAST,
    Activated,
    Activation,
    ConsumerCast,
    halves,
    wide,
)
from octavo.kernels.common.operands import CastState, Quantized
from octavo.kernels.reference.dequantize import dequantize
from octavo.kernels.reference.quantize import quantize


def value_and_slope(x: Tensor, function: str) -> tuple[Tensor, Tensor]:
    if function == "relu":
        return x.relu(), (x > 0).to(x.dtype)
    if function == "srelu":
        return x.relu().square(), 2 * x.relu()
    if function == "gelu":
        share = torch.erfc(x * -math.sqrt(0.5)) / 2
        return x * share, share + x * (x.square() / -2).exp() / math.sqrt(2 * math.pi)
    inner, inner_slope = x, torch.ones_like(x)
    if function == "gelu_tanh":
        inner = GELU_TANH_SLOPE * x * (1 + GELU_TANH_CUBIC * x.square())
        inner_slope = GELU_TANH_SLOPE * (1 + 3 * GELU_TANH_CUBIC * x.square())
    share = inner.sigmoid()
    return x * share, share + x * (share * (1 - share)) * inner_slope


def _inputs(x: Tensor, up: Tensor | None, bias: Tensor | None, gated: bool) -> list[Tensor]:
    parts = [wide(part) for part in halves(x, up, gated) if part is not None]
    if bias is None:
        return parts
    return [part + own for part, own in zip(parts, bias.view(len(parts), parts[0].shape[1]), strict=True)]


def forward(
    x: Tensor, up: Tensor | None, bias: Tensor | None, how: Activation, _: ConsumerCast | None
) -> Activated:
    parts = _inputs(x, up, bias, how.gated)
    y, _slope = value_and_slope(parts[0], how.function)
    y = (y * parts[1] if how.gated else y).to(x.dtype)
    if not how.compact:
        return Activated(y, None, None)
    saved = quantize(torch.cat(parts).float(), codes_spec(SAVED_CAST, 1), CastState())
    assert saved.scales is not None
    codes, scales = (part.unflatten(0, (len(parts), len(x))) for part in (saved.codes, saved.scales))
    return Activated(y, codes, scales)


def backward(
    g: Tensor, first: Tensor, second: Tensor | None, bias: Tensor | None, how: Activation, packed: bool
) -> tuple[Tensor, Tensor | None]:
    """`first` and `second` are the saved codes and scales, or else the inputs."""
    if how.compact:
        assert second is not None
        codes = first.flatten(0, 1)
        saved = Quantized(codes, second.flatten(0, 1), None, SAVED_CAST, tuple(codes.shape), 1)
        parts = list(dequantize(saved).view(first.shape))
    else:
        parts = _inputs(first, second, bias, how.gated)
    value, slope = value_and_slope(parts[0], how.function)
    if not how.gated:
        return (wide(g) * slope).to(g.dtype), None
    grad_gate, grad_up = (wide(g) * parts[1] * slope).to(g.dtype), (wide(g) * value).to(g.dtype)
    return (torch.cat([grad_gate, grad_up], 1), None) if packed else (grad_gate, grad_up)
