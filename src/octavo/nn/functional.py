"""The fused ops as functions, with PyTorch's signatures where it has one. They save exact activations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import TensorError, UsageError
from octavo.nn.fused.activation import activate
from octavo.nn.fused.attention import Attending, attend
from octavo.nn.fused.consumers import Feeding, require_floats
from octavo.nn.fused.head_loss import Loss, head_loss
from octavo.nn.fused.norm import NormKind, normalise
from octavo.nn.fused.softmax import check_mask
from octavo.nn.fused.softmax import softmax as softmax_of_rows

__all__ = [
    "activation",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "swiglu",
]


def _shape(normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    zero_centered: bool = False,
) -> Any:
    """With a `residual`, gives the norm of the sum and the sum. A `zero_centered` weight has one added."""
    kind = NormKind(_shape(normalized_shape), eps, True, zero_centered)
    both = normalise(input, residual, weight, bias, kind, Feeding())
    return both[0] if residual is None else both


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    zero_centered: bool = False,
) -> Any:
    """As `layer_norm`, with no mean and no bias."""
    kind = NormKind(_shape(normalized_shape), eps, False, zero_centered)
    both = normalise(input, residual, weight, None, kind, Feeding())
    return both[0] if residual is None else both


def softmax(
    input: Tensor,
    dim: int | None = -1,
    _stacklevel: int = 3,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """The softmax of `input * scale` under a mask. A row that is hidden whole gives zeros.

    A bool `mask` is True where an entry counts; a float one is added. `is_causal` hides what lies above the
    diagonal of the last two axes.
    """
    require_floats("softmax", input)
    axes, dim = max(input.ndim, 1), -1 if dim is None else dim
    if not -axes <= dim < axes:
        raise TensorError(f"A tensor of shape {tuple(input.shape)} has no axis {dim}.")
    if dtype is None:
        widened = input.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.promote_types(input.dtype, torch.float32) if widened else input.dtype
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise TensorError(f"softmax gives float16, bfloat16, float32 or float64, not {dtype}.")
    if dim % axes == axes - 1:
        return softmax_of_rows(input, mask, scale, is_causal, dtype)
    if is_causal:
        raise UsageError("is_causal needs the softmax to run over the last axis; pass dim=-1.")
    check_mask(mask, input.shape, input.device)
    mask = None if mask is None else mask.expand(input.shape).movedim(dim, -1)
    return softmax_of_rows(input.movedim(dim, -1), mask, scale, False, dtype).movedim(-1, dim)


def activation(input: Tensor, name: str, up: Tensor | None = None, *, bias: Tensor | None = None) -> Tensor:
    """The named activation of `input + bias`.

    A gated one multiplies it by `up`, or with no `up` by the second half of the last axis. Its `bias` is the
    gate's followed by the other's.
    """
    return activate(input, up, bias, name, Feeding())


def swiglu(input: Tensor, up: Tensor | None = None, *, bias: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, as `activation` takes them."""
    return activate(input, up, bias, "swiglu", Feeding())


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of a linear layer's output, a chunk at a time. `input` is [..., features]."""
    loss = Loss(reduction, -100 if ignore_index is None else ignore_index, label_smoothing, weight)
    return head_loss(input, linear_weight, linear_bias, target, loss)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    fp8: bool = False,
) -> Tensor:
    """PyTorch's, on [batch, heads, tokens, width]. With `fp8`, both products take E4M3 operands."""
    if query.ndim == key.ndim == 4 and key.shape[1] not in (1, query.shape[1]) and not enable_gqa:
        raise TensorError(
            f"There are {query.shape[1]} query heads and {key.shape[1]} key heads; pass enable_gqa=True."
        )
    return attend(query, key, value, attn_mask, Attending(scale, is_causal, dropout_p, fp8))[0]
