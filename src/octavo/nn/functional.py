"""The fused ops as functions, with PyTorch's signatures where it has one.

They save their inputs for backward unrounded, and have no second derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import TensorError, UsageError
from octavo.nn.fused.activation import activate
from octavo.nn.fused.attention import AttentionOptions, attend
from octavo.nn.fused.consumers import Consumers, require_floats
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
    """Compute `torch.nn.functional.layer_norm` in one pass, with an optional residual add.

    Args:
        input: A floating-point tensor whose last axes are `normalized_shape`.
        normalized_shape: The axes to normalise over.
        weight: The gain, or None.
        bias: The shift, or None.
        eps: Added to the variance.
        residual: Added to `input` before the norm, in the same pass.
        zero_centered: Whether the gain is `1 + weight`.

    Returns:
        The normalised tensor or, with a `residual`, the pair of that and `input + residual`.

    Raises:
        OctavoError: If a tensor has the wrong shape, type or device.
    """
    kind = NormKind(_shape(normalized_shape), eps, True, zero_centered)
    both = normalise(input, residual, weight, bias, kind, Consumers())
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
    """Compute `torch.nn.functional.rms_norm` in one pass, with an optional residual add.

    Args:
        input: A floating-point tensor whose last axes are `normalized_shape`.
        normalized_shape: The axes to normalise over.
        weight: The gain, or None.
        eps: Added to the mean square. None means the epsilon of float32, or of float64 for such an input.
        residual: Added to `input` before the norm, in the same pass.
        zero_centered: Whether the gain is `1 + weight`.

    Returns:
        The normalised tensor or, with a `residual`, the pair of that and `input + residual`.

    Raises:
        OctavoError: If a tensor has the wrong shape, type or device.
    """
    kind = NormKind(_shape(normalized_shape), eps, False, zero_centered)
    both = normalise(input, residual, weight, None, kind, Consumers())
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
    """Compute the softmax of `input * scale` under a mask, in one pass. A row that is all hidden gives zeros.

    Args:
        input: A floating-point tensor.
        dim: The axis to normalise. None means the last.
        _stacklevel: Unused. It is here to match PyTorch's signature.
        dtype: The result's type. By default it is the input's, or float32 under CUDA autocast.
        scale: Multiplies the input.
        mask: Broadcasts to the input. A bool mask is True where an entry counts, and a float mask is added.
        is_causal: Whether to hide what lies above the diagonal of the last two axes.

    Returns:
        The probabilities, in the shape of `input`.

    Raises:
        OctavoError: If a shape, type or device is wrong, or `is_causal` comes with another axis than the
            last.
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
    """Compute an activation of `input + bias` in one pass.

    Args:
        input: A floating-point tensor. For a gated activation it is the gate or, with no `up`, the gate
            followed by `up` along the last axis.
        name: "gelu", "gelu_tanh", "relu", "srelu" or "silu", or the gated "swiglu", "geglu", "geglu_tanh",
            "reglu" or "sreglu".
        up: What a gated activation multiplies by, in the shape of `input`.
        bias: A vector to add first. For a gated activation it is the gate's followed by that of `up`.

    Returns:
        `f(input + bias)`, or `f(gate + bias) * (up + bias)`.

    Raises:
        OctavoError: If the name is unknown, or a tensor has the wrong shape, type or device.
    """
    return activate(input, up, bias, name, Consumers())


def swiglu(input: Tensor, up: Tensor | None = None, *, bias: Tensor | None = None) -> Tensor:
    """Compute `silu(gate) * up` in one pass.

    Args:
        input: The gate or, with no `up`, the gate followed by `up` along the last axis.
        up: What the gate multiplies, in the shape of `input`.
        bias: A vector to add first: the gate's followed by that of `up`.

    Returns:
        A tensor in the shape of the gate.

    Raises:
        OctavoError: If a tensor has the wrong shape, type or device.
    """
    return activate(input, up, bias, "swiglu", Consumers())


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
    """Compute the cross-entropy of a linear layer's output in chunks, so that the logits never exist whole.

    Args:
        input: The hidden states, [..., features].
        linear_weight: The output head's weight, [classes, features].
        target: The int64 class of each position, or probabilities of shape [..., classes].
        linear_bias: The output head's bias, [classes].
        weight: A weight for each class.
        reduction: "mean", "sum" or "none".
        ignore_index: A target that adds nothing to the loss. None means -100.
        label_smoothing: The share of the target that is spread over all classes, from 0 to 1.

    Returns:
        The loss, in float32 or wider: one number, or one for each position if `reduction` is "none".

    Raises:
        OctavoError: If a shape, type, device or option is wrong, or on a CPU if a target is out of range. On
            a GPU such a target gives NaN.
    """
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
    """Compute PyTorch's function of this name, optionally in FP8.

    Args:
        query: A tensor of shape [batch, heads, queries, width].
        key: A tensor of shape [batch, key heads, keys, width].
        value: A tensor of shape [batch, key heads, keys, value width].
        attn_mask: Broadcasts to [batch, heads, queries, keys]. A bool mask is True where a query may attend,
            and a float mask is added to the scores.
        dropout_p: The dropout probability of the attention weights.
        is_causal: Whether to hide later keys. It may come with a mask.
        scale: Multiplies the scores. By default it is 1 / √width.
        enable_gqa: Whether there may be fewer key heads than query heads.
        fp8: Whether both GEMMs take E4M3 operands.

    Returns:
        A tensor of shape [batch, heads, queries, value width].

    Raises:
        OctavoError: If a shape, type, device or option is wrong.
    """
    if query.ndim == key.ndim == 4 and key.shape[1] not in (1, query.shape[1]) and not enable_gqa:
        raise TensorError(
            f"There are {query.shape[1]} query heads and {key.shape[1]} key heads; pass enable_gqa=True."
        )
    return attend(query, key, value, attn_mask, AttentionOptions(scale, is_causal, dropout_p, fp8))[0]
