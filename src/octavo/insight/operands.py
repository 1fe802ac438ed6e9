"""Views a layer's tensors as the matrices that its casts see, and measures them against a format's range."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from octavo.conversion.survey import LayerInfo, survey
from octavo.core.cast import Cast
from octavo.core.formats import Format
from octavo.core.recipe import Recipe
from octavo.kernels.common.operands import Quantized
from octavo.kernels.reference.quantize import spread
from octavo.kernels.reference.scales import scale_values
from octavo.nn.layer import RecipeLayer
from octavo.nn.shards import is_dtensor
from octavo.ops.fp8_weight import Fp8Weight

HISTOGRAM_LOW, HISTOGRAM_HIGH = -28, 20  # one bin for each power of two between these


def convertible(model: nn.Module) -> list[LayerInfo]:
    """Returns the layers that are converted, or that `convert` would take."""
    return [
        layer
        for layer in survey(model)
        if isinstance(layer.module, RecipeLayer) or not (layer.role or layer.obstacle)
    ]


def casts_of(recipe: Recipe) -> dict[str, Cast | None]:
    """Maps "weight", "input" and "grad_output" to the cast that the recipe first applies to each."""
    return {"weight": recipe.forward.rhs, "input": recipe.forward.lhs, "grad_output": recipe.grad_input.lhs}


def local_tensor(tensor: Any) -> Tensor:
    """Returns the tensor, or this rank's shard of a DTensor, detached."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def weight_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """Returns the weight as [out, in], with experts stacked along the rows."""
    weight = weight.decoded() if isinstance(weight, Fp8Weight) else local_tensor(weight)
    if isinstance(module, nn.modules.conv._ConvNd):
        return weight.flatten(1).mT if module.transposed else weight.flatten(1)
    is_conv1d = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
    return (weight.mT if is_conv1d or getattr(module, "is_transposed", False) else weight).flatten(0, -2)


def token_matrix(module: nn.Module, tensor: Tensor) -> Tensor:
    """Returns a layer's input, output or gradient as [tokens, channels]."""
    tensor = local_tensor(tensor)
    if isinstance(module, nn.modules.conv._ConvNd):
        tensor = tensor.movedim(-1 - len(module.kernel_size), -1)
    return torch.atleast_2d(tensor).flatten(0, -2)


def tensors_in(value: Any) -> list[Tensor]:
    """Returns all tensors in nested lists, tuples and mappings."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def first_float(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


def scaled_magnitudes(magnitudes: Tensor, quantized: Quantized) -> Tensor:
    """Returns each magnitude divided by its block's scale, which is the value that the cast rounded."""
    if quantized.scales is None:
        return magnitudes
    scales = scale_values(quantized.scales)
    if quantized.tensor_scale is not None:
        scales = scales / quantized.tensor_scale
    # NVFP4 gives a zero scale to a block that it flushes whole.
    multipliers = torch.where(scales > 0, 1 / scales, 0.0)
    if quantized.cast.block == (1, -1):
        return magnitudes * multipliers
    return magnitudes * spread(multipliers, quantized.cast, magnitudes.shape, 1)


def smallest(element: Format) -> float:
    """Returns the format's smallest positive value."""
    return 2.0 ** (element.min_exponent - element.mantissa_bits)


def clipping_point(element: Format) -> float:
    """Returns half a step past the largest value, up to which saturating costs no more than rounding."""
    return element.largest + 2.0 ** (
        max(element.max_exponent, element.min_exponent) - element.mantissa_bits - 1
    )


def histogram(scaled: Tensor) -> Tensor:
    """Counts values by power of two. It leaves out zeros and NaN, and the end bins take all beyond them."""
    bins = HISTOGRAM_HIGH - HISTOGRAM_LOW
    flat = scaled.flatten()
    index = (flat.log2().floor().nan_to_num(0.0) - HISTOGRAM_LOW).clamp(0, bins - 1).long()
    return flat.new_zeros(bins).scatter_add_(0, index, (flat > 0).to(flat.dtype))


def outlier_ratios(channel_amax: Tensor) -> Tensor:
    """Returns each channel's amax divided by the median of those that are not zero."""
    typical = torch.where(channel_amax > 0, channel_amax, torch.nan).nanmedian()
    return (channel_amax / typical).nan_to_num(0.0)
