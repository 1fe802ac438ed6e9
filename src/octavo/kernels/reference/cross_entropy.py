"""The definition of cross-entropy on logits z, [rows, classes], in float32.

loss = logsumexp(z) − (1 − smoothing) · z[target] − smoothing · mean(z)
"""

import math

import torch
from torch import Tensor

from octavo.kernels.common.fused import LossOptions, wide


def forward(logits: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    """Return each row's loss, which is NaN for a target outside the classes.

    With `options.gradient`, the logits are overwritten with their gradient.
    """
    classes, counted = logits.shape[1], target != options.ignore_index
    known = (target >= 0) & (target < classes)
    index = torch.where(known, target, 0)[:, None]
    log_probs = wide(logits).log_softmax(1).masked_fill(~known[:, None], math.nan)
    losses = -(1 - options.smoothing) * log_probs.gather(1, index)[:, 0]
    if options.smoothing:
        losses = losses - options.smoothing * log_probs.mean(1)
    if options.gradient:
        gradient = log_probs.exp() - options.smoothing / classes
        gradient.scatter_add_(1, index, torch.full_like(gradient[:, :1], options.smoothing - 1))
        logits.copy_(gradient.masked_fill(~counted[:, None], 0))
    return losses.masked_fill(~counted, 0)
