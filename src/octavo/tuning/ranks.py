"""Gives all ranks the same plan. Timings are noisy, so ranks that measured separately would disagree."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

from octavo.core.errors import OctavoError, UsageError
from octavo.kernels.runtime.backends import is_distributed
from octavo.tuning.tuning_plan import TuningPlan


def agreed_plan(make: Callable[[], TuningPlan], group: Any) -> TuningPlan:
    """Call `make` on the group's first rank, and broadcast the plan or the failure to the other ranks.

    Without a group, this rank makes its own plan.
    """
    distributed = is_distributed()
    if group is None:
        if distributed and dist.get_world_size() > 1:
            warnings.warn(
                "This plan is for this rank alone, and others may choose differently; "
                "call tune(..., group=torch.distributed.group.WORLD) on every rank to get one plan.",
                stacklevel=3,
            )
        return make()
    if not distributed or not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"group must be a torch.distributed process group that this rank is in, not {group!r}."
        )
    if dist.get_rank(group) != 0:
        received = _broadcast(None, group)
        if isinstance(received, str):
            raise OctavoError(f"tune failed on the group's first rank: {received}")
        return received
    try:
        plan = make()
    except BaseException as error:  # the other ranks are waiting for the broadcast
        _broadcast(f"{type(error).__name__}: {error}", group)
        raise
    return _broadcast(plan, group)


def _broadcast(message: TuningPlan | str | None, group: Any) -> Any:
    box = [message]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def require_same(facts: Mapping[str, Any], group: Any, way_out: str) -> None:
    """Raise UsageError on every rank unless all have equal `facts`. It takes one collective.

    The keys name the facts in the message, and `way_out` is its advice. Of a tuple, only the first item is
    shown.
    """
    if not is_distributed():
        raise UsageError("There are no other ranks yet; call torch.distributed.init_process_group first.")
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, dict(facts), group=group)
    for rank, theirs in enumerate(everyone):
        for what in sorted(everyone[0].keys() | theirs.keys()):
            pair = everyone[0].get(what), theirs.get(what)
            if pair[0] != pair[1]:
                first, other = (each[0] if isinstance(each, tuple) else each for each in pair)
                raise UsageError(f"Ranks 0 and {rank} differ in {what}: {first} and {other}; {way_out}.")
