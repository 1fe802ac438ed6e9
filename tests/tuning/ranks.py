"""What test_ranks.py runs in two real processes on gloo. Their timers disagree about every layer."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import octavo
from tests.tuning.fake_timer import install
from tests.tuning.models import narrow_and_wide, only_wide_layers_gain, recipes


def main(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timeout
    )
    timer, x = install(pytest.MonkeyPatch()), torch.ones(2, 16)
    timer.cost = lambda layer: only_wide_layers_gain(layer) ** (-1 if rank else 1)
    model = octavo.convert(narrow_and_wide(), octavo.recipe("fp8-delayed", reduce_amax=True, name="shared"))
    replicated = torch.nn.parallel.DistributedDataParallel(model)

    if rank == 1:  # alone: any collective would pair up with the broadcast below
        with pytest.warns(UserWarning, match="for this rank alone"):
            assert octavo.tune(replicated, x).overrides["0"]
    plan = octavo.tune(replicated, x, group=dist.group.WORLD)
    assert recipes(plan.apply(replicated)) == {"0": None, "2": "shared", "4": "shared"}
    replicated(x).sum().backward()

    sharded = fully_shard(narrow_and_wide(), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(
        octavo.OctavoError, match="first rank.*is sharded" if rank else "^The model is sharded"
    ):
        octavo.tune(sharded, x, group=dist.group.WORLD)
    assert recipes(plan.apply(sharded)) == recipes(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
