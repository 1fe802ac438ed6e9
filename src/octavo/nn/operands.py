"""Finds and checks the tensors that converted layers are given."""

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError


def bias_of(layer: nn.Module, name: str = "bias") -> Tensor | None:
    """Return a layer's bias, and quickly if it is a parameter.

    It may instead be a buffer, or come from pruning, a parametrisation or FSDP.
    """
    if name in layer._parameters:
        return layer._parameters[name]
    return bias if isinstance(bias := getattr(layer, name, None), Tensor) else None


def require_dense(x: Tensor) -> None:
    if x.is_nested or x.layout != torch.strided:
        raise TensorError(
            "A converted layer takes dense tensors, not nested or sparse ones; pad or densify the input."
        )


def require_one_device(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    if x.device != weight.device or (bias is not None and bias.device != x.device):
        raise TensorError(
            f"The input is on {x.device} but the layer is on {weight.device}; move one with .to()."
        )


def require_bias_shape(weight: Tensor, bias: Tensor | None) -> None:
    if bias is not None and bias.shape != weight.shape[:1]:
        raise TensorError(
            f"The bias has shape {tuple(bias.shape)}, but the weight needs ({weight.shape[0]},)."
        )
