"""Compares the ranks' step times through the process group's store, so that no rank waits for another."""

import torch.distributed as dist

_KEY = "octavo/monitor/{}"


def exchange(step: int, busy: float, oldest_step: int) -> list[float] | None:
    """Posts this rank's busy seconds a step, and on the first rank returns those of all ranks.

    It returns None on the other ranks, and until every rank has posted at `oldest_step` or later.
    """
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    store.set(_KEY.format(rank), f"{step} {busy}")
    keys = [_KEY.format(each) for each in range(dist.get_world_size())] if rank == 0 else []
    if len(keys) < 2 or not store.check(keys):
        return None
    posts = [value.split() for value in store.multi_get(keys)]
    return (
        [float(seconds) for _, seconds in posts] if all(int(at) >= oldest_step for at, _ in posts) else None
    )
