"""PyTorch's convolutions, transposed or not, under a recipe. A 1-D one runs as a 2-D one of height 1."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError, UsageError
from octavo.kernels.common.convolution import Window, channels_last_format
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


def _per_axis(layer: Any, numbers: Any) -> tuple[int, ...]:
    """Spread one number, or a tuple of one, over the layer's axes, as PyTorch does."""
    given = (numbers,) if isinstance(numbers, int) else tuple(numbers)
    return given * len(layer.kernel_size) if len(given) == 1 else given


def is_linear_map(layer: Any) -> bool:
    """Whether the convolution is a plain GEMM, as 1×1 and patch convolutions are: no two windows overlap."""
    axes = zip(
        layer.kernel_size, _per_axis(layer, layer.stride), _per_axis(layer, layer.dilation), strict=True
    )
    return layer.groups == 1 and all(
        (size == stride and gap == 1) or (size == 1 and not layer.transposed) for size, stride, gap in axes
    )


class ConvolutionForward(RecipeLayer):
    """The forward pass that `convert` mixes into a convolution."""

    bias: Any

    def forward(self, input: Tensor) -> Tensor:
        return _convolve(self, input)


class Conv3dForward(ConvolutionForward, nn.Conv3d):
    goes_beneath_subclasses = True  # causal convolutions pad their input, and then call this forward


class _TransposedForward(RecipeLayer):
    bias: Any
    goes_beneath_subclasses = True

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _convolve(self, input, output_size)


class ConvTranspose1dForward(_TransposedForward, nn.ConvTranspose1d):
    pass


class ConvTranspose2dForward(_TransposedForward, nn.ConvTranspose2d):
    pass


class ConvTranspose3dForward(_TransposedForward, nn.ConvTranspose3d):
    pass


def _convolve(layer: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    weight, bias, axes = layer.weight, layer.bias, len(layer.kernel_size)
    dtype = output_dtype(input, weight)
    require_dense(input)
    require_one_device(input, weight, bias)
    _check_shapes(layer, input)
    scaling, batched = layer._scaling_for(weight), input.ndim == axes + 2
    channels_last = axes > 1 and ((batched and _is_channels_last(input)) or _is_channels_last(weight))
    x = input if batched else input.unsqueeze(0)
    if layer.transposed:
        padding: Any = _per_axis(layer, layer.padding)
        output_padding = _at_least_2d(_output_padding(layer, input, output_size), 0)
    else:
        (x, padding), output_padding = _padded(layer, x), ()
    size, stride, dilation = [
        _at_least_2d(_per_axis(layer, own), 1) for own in (weight.shape[2:], layer.stride, layer.dilation)
    ]
    window = Window(size, stride, _at_least_2d(padding, 0), dilation)
    if axes == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    extents = window.output_size(x.shape[2:], output_padding)
    if any(extent < 1 for extent in extents):
        cause = "leaves no output after the padding" if layer.transposed else "is smaller than the window"
        raise TensorError(f"An input of shape {tuple(input.shape)} {cause} of {layer}; pad the input.")
    if not is_linear_map(layer):
        grad = torch.is_grad_enabled()
        needs_grad = (grad and x.requires_grad, grad and weight.requires_grad)
        form = ([*size, *stride, *window.padding, *dilation, layer.groups, *output_padding], channels_last)
        y = _ConvolutionFunction.apply(x, weight, bias, scaling, form, dtype, layer.training, needs_grad)
    elif layer.transposed:
        if any(extra > 0 for extra in output_padding):  # a further pixel of zeros gives it the bias
            x = nn.functional.pad(x, (0, 1) * len(size))
        biases = None if bias is None else bias.repeat_interleave(window.taps)
        y = linear(x.movedim(1, -1), weight.flatten(1).T, biases, scaling, layer.training)
        y = _side_by_side(y, window, extents, channels_last)
    else:
        y = linear(_patches(x, window), weight.flatten(1), bias, scaling, layer.training).movedim(-1, 1)
        y = y if channels_last else y.contiguous()
    y = y if axes > 1 else y.squeeze(2)
    return y if batched else y.squeeze(0)


def _at_least_2d(numbers: Any, height: int) -> tuple[int, ...]:
    return (height, numbers[0]) if len(numbers) == 1 else tuple(numbers)


def _is_channels_last(x: Tensor) -> bool:
    return x.shape[1] > 1 and x.stride(1) == 1 and x.stride(-1) > 1


def _output_padding(layer: Any, x: Tensor, output_size: list[int] | None) -> list[int]:
    """Return what a transposed convolution adds at the end of each axis. `output_size` overrides its own."""
    size = layer.kernel_size
    stride, padding, dilation = [
        _per_axis(layer, own) for own in (layer.stride, layer.padding, layer.dilation)
    ]
    try:
        amounts = _per_axis(
            layer, layer._output_padding(x, output_size, stride, padding, size, len(size), dilation)
        )
    except ValueError as error:
        raise UsageError(f"output_size does not fit {layer}: {error}.") from error
    if not all(0 <= amounts[axis] < max(stride[axis], dilation[axis]) for axis in range(len(size))):
        raise TensorError(f"The output_padding of {layer} must be less than its stride or its dilation.")
    return list(amounts)


def _padded(layer: Any, x: Tensor) -> tuple[Tensor, list[int]]:
    """Return the input, and the zero padding that is left for the GEMM to apply at both ends of each axis."""
    amounts = layer._reversed_padding_repeated_twice
    # With zeros, PyTorch reads only `padding`, which causal convolutions change after they are built.
    if layer.padding_mode == "zeros" and layer.padding == "same":
        gaps = zip(layer.kernel_size, _per_axis(layer, layer.dilation), strict=True)
        spans = [(size - 1) * gap for size, gap in gaps]
        amounts = [amount for span in reversed(spans) for amount in (span // 2, span - span // 2)]
    elif layer.padding_mode == "zeros":
        padding = _per_axis(layer, 0 if layer.padding == "valid" else layer.padding)
        amounts = [amount for amount in reversed(padding) for _ in range(2)]
    if layer.padding_mode == "zeros" and amounts[::2] == amounts[1::2] and not is_linear_map(layer):
        return x, list(amounts[::-2])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return nn.functional.pad(x, amounts, mode) if any(amounts) else x, [0] * (len(amounts) // 2)


def _patches(x: Tensor, window: Window) -> Tensor:
    """Return [samples, ..., down, across, channels · taps], in which no pixel appears twice."""
    axes = len(window.size)
    if max(window.stride) > 1 and _has_symbolic_pixels(x):
        return _gathered_patches(x, window)
    for axis, (size, stride) in enumerate(zip(window.size, window.stride, strict=True)):
        place = 2 + 2 * axis
        if size == 1:
            x = x[(slice(None),) * place + (slice(None, None, stride),)].unsqueeze(place + 1)
        else:
            count = x.shape[place] // size
            x = x.narrow(place, 0, count * size).unflatten(place, (count, size))
    return x.permute(*range(0, x.ndim, 2), *range(1, x.ndim, 2)).flatten(1 + axes)


def _side_by_side(patches: Tensor, window: Window, extents: list[int], channels_last: bool) -> Tensor:
    """Lay [samples, ..., down, across, channels · taps] out as an image, and cut the padding off."""
    axes = len(extents)
    y = patches.unflatten(-1, (patches.shape[-1] // window.taps, *window.size))
    pixels = [place for axis in range(axes) for place in (1 + axis, 2 + axes + axis)]
    sizes = [y.shape[1 + axis] * window.size[axis] for axis in range(axes)]
    if channels_last:
        y = y.permute(0, *pixels, 1 + axes).reshape(y.shape[0], *sizes, y.shape[1 + axes]).movedim(-1, 1)
    else:
        y = y.permute(0, 1 + axes, *pixels).reshape(y.shape[0], y.shape[1 + axes], *sizes)
    for axis in range(axes):
        y = y.narrow(2 + axis, window.padding[axis], extents[axis])
    return y.contiguous(
        memory_format=channels_last_format(y.shape) if channels_last else torch.contiguous_format
    )


def _has_symbolic_pixels(x: Tensor) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not all(has_static_value(extent) for extent in x.shape[2:])


def _gathered_patches(x: Tensor, window: Window) -> Tensor:
    """Gather the patches by index. Views would recompile whenever the stride stops dividing the size."""
    axes = len(window.size)
    indices: list[Any] = [...]
    for axis, count in enumerate(window.output_size(x.shape[2:])):
        starts = torch.arange(count, device=x.device)[:, None] * window.stride[axis]
        shape = [1] * 2 * axes
        shape[axis], shape[axes + axis] = count, window.size[axis]
        indices.append((starts + torch.arange(window.size[axis], device=x.device)).view(shape))
    return x[tuple(indices)].movedim(1, 1 + axes).flatten(1 + axes)


def _check_shapes(layer: Any, x: Tensor) -> None:
    weight, bias, axes = layer.weight, layer.bias, layer.weight.ndim - 2
    channels = weight.shape[0] if layer.transposed else weight.shape[1] * layer.groups
    if x.ndim not in (axes + 1, axes + 2) or x.shape[-axes - 1] != channels:
        extents = ("length", "height, width", "depth, height, width")[axes - 1]
        raise TensorError(
            f"An input of shape {tuple(x.shape)} does not fit this convolution, which takes "
            f"[batch, {channels}, {extents}], with or without the batch."
        )
    if not layer.transposed:
        require_bias_shape(weight, bias)
    elif any(extent == 0 for extent in x.shape[-axes:]):
        raise TensorError(f"An input of shape {tuple(x.shape)} has no pixels; only the batch may be empty.")
    elif bias is not None and bias.shape != (outputs := weight.shape[1] * layer.groups,):
        raise TensorError(f"The bias has shape {tuple(bias.shape)}, but the weight needs ({outputs},).")
