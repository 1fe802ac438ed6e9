"""What test_llama_block.py runs in two real processes on gloo."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import octavo
from octavo.training.model import SIZES, Block
from tests.support import layers
from tests.support.checks import assert_all_same
from tests.support.process_group import run_checks

STEPS = range(3)


def blocks():
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(SIZES["tiny"]), Block(SIZES["tiny"]))


def sharded(recipe, compiled=False):
    model, mesh = octavo.convert(blocks(), recipe), init_device_mesh("cpu", (2,))
    for index, block in enumerate(model):
        model[index] = checkpoint_wrapper(block)
        if compiled:
            model[index].compile(fullgraph=True, backend="aot_eager")
        fully_shard(model[index], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run(model, steps, average=False):
    optimizer, outputs = layers.sgd(model), []
    for step in steps:
        x = layers.batch(2 * step + dist.get_rank(), 2, 20, 128) * (1 + step)
        outputs += layers.forward_backward(model, x)[:2]
        for parameter in model.parameters() if average else ():
            dist.all_reduce(parameter.grad.div_(2))
        optimizer.step()
    return outputs


def fsdp_equals_averaging_by_hand(recipe):
    plain = octavo.convert(blocks(), recipe)
    expected = run(plain, STEPS, average=True)
    for build in (sharded, functools.partial(sharded, compiled=True)):
        model = build(recipe)
        assert_all_same(run(model, STEPS[:2]), expected[:4])
        resumed = sharded(recipe)
        resumed.load_state_dict(model.state_dict())
        octavo.load_scaling_state(resumed, octavo.scaling_state(model))
        assert_all_same(run(resumed, STEPS[2:]), expected[4:])
        assert_all_same(octavo.scaling_state(resumed), octavo.scaling_state(plain))
    replicated = torch.nn.parallel.DistributedDataParallel(octavo.convert(blocks(), recipe))
    assert_all_same(run(replicated, STEPS), expected)
    assert_all_same(octavo.scaling_state(replicated), octavo.scaling_state(plain))


def sharded_layers_convert_and_revert():
    model, mesh = layers.mlp(), init_device_mesh("cpu", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    for change, duplicate in (
        (functools.partial(octavo.convert, recipe="mxfp8"), layers.mlp("mxfp8")),
        (octavo.revert, layers.mlp()),
    ):
        change(model)
        assert type(model[0]).__bases__[0] is FSDPModule
        assert_all_same(*(layers.forward_backward(each, layers.batch(0))[:2] for each in (model, duplicate)))


def amax_is_reduced_only_on_request():
    for reduce_amax in (False, True):
        layer = layers.layer(octavo.recipe("fp8-delayed", reduce_amax=reduce_amax))
        layer(torch.full((4, 48), 1.0 + dist.get_rank()))
        octavo.step(layer)
        assert octavo.scaling_state(layer)["input_history"][0] == (2 if reduce_amax else 1 + dist.get_rank())


def ranks_draw_different_random_bits():
    grad = layers.forward_backward(layers.layer("nvfp4"), layers.batch(0))[1]
    both = [torch.empty_like(grad) for _ in range(2)]
    dist.all_gather(both, grad)
    assert not torch.equal(*both)


CASES = {
    "fsdp_equals_averaging_by_hand-fp8-delayed": functools.partial(
        fsdp_equals_averaging_by_hand, "fp8-delayed"
    ),
    "fsdp_equals_averaging_by_hand-nvfp4": functools.partial(fsdp_equals_averaging_by_hand, "nvfp4"),
    "sharded_layers_convert_and_revert": sharded_layers_convert_and_revert,
    "amax_is_reduced_only_on_request": amax_is_reduced_only_on_request,
    "ranks_draw_different_random_bits": ranks_draw_different_random_bits,
}


def main(folder, cases):
    return run_checks({name: CASES[name] for name in cases}, 2, folder)
