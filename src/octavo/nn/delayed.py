"""The step of delayed scaling, for many layers at once."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from octavo.kernels.dispatch import is_distributed
from octavo.kernels.history import advance_scales
from octavo.kernels.operands import DelayedScales
from octavo.kernels.reuse import drop_weight_casts
from octavo.nn.scaling import Scaling


def advance(layers: Sequence[Scaling]) -> None:
    by_device: dict[torch.device, list[DelayedScales]] = defaultdict(list)
    for layer in layers:
        if layer.slots:
            by_device[layer.device].append(layer.delayed_scales())
    if is_distributed():
        _reduce_across_ranks([layer for group in by_device.values() for layer in group])
    for device, group in by_device.items():
        advance_scales(group, device)
    for layer in layers:
        layer.advance_forward_stream()
    drop_weight_casts()


def _reduce_across_ranks(layers: Sequence[DelayedScales]) -> None:
    """One collective for all the casts that ask for it."""
    shared = []
    for layer in layers:
        asked = [
            index
            for index, slot in enumerate(layer.slots)
            if slot.cast.delayed and slot.cast.delayed.reduce_amax
        ]
        for amax in (layer.forward_amax.data, layer.backward_amax.data) if asked else ():
            shared += [amax] if len(asked) == len(amax) else [amax[index : index + 1] for index in asked]
    if shared:
        joined = torch.cat([amax.to(shared[0].device) for amax in shared])
        torch.distributed.all_reduce(joined, torch.distributed.ReduceOp.MAX)
        torch._foreach_copy_(shared, joined.split([len(amax) for amax in shared]))
