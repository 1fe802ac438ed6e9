"""The autograd function of a linear layer."""

from typing import Any

import torch
from torch import Tensor

import octavo.ops.linear  # noqa: F401  (registers the ops)
from octavo.core.errors import OctavoError, TensorError
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.input_codes import is_already_saved, take_codes
from octavo.nn.operands import require_dense, require_one_device
from octavo.nn.scaling import Scaling
from octavo.nn.shards import is_dtensor
from octavo.nn.tensor_parallel import sharded_linear

LAYER_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _LinearFunction(torch.autograd.Function):
    """Saves the input's codes and the weight itself, which backward casts again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scaling: Scaling,
        dtype: torch.dtype,
        training: bool,
        needs_grad: tuple[bool, bool],
        caster_amax: Tensor | None,
        codes: tuple[Tensor, ...] | None,
        keeps_codes: bool,
    ) -> Tensor:
        # Backward may run after `with octavo.backend(...)` has ended.
        ctx.backend = backend_name(x.device)
        state, how = scaling.forward_state(training, x.is_meta), (scaling.recipe_json, ctx.backend, dtype)
        if codes is None:
            keep = needs_grad[1] and keeps_codes
            y, *kept = torch.ops.octavo.linear_forward_v1(x, weight, bias, *state, *how, keep)
        else:
            ready, kept = list(codes[:3]), list(codes[3:])
            y = torch.ops.octavo.linear_from_codes_v1(
                ready, weight, bias, *state, caster_amax, x.shape[0], *how
            )
        if not needs_grad[1]:
            kept = []
        elif not keeps_codes:
            kept = [x.to(scaling.plain_dtype or dtype)]
        ctx.save_for_backward(weight if needs_grad[0] else None, *kept)
        ctx.state, ctx.recipe_json = scaling.backward_state(training, x.is_meta), scaling.recipe_json
        bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
        ctx.options = (x.shape[1], x.dtype, weight.dtype, bias_dtype, training)
        ctx.wanted = (*needs_grad, bias_dtype is not None)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        weight, *kept = ctx.saved_tensors
        grads = torch.ops.octavo.linear_backward_v1(
            g, weight, kept, *ctx.state, ctx.recipe_json, ctx.backend, *ctx.options
        )
        return (
            *(grad if wanted else None for grad, wanted in zip(grads, ctx.wanted, strict=True)),
            *[None] * 7,
        )


def refuse_second_derivative() -> None:
    """For the start of a backward pass."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise OctavoError(
            "A converted layer has no second derivative, so create_graph=True cannot pass through it; "
            "leave such layers out with convert(..., skip=...)."
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling, training: bool) -> Tensor:
    """`torch.nn.functional.linear` under a recipe, with the same shapes and dtypes."""
    if is_dtensor(weight) or is_dtensor(x):
        return sharded_linear(x, weight, bias, lambda x, w, b: linear(x, w, b, scaling, training))
    dtype = output_dtype(x, weight)
    _check_shapes(x, weight, bias)
    grad = torch.is_grad_enabled()
    needs_grad = (grad and x.requires_grad, grad and weight.requires_grad)
    # Reshaping stays outside the function: a view made inside one cannot be changed in place.
    rows = x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
    ahead = *take_codes(x, scaling, dtype, needs_grad[1]), scaling.keeps_codes and not is_already_saved(x)
    y: Tensor = _LinearFunction.apply(rows, weight, bias, scaling, dtype, training, needs_grad, *ahead)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])


def output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    if x.dtype not in LAYER_DTYPES or weight.dtype not in LAYER_DTYPES:
        raise TensorError(
            f"A converted layer takes floating-point tensors, but the input is {x.dtype} and the weight "
            f"{weight.dtype}; convert them, for example with .float()."
        )
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(kind)
    if x.dtype != weight.dtype:
        raise TensorError(
            f"The input is {x.dtype} but the weight is {weight.dtype}; convert one, or use torch.autocast."
        )
    return x.dtype


def _check_shapes(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    require_dense(x)
    if x.ndim == 0 or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise TensorError(
            f"An input of shape {tuple(x.shape)} does not fit a weight of shape {tuple(weight.shape)}; "
            "their last axes must match."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise TensorError(
            f"The bias has shape {tuple(bias.shape)}, but the weight needs ({weight.shape[0]},)."
        )
    require_one_device(x, weight, bias)
