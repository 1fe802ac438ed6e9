"""The definition of delayed scaling's update, which follows each optimizer step."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.cast import USER_ALGORITHMS, Cast
from octavo.core.errors import UsageError
from octavo.core.operand_plan import Slot
from octavo.kernels.common.operands import DelayedScales
from octavo.kernels.reference.scales import float_scale


def advance(layers: Sequence[DelayedScales]) -> None:
    """Push each recorded amax into its history and set its scale. A cast that recorded none is left alone.

    Layers with the same casts advance together, in a number of PyTorch calls that does not grow with them.
    """
    alike: dict[tuple[Slot, ...], list[DelayedScales]] = defaultdict(list)
    for layer in layers:
        alike[layer.slots].append(layer)
    # A user's algorithm may raise, so nothing is written until everything is computed.
    writes = [write for group in alike.values() for write in _updates(group)]
    for targets, rows in writes:
        # Through `.data`, so that a compiled backward that is still to run does not refuse them.
        torch._foreach_copy_([target.data for target in targets], rows.unbind())


def _updates(group: Sequence[DelayedScales]) -> list[tuple[Sequence[Tensor], Tensor]]:
    _, layer_scales, forward, backward, layer_histories = zip(*group, strict=True)
    scales, amax = torch.stack(layer_scales), torch.maximum(torch.stack(forward), torch.stack(backward))
    updates = [(layer_scales, scales), (forward, torch.zeros_like(amax)), (backward, torch.zeros_like(amax))]
    for index, (slot, histories) in enumerate(
        zip(group[0].slots, zip(*layer_histories, strict=True), strict=True)
    ):
        old, newest = torch.stack(histories), amax[:, index, None]
        history = torch.where(newest > 0, torch.cat((newest, old[:, :-1]), dim=1), old)
        chosen = _chosen_amax(history, slot.cast)
        scale = torch.where((chosen > 0) & (chosen < math.inf), float_scale(chosen, slot.cast), 0.0)
        scales[:, index] = torch.where(newest[:, 0] > 0, scale, scales[:, index])
        updates.append((histories, history))
    return list(updates)


def _chosen_amax(histories: Tensor, cast: Cast) -> Tensor:
    assert cast.delayed is not None
    name = cast.delayed.algorithm
    if name == "max":
        return histories.amax(dim=1)
    if name == "most_recent":
        return histories[:, 0].contiguous()
    answers = [torch.as_tensor(USER_ALGORITHMS[name](history.clone())) for history in histories]
    if any(answer.numel() != 1 for answer in answers):
        raise UsageError(
            f"The amax algorithm {name!r} must return one number, not shape {tuple(answers[0].shape)}."
        )
    return torch.stack([answer.reshape(()) for answer in answers]).to(histories)
