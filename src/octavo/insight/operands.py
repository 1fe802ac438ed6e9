"""A layer's tensors as the matrices that its casts see, and a matrix in the units of its format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from octavo.conversion.survey import Site, survey
from octavo.core.cast import Cast
from octavo.core.formats import Format
from octavo.core.recipe import Recipe
from octavo.kernels.common.operands import Quantized
from octavo.kernels.reference.quantize import spread
from octavo.kernels.reference.scales import scale_values
from octavo.nn.layer import RecipeLayer
from octavo.nn.shards import is_dtensor

HISTOGRAM_LOW, HISTOGRAM_HIGH = -28, 20  # one bin for each power of two between these


def convertible(model: nn.Module) -> list[Site]:
    """The layers that are converted, or that `convert` would take."""
    return [
        site
        for site in survey(model)
        if isinstance(site.module, RecipeLayer) or not (site.role or site.obstacle)
    ]


def casts_of(recipe: Recipe) -> dict[str, Cast | None]:
    return {"weight": recipe.forward.rhs, "input": recipe.forward.lhs, "grad_output": recipe.grad_input.lhs}


def own_part(tensor: Any) -> Tensor:
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def weight_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """[out, in]; experts lie one below the other."""
    weight = own_part(weight)
    if isinstance(module, nn.modules.conv._ConvNd):
        return weight.flatten(1)
    is_conv1d = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
    return (weight.mT if is_conv1d or getattr(module, "is_transposed", False) else weight).flatten(0, -2)


def token_matrix(module: nn.Module, tensor: Tensor) -> Tensor:
    """[tokens, channels], of an input, an output or its gradient."""
    tensor = own_part(tensor)
    if isinstance(module, nn.modules.conv._ConvNd):
        tensor = tensor.movedim(-1 - len(module.kernel_size), -1)
    return torch.atleast_2d(tensor).flatten(0, -2)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def first_float(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


def scaled_magnitudes(magnitudes: Tensor, quantized: Quantized) -> Tensor:
    """What the cast rounded: each magnitude over its block's scale."""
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
    return 2.0 ** (element.min_exponent - element.mantissa_bits)


def clipping_point(element: Format) -> float:
    """Up to half a step past the largest value, saturating costs no more than rounding."""
    return element.largest + 2.0 ** (
        max(element.max_exponent, element.min_exponent) - element.mantissa_bits - 1
    )


def histogram(scaled: Tensor) -> Tensor:
    """Counts by power of two. Zeros and NaN are left out, and the end bins take all that lies beyond."""
    bins = HISTOGRAM_HIGH - HISTOGRAM_LOW
    flat = scaled.flatten()
    index = (flat.log2().floor().nan_to_num(0.0) - HISTOGRAM_LOW).clamp(0, bins - 1).long()
    return flat.new_zeros(bins).scatter_add_(0, index, (flat > 0).to(flat.dtype))


def outlier_ratios(channel_amax: Tensor) -> Tensor:
    """Each channel's largest magnitude over the median channel's. Dead channels do not count."""
    typical = torch.where(channel_amax > 0, channel_amax, torch.nan).nanmedian()
    return (channel_amax / typical).nan_to_num(0.0)
