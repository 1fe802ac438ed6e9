"""The autograd function of a linear layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import OctavoError, TensorError
from octavo.kernels.common.operands import NO_STATE, CastState
from octavo.kernels.runtime.backends import backend_name
from octavo.kernels.runtime.torch_internals import direct_apply
from octavo.nn.operands import require_bias_shape, require_dense, require_one_device
from octavo.nn.prequantized_input import is_already_saved, take_codes
from octavo.nn.scaling.state import Scaling
from octavo.nn.shards import is_dtensor
from octavo.nn.tensor_parallel import sharded_linear
from octavo.ops.casts import count_backward, empty_as_none, flat_parts
from octavo.ops.fp8_weight import Fp8Weight
from octavo.ops.library import runs_directly
from octavo.ops.linear import Saved, linear_backward, linear_forward, plan_linear

LAYER_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _LinearFunction(torch.autograd.Function):
    """A linear layer under autograd. It saves the input's codes, and the weights for backward to cast again.

    Eager code calls the plan directly, and x may have any number of axes. Compiled code and dispatch modes go
    through the registered ops, which take a matrix.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: tuple[Any, ...], *weights: Tensor) -> Tensor:
        scaling, siblings, training, dtype, needs_grad, keeps_codes, shared_amax, codes, direct = call
        # Backward may run after `with octavo.backend(...)` has ended.
        device, shape = x.device, x.shape
        names = scaling.recipe_json, backend_name(device)
        heights = (weights[0].shape[0],) if len(weights) == 1 else tuple([w.shape[0] for w in weights])
        dtypes = (x.dtype, weights[0].dtype, None if bias is None else bias.dtype)
        keeps = needs_grad[1] and keeps_codes, needs_grad[0] and scaling.keeps_weight_cast
        state = backward_state = NO_STATE
        if (scaling.tensors or scaling.wide_grads is not None) and not x.is_meta:
            state = scaling.cast_state("forward", training, siblings, True)
            backward_state = scaling.cast_state("backward", training, siblings, True)
        if shared_amax is not None:
            _record_input_amax(shared_amax, scaling, state)
        saved_input: Saved = ()
        plan = amax = None
        if direct:
            sizes = (shape[:-1].numel(), shape[-1], heights)
            held = type(weights[0]) is Fp8Weight
            plan = plan_linear(*names, device, *sizes, *dtypes, dtype, needs_grad, *keeps, held)
            if codes is None:
                operands = plan.cast_input(x.contiguous(), state)[0]
                saved_input = flat_parts(operands[1].parts) if keeps[0] else ()
            else:
                operands = [plan.restore_rowwise_input(*empty_as_none(codes[:3]))]
            amax = plan.find_weight_amax(weights) if plan.casts_weight_twice else None
            y, saved_weight = plan.forward(operands[0], weights, bias, state, amax)
            if len(shape) != 2:  # a view that is made in here could not be changed in place
                y.resize_(*shape[:-1], y.shape[1])
        else:
            given = x, [] if codes is None else list(codes[:3]), list(weights), bias
            y, *parts = linear_forward(
                *given, *_arguments(state), *names, dtype, keeps[0] and codes is None, keeps[1]
            )
            saved_input, saved_weight = _as_saved(parts[:3]), _as_saved(parts[3:])
        # Backward gets x only if the weight trains: as codes where it can, and else as it is.
        if not needs_grad[1]:
            saved_input = ()
        elif not keeps[0]:
            saved_input = (x.reshape(shape[:-1].numel(), shape[-1]).to(scaling.plain_dtype or dtype),)
        elif codes is not None:
            saved_input = _as_saved(codes[3:])
        if not keeps[1]:
            saved_weight = weights if needs_grad[0] else ()
        ctx.save_for_backward(*saved_weight, *saved_input)
        ctx.call = plan, amax, backward_state, len(saved_weight), needs_grad, training, heights
        ctx.signature = names, shape[-1], dtypes, keeps[1]
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved, (plan, amax, state, count, needs_grad, training, heights) = ctx.saved_tensors, ctx.call
        if plan is not None and runs_directly(g):
            grad_x, grad_w, grad_bias = plan.backward(g, saved[:count], saved[count:], state, amax)
            if training and state.rng is not None:
                count_backward(state)
        else:
            rows = g.unsqueeze(0) if g.ndim == 1 else g.flatten(0, -2)
            names, width, dtypes, keeps_weight_cast = ctx.signature
            signature = width, heights, *dtypes[:2], dtypes[2] if needs_grad[2] else None, keeps_weight_cast
            tensors = rows, list(saved[:count]), list(saved[count:]), *_arguments(state)
            grads = linear_backward(*tensors, *names, *signature, training)
            grad_x, grad_w, grad_bias = [
                grad if wanted else None for grad, wanted in zip(grads, needs_grad, strict=True)
            ]
        if grad_x is not None and g.ndim != 2:
            grad_x = grad_x.view(*g.shape[:-1], grad_x.shape[1])
        if len(heights) == 1:
            return grad_x, grad_bias, None, grad_w
        grad_weights = [None] * len(heights) if grad_w is None else grad_w.split_with_sizes(heights)
        return grad_x, grad_bias, None, *grad_weights


_apply_directly = direct_apply(_LinearFunction)


def _record_input_amax(amax: Tensor, scaling: Scaling, state: CastState) -> None:
    """Give this layer the amax that another layer recorded when it cast their shared input."""
    for recorded in state.amaxes:
        for index, slot in enumerate(scaling.slots):
            if slot.name.startswith("input"):
                recorded[index].clamp_(min=amax[index])


def _arguments(state: CastState) -> tuple[Any, ...]:
    """Return the state as the registered ops take it."""
    return state.scales, state.amax, state.rng, list(state.sibling_amaxes), list(state.sibling_scales)


def _as_saved(parts: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Return an op's outputs as the direct route saves them.

    Activation checkpointing needs the same tensors saved, whether or not a dispatch mode sees the second
    pass.
    """
    return tuple(parts) if torch.compiler.is_compiling() else empty_as_none(parts)


def refuse_second_derivative() -> None:
    """Raise under `create_graph=True`. Every backward pass calls this first."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise OctavoError(
            "A converted layer has no second derivative, so create_graph=True cannot pass through it; "
            "leave such layers out with convert(..., skip=...)."
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, scaling: Scaling, training: bool) -> Tensor:
    """Compute `torch.nn.functional.linear` under a recipe, with the same shapes and types."""
    direct = runs_directly(x, weight, bias)
    if not direct and type(weight) is Fp8Weight:
        direct = runs_directly(x, bias)
    if not direct and (is_dtensor(weight) or is_dtensor(x)):
        return sharded_linear(x, weight, bias, lambda x, w, b: linear(x, w, b, scaling, training))
    return _apply(x, (weight,), bias, scaling, (), training, direct)


def merged_linear(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, scalings: Sequence[Scaling], training: bool
) -> Tensor:
    """Compute several layers' outputs side by side in one GEMM. The weights may differ only in their rows."""
    return _apply(
        x, weights, bias, scalings[0], tuple(scalings[1:]), training, runs_directly(x, *weights, bias)
    )


def _apply(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    scaling: Scaling,
    siblings: tuple[Scaling, ...],
    training: bool,
    direct: bool,
) -> Tensor:
    weight = weights[0]
    dtype = output_dtype(x, weight)
    _check_shapes(x, weight, None if siblings else bias)
    needs_grad = (False, False, False)
    if torch.is_grad_enabled():
        needs_grad = (x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
    prequantized = take_codes(x, scaling, dtype, needs_grad[1], len(siblings) > 0)
    keeps_codes = scaling.keeps_codes and not is_already_saved(x)
    call = scaling, siblings, training, dtype, needs_grad, keeps_codes, *prequantized, direct
    if direct:
        return _apply_directly(x, bias, call, *weights)
    if x.ndim == 2:
        return _LinearFunction.apply(x, bias, call, *weights)
    y: Tensor = _LinearFunction.apply(
        x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2), bias, call, *weights
    )
    return y.view(*x.shape[:-1], y.shape[1])


def output_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Return the type that PyTorch's own layer would give, under autocast too."""
    if x.dtype not in LAYER_DTYPES or weight.dtype not in LAYER_DTYPES:
        raise TensorError(
            f"A converted layer takes floating-point tensors, but the input is {x.dtype} and the weight "
            f"{weight.dtype}; convert them, for example with .float()."
        )
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the last is slow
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
    require_bias_shape(weight, bias)
    require_one_device(x, weight, bias)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast gives on `device`, or None if autocast is off there."""
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
