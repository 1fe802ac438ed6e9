"""Tells whether a GPU has the memory to keep each weight's cast from forward to backward."""

from collections.abc import Iterable

import torch
from torch import nn

# `tune` sees no optimizer, so it reserves memory for AdamW's two moments in float32.
_OPTIMIZER_BYTES = 8
# The allocator never packs tensors perfectly.
_USABLE_SHARE = 0.9


def casts_fit(model: nn.Module, layers: Iterable[nn.Module]) -> bool:
    """Whether the casts of `layers` fit in memory, at up to one byte a weight.

    Call it after a training step, since it goes by the peak memory so far.
    """
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    devices = {weight.device for weight in weights}
    for device in devices:
        casts = sum(weight.numel() for weight in weights if weight.device == device)
        trained = sum(own.numel() for own in model.parameters() if own.requires_grad and own.device == device)
        if casts + _OPTIMIZER_BYTES * trained > spare_bytes(device):
            return False
    return bool(devices)


def spare_bytes(device: torch.device) -> float:
    """Return the memory that the process's peak so far leaves free. It is 0 for any device but a GPU."""
    if device.type != "cuda":
        return 0
    capacity = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return _USABLE_SHARE * capacity - torch.cuda.max_memory_allocated(device)
