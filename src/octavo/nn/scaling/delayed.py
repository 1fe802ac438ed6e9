"""Updates the delayed scales of many layers at once: after a step, a skipped step or a new loss scale."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.operands import FLOAT32_MAX, DelayedScales
from octavo.kernels.runtime.backends import is_distributed
from octavo.nn.scaling.filled_slots import watch_slots
from octavo.nn.scaling.state import Scaling
from octavo.ops.amax_history import advance_scales
from octavo.ops.weight_cache import drop_weight_casts


def advance(layers: Sequence[Scaling]) -> None:
    """Push the recorded amaxes into the histories, set the scales and advance forward's RNG state."""
    by_device = _by_device(layers)
    if is_distributed():
        for ranks in dict.fromkeys(layer.amax_group for layer in layers if layer.slots):
            own = [layer.delayed_scales() for layer in layers if layer.slots and layer.amax_group is ranks]
            _reduce_across_ranks(own, ranks)
    for device, group in by_device.items():
        advance_scales(group, device)
    for layer in layers:
        layer.advance_forward_rng()
    watch_slots(layers)
    drop_weight_casts()


def _reduce_across_ranks(layers: Sequence[DelayedScales], ranks: Any) -> None:
    """Take the largest amax over the ranks, in one all-reduce for all casts with `reduce_amax`."""
    shared = []
    for layer in layers:
        delayed = [slot.cast.delayed for slot in layer.slots]
        asked = [index for index, options in enumerate(delayed) if options and options.reduce_amax]
        for amax in (layer.forward_amax.data, layer.backward_amax.data) if asked else ():
            shared += [amax] if len(asked) == len(amax) else [amax[index : index + 1] for index in asked]
    if shared:
        joined = torch.cat([amax.to(shared[0].device) for amax in shared])
        torch.distributed.all_reduce(joined, torch.distributed.ReduceOp.MAX, ranks)
        torch._foreach_copy_(shared, joined.split([len(amax) for amax in shared]))


def discard_amaxes(layers: Sequence[Scaling], found_inf: Tensor) -> None:
    """Unless `found_inf` is zero, forget this step's amaxes, so that the step never enters a history."""
    for device, group in _by_device(layers).items():
        recorded = [amax.data for layer in group for amax in (layer.forward_amax, layer.backward_amax)]
        torch._foreach_mul_(recorded, (found_inf.reshape(()) == 0).to(device, torch.float32))


def clear_idle_histories(
    layers: Sequence[Scaling], condition: Tensor | None = None, together: bool = False
) -> None:
    """Empty the history of each layer that recorded no amax or, with `together`, of all if none did.

    Nothing is emptied unless `condition` holds. The device decides, since a compiled or captured pass leaves
    no trace on the host.
    """
    groups = [[own.delayed_scales()] for own in layers if own.slots]
    for group in _by_device(layers).values() if together else groups:
        keep = torch.cat([amax for own in group for amax in (own.forward_amax, own.backward_amax)]).any()
        if condition is not None:
            keep |= ~condition.to(keep.device)
        state = [tensor.data for own in group for tensor in (own.scales, *own.histories)]
        torch._foreach_mul_(state, keep.float())
    for layer in layers:
        layer.scales_were_replaced()


def follow_loss_scale(layers: Sequence[Scaling], ratio: Tensor) -> None:
    """Rescale the gradients' histories and scales for gradients that are `ratio` times as large."""
    for device, group in _by_device(layers).items():
        amaxes: list[Tensor] = []
        scales: list[Tensor] = []
        power_of_two_scales: list[Tensor] = []
        for layer in group:
            for index, (slot, history) in enumerate(zip(layer.slots, layer.histories, strict=True)):
                if slot.name.startswith("grad_output"):
                    amaxes += [history.data, layer.backward_amax.data[index : index + 1]]
                    rule = power_of_two_scales if slot.cast.scale == "pow2" else scales
                    rule.append(layer.scales.data[index : index + 1])
        growth = ratio.to(device)
        factors = growth, growth.reciprocal(), (-growth.log2().ceil()).exp2()
        for tensors, factor in zip((amaxes, scales, power_of_two_scales), factors, strict=True):
            if tensors:
                torch._foreach_mul_(tensors, factor)
                torch._foreach_clamp_max_(tensors, FLOAT32_MAX)


def _by_device(layers: Sequence[Scaling]) -> dict[torch.device, list[DelayedScales]]:
    by_device: dict[torch.device, list[DelayedScales]] = defaultdict(list)
    for layer in layers:
        if layer.slots:
            by_device[layer.device].append(layer.delayed_scales())
    return by_device
