"""FP8 attention on a CPU: float32 GEMMs of the rounded values, around the fused softmax."""

import functools

import torch
from torch import Tensor

from octavo.kernels.cpu import softmax
from octavo.kernels.cpu.dequantize import dequantize
from octavo.kernels.reference import attention as definition


def _rounded_weights(scores: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    return softmax.forward(scores, mask, scale, causal, torch.float32, rounded=True)


forward = functools.partial(definition.forward, decode=dequantize, weigh=_rounded_weights)
