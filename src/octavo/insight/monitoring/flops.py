"""Counts the FLOPs of training on one token, from which the monitor derives its share of the GPU's peak."""

from torch import nn

from octavo.conversion.survey import survey
from octavo.insight.cost.shape import active_share


def flops_per_token(model: nn.Module) -> float | None:
    """Returns two FLOPs for each weight in each GEMM, leaving out attention's own GEMMs.

    A model with a convolution gives None, since its count depends on the size of the image.
    """
    total = 0.0
    for layer in survey(model):
        if isinstance(layer.module, nn.modules.conv._ConvNd):
            return None
        if layer.role != "embedding":
            per_weight = (6 if weight.requires_grad else 4 for weight in layer.weights)
            flops = sum(each * weight.numel() for each, weight in zip(per_weight, layer.weights, strict=True))
            total += flops * active_share(model, layer)
    return total or None
