"""The op that updates amax histories and delayed scales after a step."""

import copy
import functools
from collections.abc import Sequence

import torch

from octavo.core.cast import BUILT_IN_ALGORITHMS, Cast, Delayed
from octavo.core.operand_plan import Slot
from octavo.kernels.common.operands import DelayedScales
from octavo.kernels.reference import amax_history as definition
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name, kernels_of

_CHECK_SLOTS = (
    Slot("long", Cast(delayed=Delayed(history=1100, margin=1))),
    Slot("short", Cast("e5m2", scale="pow2", delayed=Delayed(history=3, algorithm="most_recent"))),
    Slot("idle", Cast(delayed=Delayed(history=1))),
)


def advance_scales(layers: Sequence[DelayedScales], device: torch.device) -> None:
    """Update the histories and scales of `layers`, whose tensors must all be on `device`."""
    backend = backend_name(device)
    algorithms = {
        slot.cast.delayed.algorithm for layer in layers for slot in layer.slots if slot.cast.delayed
    }
    if not algorithms <= set(BUILT_IN_ALGORITHMS):  # a user's function runs in Python
        definition.advance(layers)
        return

    def describe() -> registry.Entry:
        kernels, check = kernels_of(backend, "amax_history"), functools.partial(_check, device)
        return registry.Entry(
            "advance scales", backend, device, kernels, definition.advance, check, same_bits=True
        )

    registry.run((advance_scales, backend, device), describe, layers)


def _check(device: torch.device, kernel: registry.Kernel) -> None:
    tensor = functools.partial(torch.tensor, dtype=torch.float32, device=device)
    histories = tuple(tensor(values) for values in ([1 + 0.01 * age for age in range(1100)], [9, 8, 7], [4]))
    actual = DelayedScales(_CHECK_SLOTS, tensor([1, 2, 3]), tensor([5, 0, 0]), tensor([2, 0.3, 0]), histories)
    expected = copy.deepcopy(actual)
    kernel([actual])
    definition.advance([expected])
    if not all(map(torch.equal, actual.tensors, expected.tensors)):
        raise AssertionError("the scales or histories differ from the reference")
