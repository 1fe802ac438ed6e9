"""`torch.nn.Conv1d` and `Conv2d` under a recipe. A 1-D convolution runs as a 2-D one of height 1."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError
from octavo.kernels.common.convolution import Window
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.autograd import linear, output_dtype, refuse_second_derivative
from octavo.nn.layer import RecipeLayer
from octavo.nn.operands import require_bias_shape, require_dense, require_one_device
from octavo.nn.scaling.state import Scaling
from octavo.ops import convolution as convolution_ops


class _ConvolutionFunction(torch.autograd.Function):
    """Saves the input's codes and the weight itself, which backward casts again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scaling: Scaling,
        form: tuple[list[int], bool],
        dtype: torch.dtype,
        training: bool,
        needs_grad: tuple[bool, bool],
    ) -> Tensor:
        ctx.shared = (scaling.recipe_json, backend_name(x.device), *form)
        state, keep = scaling.op_state("forward", training, x.is_meta), needs_grad[1] and scaling.keeps_codes
        y, *saved = convolution_ops.forward(x, weight, bias, *state, *ctx.shared, dtype, keep)
        if not keep:
            saved = [x.to(scaling.plain_dtype or dtype)] if needs_grad[1] else []
        ctx.save_for_backward(weight if needs_grad[0] else None, *saved)
        bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None
        ctx.state = scaling.op_state("backward", training, x.is_meta)
        ctx.wanted = *needs_grad, bias_dtype is not None
        ctx.options = (list(x.shape), x.dtype, weight.dtype, bias_dtype, training)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        weight, *saved = ctx.saved_tensors
        grads = convolution_ops.backward(g, weight, saved, *ctx.state, *ctx.shared, *ctx.options)
        grads = [grad if wanted else None for grad, wanted in zip(grads, ctx.wanted, strict=True)]
        return *grads, *[None] * 5


def is_linear_map(layer: Any) -> bool:
    """Whether the convolution is a plain GEMM, as 1×1 and patch convolutions are: no two windows overlap."""
    axes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    return layer.groups == 1 and all(size == 1 or (size == stride and gap == 1) for size, stride, gap in axes)


class ConvolutionForward(RecipeLayer):
    """The forward pass that `convert` mixes into a convolution."""

    bias: Any

    def forward(self: Any, input: Tensor) -> Tensor:
        weight, bias, axes = self.weight, self.bias, len(self.kernel_size)
        dtype = output_dtype(input, weight)
        require_dense(input)
        require_one_device(input, weight, bias)
        _check_shapes(input, weight, self.groups)
        require_bias_shape(weight, bias)
        scaling, batched = self._scaling_for(weight), input.ndim == axes + 2
        channels_last = axes == 2 and (_is_channels_last(input) or _is_channels_last(weight))
        x, padding = _padded(self, input if batched else input.unsqueeze(0))
        size, stride, dilation = [_as_pair(own, 1) for own in (weight.shape[2:], self.stride, self.dilation)]
        window = Window(size, stride, _as_pair(padding, 0), dilation)
        if axes == 1:
            x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        if min(window.output_size(x.shape[2], x.shape[3])) < 1:
            raise TensorError(
                f"An input of shape {tuple(input.shape)} is smaller than the window of {self}; pad the input."
            )
        if is_linear_map(self):
            y = linear(_patches(x, window), weight.flatten(1), bias, scaling, self.training).permute(
                0, 3, 1, 2
            )
            y = y if channels_last else y.contiguous()
        else:
            grad = torch.is_grad_enabled()
            needs_grad = (grad and x.requires_grad, grad and weight.requires_grad)
            form = ([*(number for pair in window for number in pair), self.groups], channels_last)
            y = _ConvolutionFunction.apply(x, weight, bias, scaling, form, dtype, self.training, needs_grad)
        y = y if axes == 2 else y.squeeze(2)
        return y if batched else y.squeeze(0)


def _as_pair(numbers: Any, height: int) -> tuple[int, int]:
    return (height, numbers[0]) if len(numbers) == 1 else (numbers[0], numbers[1])


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1] > 1 and x.stride(1) == 1 and x.stride(3) > 1


def _padded(layer: Any, x: Tensor) -> tuple[Tensor, list[int]]:
    """Return the input, and the zero padding that is left for the GEMM to apply at both ends of each axis."""
    amounts = layer._reversed_padding_repeated_twice
    if layer.padding_mode == "zeros" and amounts[::2] == amounts[1::2] and not is_linear_map(layer):
        return x, list(amounts[::-2])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return nn.functional.pad(x, amounts, mode) if any(amounts) else x, [0] * (len(amounts) // 2)


def _patches(x: Tensor, window: Window) -> Tensor:
    """Return [samples, down, across, channels · taps], in which no pixel appears twice."""
    if window.stride != (1, 1) and _has_symbolic_pixels(x):
        return _gathered_patches(x, window)
    for axis, (size, stride) in enumerate(zip(window.size, window.stride, strict=True)):
        place = 2 + 2 * axis
        if size == 1:
            x = x[(slice(None),) * place + (slice(None, None, stride),)].unsqueeze(place + 1)
        else:
            count = x.shape[place] // size
            x = x.narrow(place, 0, count * size).unflatten(place, (count, size))
    return x.permute(0, 2, 4, 1, 3, 5).flatten(3)


def _has_symbolic_pixels(x: Tensor) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not (has_static_value(x.shape[2]) and has_static_value(x.shape[3]))


def _gathered_patches(x: Tensor, window: Window) -> Tensor:
    """Gather the patches by index. Views would recompile whenever the stride stops dividing the size."""
    counts = window.output_size(x.shape[2], x.shape[3])
    rows, cols = [
        torch.arange(count, device=x.device)[:, None] * stride + torch.arange(size, device=x.device)
        for count, size, stride in zip(counts, window.size, window.stride, strict=True)
    ]
    return x[:, :, rows[:, None, :, None], cols[:, None]].permute(0, 2, 3, 1, 4, 5).flatten(3)


def _check_shapes(x: Tensor, weight: Tensor, groups: int) -> None:
    axes, channels = weight.ndim - 2, weight.shape[1] * groups
    if x.ndim not in (axes + 1, axes + 2) or x.shape[-axes - 1] != channels:
        raise TensorError(
            f"An input of shape {tuple(x.shape)} does not fit this convolution, which takes "
            f"[batch, {channels}, {'length' if axes == 1 else 'height, width'}], with or without the batch."
        )
