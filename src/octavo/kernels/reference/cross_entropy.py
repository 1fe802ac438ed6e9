"""Each row's loss: logsumexp(z) − (1 − smoothing) · z[target] − smoothing · mean(z), in float32."""

import math

import torch
from torch import Tensor

from octavo.kernels.common.fused import Targets, wide


def forward(logits: Tensor, target: Tensor, how: Targets) -> Tensor:
    """A target outside the classes gives NaN. With `how.gradient` the logits become their gradient."""
    classes, counted = logits.shape[1], target != how.ignore_index
    known = (target >= 0) & (target < classes)
    index = torch.where(known, target, 0)[:, None]
    log_shares = wide(logits).log_softmax(1).masked_fill(~known[:, None], math.nan)
    losses = -(1 - how.smoothing) * log_shares.gather(1, index)[:, 0]
    if how.smoothing:
        losses = losses - how.smoothing * log_shares.mean(1)
    if how.gradient:
        gradient = log_shares.exp() - how.smoothing / classes
        gradient.scatter_add_(1, index, torch.full_like(gradient[:, :1], how.smoothing - 1))
        logits.copy_(gradient.masked_fill(~counted[:, None], 0))
    return losses.masked_fill(~counted, 0)
