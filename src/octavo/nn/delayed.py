"""The step of delayed scaling: each recorded amax enters its history, and the scales follow."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.cast import USER_ALGORITHMS, Cast
from octavo.core.errors import UsageError
from octavo.kernels.reference.scales import float_scale
from octavo.nn.scaling import Scaling


def advance(layers: Sequence[Scaling]) -> None:
    """Layers with one recipe and device advance together, in a number of calls that does not grow with them."""
    alike: dict[tuple[str, torch.device], list[Scaling]] = defaultdict(list)
    for layer in layers:
        if layer.slots:
            alike[layer.recipe_json, layer.device].append(layer)
    groups = list(alike.values())
    seen = [
        torch.maximum(_stacked(group, "forward_amax"), _stacked(group, "backward_amax")) for group in groups
    ]
    _reduce_across_ranks(groups, seen)
    # A user's algorithm may raise, so nothing is written until everything is computed.
    updates = [_updated(group, amax) for group, amax in zip(groups, seen, strict=True)]
    for group, update in zip(groups, updates, strict=True):
        for name, rows in update.items():
            # Through `.data`, so that a compiled backward that is still to run does not refuse them.
            torch._foreach_copy_([layer.tensors[name].data for layer in group], rows.unbind())
    for layer in layers:
        layer.advance_forward_stream()


def _stacked(group: Sequence[Scaling], name: str) -> Tensor:
    return torch.stack([layer.tensors[name] for layer in group])


def _updated(group: Sequence[Scaling], amax: Tensor) -> dict[str, Tensor]:
    scales, cleared = _stacked(group, "scales"), torch.zeros_like(amax)
    update = {"scales": scales, "forward_amax": cleared, "backward_amax": cleared}
    for index, slot in enumerate(group[0].slots):
        old, newest = _stacked(group, f"{slot.name}_history"), amax[:, index, None]
        history = torch.where(newest > 0, torch.cat((newest, old[:, :-1]), dim=1), old)
        chosen = _chosen_amax(history, slot.cast)
        scale = torch.where((chosen > 0) & (chosen < math.inf), float_scale(chosen, slot.cast), 0.0)
        scales[:, index] = torch.where(newest[:, 0] > 0, scale, scales[:, index])
        update[f"{slot.name}_history"] = history
    return update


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


def _reduce_across_ranks(groups: Sequence[Sequence[Scaling]], seen: Sequence[Tensor]) -> None:
    """One collective for all the casts that ask for it."""
    shared = [
        amax[:, index]
        for group, amax in zip(groups, seen, strict=True)
        for index, slot in enumerate(group[0].slots)
        if slot.cast.delayed and slot.cast.delayed.reduce_amax
    ]
    if not shared or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    joined = torch.cat([column.to(shared[0].device) for column in shared])
    torch.distributed.all_reduce(joined, torch.distributed.ReduceOp.MAX)
    for column, reduced in zip(shared, joined.split([len(column) for column in shared]), strict=True):
        column.copy_(reduced)
