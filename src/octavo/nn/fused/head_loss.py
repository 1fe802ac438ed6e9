"""An output head with its cross-entropy, whose logits never exist whole."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.nn.autograd import autocast_dtype, output_dtype, refuse_second_derivative
from octavo.nn.fused.consumers import backend_for, is_plain, require_floats, runs_own_forward
from octavo.nn.inference.packed import PackedLinear
from octavo.nn.linear import LinearForward
from octavo.nn.operands import bias_of
from octavo.ops import cross_entropy as cross_entropy_ops
from octavo.ops.cross_entropy import chunk_rows
from octavo.ops.library import runs_directly

_WORTH_SELECTING = 0.75  # the share of counted tokens below which only those go through the head

_STRIP = 1 << 23  # elements


class Loss(NamedTuple):
    """The options of `torch.nn.functional.cross_entropy`."""

    reduction: str = "mean"
    ignore_index: int = -100
    smoothing: float = 0.0
    class_weights: Tensor | None = None


class _HeadLossFunction(torch.autograd.Function):
    """The summed loss. Forward computes its gradients too, and saves only those."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        target: Tensor,
        casts: tuple[Any, ...],
        options: tuple[Any, ...],
    ) -> Tensor:
        if weight is None:  # `casts` are then a packed weight's four tensors and its recipe
            losses, *grads = cross_entropy_ops.packed_head_loss(
                x, *casts[:4], bias, target, casts[4], *options, backend_for(x)
            )
        else:
            losses, *grads = cross_entropy_ops.head_loss(
                x, weight, bias, target, *casts, *options, backend_for(x)
            )
        ctx.save_for_backward((target != options[0]).any(), *grads)
        ctx.dtypes = [
            part.dtype if part is not None and wanted else None
            for part, wanted in zip((x, weight, bias), options[-1], strict=True)
        ]
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        counted, *grads = ctx.saved_tensors
        # A caller that divides by a count of zero sends infinity. As in PyTorch, it reaches no ignored row.
        g, pairs = g.where(counted, 0), zip(grads, ctx.dtypes, strict=True)
        return *(dtype and scaled_gradient(grad, g, dtype) for grad, dtype in pairs), None, None, None


def scaled_gradient(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply in the factor's type. A large head goes in strips, or its wide copies would set the peak."""
    if torch.compiler.is_compiling() or grad.numel() <= _STRIP or grad.dtype == dtype == factor.dtype:
        return (grad.to(factor.dtype) * factor).to(dtype)
    scaled, height = torch.empty_like(grad, dtype=dtype), max(1, _STRIP * len(grad) // grad.numel())
    for target, strip in zip(scaled.split(height), grad.split(height), strict=True):
        target.copy_(strip.to(factor.dtype) * factor)
    return scaled


def layer_loss(head: Any, x: Tensor, target: Tensor, loss: Loss) -> Tensor | None:
    """Return the mean or summed loss of a linear layer's logits, or None if the layer has to be called."""
    forward = type(head).forward
    if forward not in (
        nn.Linear.forward,
        LinearForward.forward,
        PackedLinear.forward,
    ) or not runs_own_forward(head):
        return None
    if forward is PackedLinear.forward:
        packed, bias = head.packed, bias_of(head)
        # The layer itself says what is wrong with an input that does not fit.
        if x.dtype == torch.float64 or x.shape[-1:] != packed.shape[1:] or not is_plain(x, *packed.parts()):
            return None
        casts = *packed.parts(), packed.static_scale(), packed.recipe_json
        _check(x, target, packed.shape[0], loss)
        return _reduced_loss(x, None, bias, target, loss, casts, autocast_dtype(x.device) or x.dtype)
    weight = head.weight
    if not is_plain(x, weight):
        return None
    if forward is nn.Linear.forward:
        return head_loss(x, weight, head.bias, target, loss)
    # Stochastic rounding must draw its bits in a real backward pass, and casts read no float64.
    if "backward_stream" in head._scaling.tensors or x.dtype == torch.float64 or x.numel() == 0:
        return None
    scaling = head._scaling_for(weight)
    scales, amax, _ = scaling.op_state("forward", head.training, x.is_meta)
    return head_loss(x, weight, head.bias, target, loss, (scales, amax, scaling.recipe_json))


def head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    loss: Loss,
    casts: tuple[Any, ...] = (None, None, None),
) -> Tensor:
    """Return the loss of x · weightᵀ + bias. `casts` are a converted head's scales, amax and recipe."""
    require_floats("linear_cross_entropy", x, weight, bias)
    if (
        x.ndim == 0
        or weight.ndim != 2
        or x.shape[-1] != weight.shape[1]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        raise TensorError(
            f"An input of shape {tuple(x.shape)} needs a weight [classes, its last axis] and a bias "
            f"[classes]; got {tuple(weight.shape)} and {None if bias is None else tuple(bias.shape)}."
        )
    if loss.reduction == "none" or loss.class_weights is not None or target.is_floating_point():
        return recomputed_loss(lambda rows: F.linear(rows, weight, bias), len(weight), x, target, loss)
    _check(x, target, len(weight), loss)
    return _reduced_loss(x, weight, bias, target, loss, casts, output_dtype(x, weight))


def _reduced_loss(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    target: Tensor,
    loss: Loss,
    casts: tuple[Any, ...],
    dtype: torch.dtype,
) -> Tensor:
    wanted = [
        torch.is_grad_enabled() and part is not None and part.requires_grad for part in (x, weight, bias)
    ]
    options = (loss.ignore_index, float(loss.smoothing), dtype, wanted)
    rows, classes = x.reshape(target.numel(), x.shape[-1]), target.flatten()
    # In chats most tokens do not count. A GPU would have to wait to learn which, and a converted head's
    # scales would change without them.
    if x.is_cpu and runs_directly(x) and (weight is None or casts[2] is None):
        counted = (classes != loss.ignore_index).nonzero()[:, 0]
        if 0 < len(counted) < _WORTH_SELECTING * len(classes):
            rows, classes = rows[counted], classes[counted]
    total = _HeadLossFunction.apply(rows, weight, bias, classes, casts, options)
    return total if loss.reduction == "sum" else _mean(total, (target != loss.ignore_index).sum())


def recomputed_loss(
    head: Callable[[Tensor], Tensor], classes: int, x: Tensor, target: Tensor, loss: Loss
) -> Tensor:
    """Return the loss for any head and any options. Backward runs the head again, a chunk at a time."""
    _check(x, target, classes, loss)
    soft = target.is_floating_point()
    targets = target.reshape(-1, classes) if soft else target.flatten()
    rows = x.reshape(len(targets), x.shape[-1])

    def losses(chunk: Tensor, own: Tensor) -> Tensor:
        logits = head(chunk)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        return F.cross_entropy(
            logits.to(dtype),
            own,
            None if loss.class_weights is None else loss.class_weights.to(dtype),
            ignore_index=loss.ignore_index,
            reduction="none",
            label_smoothing=loss.smoothing,
        )

    step = chunk_rows(len(rows), classes, x.shape[-1])
    pairs = zip(rows.split(step), targets.split(step), strict=True)
    each = torch.cat([checkpoint(losses, *pair, use_reentrant=False) for pair in pairs])
    if loss.reduction != "mean":
        return each.sum() if loss.reduction == "sum" else each.view(x.shape[:-1])
    if soft:
        return each.mean()
    counted = targets != loss.ignore_index
    weights = counted if loss.class_weights is None else loss.class_weights[targets * counted] * counted
    return _mean(each.sum(), weights.sum(dtype=each.dtype))


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """Divide by the count. As in PyTorch, a mean over nothing is NaN, and its gradients are zero."""
    return torch.where(count > 0, total / torch.where(count > 0, count, 1), torch.nan)


def _check(x: Tensor, target: Tensor, classes: int, loss: Loss) -> None:
    require_choice("reduction", loss.reduction, ("mean", "sum", "none"))
    if not 0 <= loss.smoothing <= 1:
        raise UsageError(f"label_smoothing lies from 0 to 1, not at {loss.smoothing!r}.")
    soft = target.is_floating_point()
    needed = (*x.shape[:-1], classes) if soft else tuple(x.shape[:-1])
    if (
        tuple(target.shape) != needed
        or not (soft or target.dtype == torch.int64)
        or target.device != x.device
    ):
        raise TensorError(
            f"The target must be int64 classes of shape {tuple(x.shape[:-1])}, or probabilities, "
            f"on {x.device}; got {target.dtype} of shape {tuple(target.shape)} on {target.device}."
        )
    # A device is not made to wait for this; there a stray class gives a NaN loss.
    if not soft and target.is_cpu and not torch.compiler.is_compiling():
        stray = target[((target < 0) | (target >= classes)) & (target != loss.ignore_index)]
        if len(stray):
            raise TensorError(
                f"The target {int(stray[0])} is not one of the {classes} classes, "
                f"nor the ignore_index {loss.ignore_index}."
            )
