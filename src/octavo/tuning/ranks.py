"""One plan for all ranks. Timings are noisy, so ranks that measured for themselves would disagree."""

import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from octavo.core.errors import OctavoError, UsageError
from octavo.kernels.dispatch import is_distributed
from octavo.tuning.plan import TuningPlan


def agreed_plan(make: Callable[[], TuningPlan], group: Any) -> TuningPlan:
    """With a group, its first rank makes the plan and one broadcast takes it, or the failure, to the rest."""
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
    except BaseException as error:  # the others are waiting
        _broadcast(f"{type(error).__name__}: {error}", group)
        raise
    return _broadcast(plan, group)


def _broadcast(message: TuningPlan | str | None, group: Any) -> Any:
    box = [message]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]
