"""Finds out which delayed scales are set, without waiting for the device.

A GPU's cast needs an amax pass while its history is empty, and a step leaves the history empty if it saw only
zeros. So the scales are copied to the host after a step, and read one step later. Until then, casts allow for
both cases.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.kernels.runtime.backends import is_capturing
from octavo.nn.scaling.state import Scaling

# Each copy on its way: its event, its values, and each layer with its count of resets at the time.
_Copy = tuple["torch.cuda.Event", Tensor, list[tuple[Scaling, int]]]
_on_the_way: dict[torch.device, deque[_Copy]] = defaultdict(lambda: deque(maxlen=4))


def watch_slots(layers: Sequence[Scaling]) -> None:
    """Read the copies that have arrived, and start one for the layers that may still have unset scales."""
    waiting: dict[torch.device, list[Scaling]] = defaultdict(list)
    for layer in layers:
        if layer.has_unfilled_slots:
            waiting[layer.device].append(layer)
    for device, group in waiting.items():
        if device.type == "cpu":
            for layer in group:
                layer.note_filled_slots(layer.tensors["scales"].tolist())
        elif device.type == "cuda" and not is_capturing(device):
            _read_arrived(_on_the_way[device])
            if group := [layer for layer in group if layer.has_unfilled_slots]:
                _on_the_way[device].append(_copy(group, device))


def _copy(layers: list[Scaling], device: torch.device) -> _Copy:
    values = torch.cat([layer.tensors["scales"] for layer in layers]).to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(device).record_event()
    return arrived, values, [(layer, layer.resets) for layer in layers]


def _read_arrived(copies: deque[_Copy]) -> None:
    for event, values, layers in list(copies):
        if event.query():
            numbers = iter(values.tolist())
            for layer, resets in layers:
                scales = [next(numbers) for _ in layer.slots]
                if layer.resets == resets:
                    layer.note_filled_slots(scales)
