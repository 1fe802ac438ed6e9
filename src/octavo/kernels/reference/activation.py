"""The definition of the activations: y = f(x + bias), or y = f(gate + bias) · (up + bias).

Inputs and y are [rows, cols]. All arithmetic is float32, and y is rounded once, when it is stored.
"""

import math

import torch
from torch import Tensor

from octavo.core.operand_plan import codes_spec
from octavo.kernels.common import fused
from octavo.kernels.common.fused import Activation, ActivationResult, ConsumerCast, halves, wide
from octavo.kernels.common.operands import CastState, Quantized
from octavo.kernels.reference.dequantize import dequantize
from octavo.kernels.reference.quantize import quantize


def value_and_derivative(x: Tensor, function: str) -> tuple[Tensor, Tensor]:
    """Return f(x) and f'(x). GELU and SiLU are x · cdf(x), for the normal or the logistic CDF."""
    if function == "relu":
        return x.relu(), (x > 0).to(x.dtype)
    if function == "srelu":
        return x.relu().square(), 2 * x.relu()
    if function == "gelu":
        cdf = torch.erfc(x * -math.sqrt(0.5)) / 2
        return x * cdf, cdf + x * (x.square() / -2).exp() / math.sqrt(2 * math.pi)
    inner, inner_derivative = x, torch.ones_like(x)
    if function == "gelu_tanh":
        inner = fused.GELU_TANH_SLOPE * x * (1 + fused.GELU_TANH_CUBIC * x.square())
        inner_derivative = fused.GELU_TANH_SLOPE * (1 + 3 * fused.GELU_TANH_CUBIC * x.square())
    cdf = inner.sigmoid()
    return x * cdf, cdf + x * (cdf * (1 - cdf)) * inner_derivative


def _inputs(x: Tensor, up: Tensor | None, bias: Tensor | None, gated: bool) -> list[Tensor]:
    parts = [wide(part) for part in halves(x, up, gated) if part is not None]
    if bias is None:
        return parts
    return [part + own for part, own in zip(parts, bias.view(len(parts), parts[0].shape[1]), strict=True)]


def forward(
    x: Tensor, up: Tensor | None, bias: Tensor | None, kind: Activation, _: ConsumerCast | None
) -> ActivationResult:
    parts = _inputs(x, up, bias, kind.gated)
    y, _derivative = value_and_derivative(parts[0], kind.function)
    y = (y * parts[1] if kind.gated else y).to(x.dtype)
    if not kind.save_fp8:
        return ActivationResult(y, None, None)
    saved = quantize(torch.cat(parts).float(), codes_spec(fused.SAVED_CAST, 1), CastState())
    assert saved.scales is not None
    codes, scales = (part.unflatten(0, (len(parts), len(x))) for part in (saved.codes, saved.scales))
    return ActivationResult(y, codes, scales)


def backward(
    g: Tensor, first: Tensor, second: Tensor | None, bias: Tensor | None, kind: Activation, packed: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the inputs' gradients. `first` and `second` are the saved codes and scales, or the inputs."""
    if kind.save_fp8:
        assert second is not None
        codes = first.flatten(0, 1)
        saved = Quantized(codes, second.flatten(0, 1), None, fused.SAVED_CAST, tuple(codes.shape), 1)
        parts = list(dequantize(saved).view(first.shape))
    else:
        parts = _inputs(first, second, bias, kind.gated)
    value, derivative = value_and_derivative(parts[0], kind.function)
    if not kind.gated:
        return (wide(g) * derivative).to(g.dtype), None
    grad_gate, grad_up = (wide(g) * parts[1] * derivative).to(g.dtype), (wide(g) * value).to(g.dtype)
    return (torch.cat([grad_gate, grad_up], 1), None) if packed else (grad_gate, grad_up)
