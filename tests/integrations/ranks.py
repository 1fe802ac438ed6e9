"""What test_ranks.py runs in real processes on gloo: first two ranks, then three.

Every rank also trains the whole model on the whole batch alone, which is the oracle.
`python -m tests.integrations.ranks EMPTY_FOLDER [CHECK...]` prints the figures in docs/distributed.md.
"""

import contextlib
import functools
import io
import json
import math
import os
import runpy
import signal
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import octavo
from octavo.cli import main as command
from octavo.cli.training_view import TrainingView
from octavo.integrations import (
    check_ranks_agree,
    exchange_gradients_in_8_bits,
    gather_weights_in_8_bits,
    load_checkpoint,
    save_checkpoint,
)
from octavo.kernels.runtime.backends import load_backend
from octavo.nn.shards import local_part
from octavo.optim import AdamW, LossScaler
from octavo.training.builtin import BuiltIn
from octavo.training.model import ByteLlama, Size
from octavo.training.parallel import shard_loaded
from tests.support import layers
from tests.support.chats import save_chat_model, sums, write_lines
from tests.support.checks import ROOT, assert_all_same, relative_error
from tests.support.process_group import PASSED, run_checks
from tests.te.tensor_parallel import (
    te_ranks_gather_norm_outputs_reduce_amaxes_and_refuse_uneven_rows,
    te_tensor_parallel_layers_equal_whole_ones,
)
from tests.te.test_cross_entropy import cross_entropy_spans_a_split_vocabulary
from tests.te.test_optimizers import fused_adam_resumes_from_sharded_checkpoints
from tests.tuning.fake_timer import install

# Six heads split among two ranks or three; a shard of the MLP ends inside a tile.
SIZE = Size(width=48, layers=1, ffn=156, heads=6)
TEXT = torch.tensor(list("".join(f"{n} times {n} is {n * n}.\n" for n in range(200)).encode()))


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def llama(recipe, fuse=False):
    torch.manual_seed(0)
    return octavo.convert(ByteLlama(SIZE), recipe, fuse=fuse)


def ddp(model, in_8_bits=False):
    model = DistributedDataParallel(model, bucket_cap_mb=0.05)
    if in_8_bits:
        exchange_gradients_in_8_bits(model)
    return model


def fsdp(model, in_8_bits=False, **options):
    for module in (*getattr(model, "layers", ()), model):
        fully_shard(module, **{"mesh": mesh()} | options)
    if in_8_bits:
        assert gather_weights_in_8_bits(model)
    return model


def tensor_parallel(model, sequence=False, over=None):
    between = Shard(1) if sequence else Replicate()
    plan = {f"layers.0.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"layers.0.*.{name}_proj": RowwiseParallel(output_layouts=between) for name in ("o", "down")}
    if sequence:
        gathered = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan |= dict.fromkeys(("layers.0.self_attn", "layers.0.mlp"), gathered)
        plan |= dict.fromkeys(("layers.0.*_layernorm", "norm"), SequenceParallel())
        plan["embed_tokens"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
        plan["lm_head"] = ColwiseParallel(input_layouts=between, output_layouts=Replicate())
    with warnings.catch_warnings(action="ignore"):  # not every module has every projection
        return parallelize_module(model, over or mesh(), plan)


def adamw(model, state_format="fp32"):
    return AdamW(model.parameters(), lr=3e-3, eps=1e-6, state_format=state_format)


def train(model, optimizer, steps, split=True):
    """The mean loss over all ranks at each step."""
    losses = []
    for step in steps:
        starts = torch.randint(len(TEXT) - 25, (6, 1), generator=torch.Generator().manual_seed(step))
        batch = TEXT[starts + torch.arange(25)]
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()] if split else batch
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    losses = torch.stack(losses)
    if split:
        dist.all_reduce(losses.div_(dist.get_world_size()))
    return losses


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def weights(model):
    return torch.cat([whole(parameter).flatten() for parameter in model.parameters()])


class Traffic(TorchDispatchMode):
    """The bytes that this rank sends, as a ring would, in each kind of collective."""

    def __init__(self):
        super().__init__()
        self.sent = {}

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "c10d":
            name, ranks = op.overloadpacket.__name__.strip("_"), dist.get_world_size()
            nbytes = sum(each.nbytes for each in tree_leaves(arguments[0]))
            rounds = 2 if name == "allreduce" else 1
            self.sent[name] = self.sent.get(name, 0) + rounds * nbytes * (ranks - 1) / ranks
        return op(*arguments, **options or {})


def every_mode_follows_one_process(folder):
    modes = {
        "ddp": (ddp, True),
        "fsdp": (fsdp, True),
        "tensor": (tensor_parallel, False),
        "sequence": (functools.partial(tensor_parallel, sequence=True), False),
    }
    in_8_bits = {
        "fsdp": (functools.partial(fsdp, in_8_bits=True), True),
        "exchange": (functools.partial(ddp, in_8_bits=True), True),
    }
    for recipe, state_format, steps in (("fp32", "fp32", range(4)), ("fp8-delayed", "fp8", range(20))):
        alone = llama(recipe)
        expected = train(alone, adamw(alone, state_format), steps, split=False)
        assert expected[-1] < 0.9 * expected[0]
        for name, (spread, split) in (modes if recipe == "fp32" else modes | in_8_bits).items():
            model = spread(llama(recipe))
            losses = train(model, adamw(model, state_format), steps, split)
            deviation = (losses / expected - 1).abs().max()
            note(f"{name} {recipe}: loss within {deviation:.2e}")
            assert deviation < (1e-5 if recipe == "fp32" else 0.01), name
            if recipe == "fp32":
                assert relative_error(weights(model), weights(alone)) < 1e-5, name
            dist.broadcast(first := weights(model), 0)
            assert torch.equal(first, weights(model)), f"replicas drifted apart under {name}"


def fused_models_spread_too(folder):
    alone = llama("fp8-delayed", fuse=True)
    expected = train(alone, adamw(alone), range(4), split=False)
    sharded = [fsdp(llama("fp8-delayed", fuse=True), in_8_bits) for in_8_bits in (False, True)]
    losses = [train(model, adamw(model), range(4)) for model in sharded]
    assert torch.equal(*losses)
    for sequence in (False, True):
        model = tensor_parallel(llama("fp8-delayed", fuse=True), sequence)
        losses.append(train(model, adamw(model), range(4), split=False))
    torch.testing.assert_close(losses, [expected] * 4, rtol=0.01, atol=0)


def uneven_mlp(recipe):
    """The last weight has one row, so only the first rank holds any of it."""
    torch.manual_seed(0)
    return octavo.convert(nn.Sequential(nn.Linear(48, 301), nn.GELU(), nn.Linear(301, 1)), recipe)


def passes(model, steps=range(3), optimizer=None):
    optimizer, results = optimizer or torch.optim.AdamW(model.parameters(), lr=0.02, fused=True), []
    for step in steps:
        results += map(whole, layers.forward_backward(model, layers.batch(10 * step + dist.get_rank())))
        optimizer.step()
    return results


def fsdp_runs_every_recipe_and_codes_give_the_same_bits(folder):
    for recipe in octavo.RECIPES:
        plain, coded = (fsdp(uneven_mlp(recipe), reshard_after_forward=True) for _ in range(2))
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            names = gather_weights_in_8_bits(coded)
        has_codes = recipe in ("fp8", "fp8-delayed", "fp8-block", "mxfp4", "nvfp4")
        assert (names, len(warned)) == ((["0", "2"], 0) if has_codes else ([], 1)), recipe
        expected = passes(plain)
        assert_all_same(
            expected[:2], layers.forward_backward(uneven_mlp(recipe), layers.batch(dist.get_rank()))[:2]
        )
        if has_codes:
            assert_all_same(passes(coded), expected)
            assert_all_same(octavo.scaling_state(coded), octavo.scaling_state(plain))


def an_fsdp_with_other_internals_warns_once_and_gathers_as_usual(folder):
    plain, changed = (fsdp(uneven_mlp("fp8-delayed")) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam._init_extensions")
        with pytest.warns(UserWarning, match="cannot use FSDP2's parameter records") as warned:
            assert gather_weights_in_8_bits(changed) == []
    assert len(warned) == 1
    assert_all_same(passes(changed), passes(plain))


def codes_give_the_same_bits_when_backward_cannot_be_recognised(folder):
    plain, coded = (fsdp(uneven_mlp("fp8-delayed"), own, reshard_after_forward=True) for own in (False, True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("octavo.integrations.fsdp.graph_task_id", lambda: -1)
        assert_all_same(passes(coded), passes(plain))


def merged_projections_are_gathered_under_the_scale_that_they_share(folder):
    def trained(recipe, in_8_bits):
        torch.manual_seed(0)
        model = octavo.convert(ByteLlama(SIZE), recipe, fuse=True, merge_projections=True)
        optimizer, results = torch.optim.SGD(fsdp(model, in_8_bits).parameters(), 0.5), []
        for rows in TEXT[:54].view(3, 2, 9):
            optimizer.zero_grad()
            model(rows + dist.get_rank(), rows).backward()
            results += [whole(weight.grad) for weight in model.parameters()]
            optimizer.step()
        return results

    # Under nvfp4, q, k and v fill whole tiles, and gate and up do not.
    for recipe in ("fp8", "fp8-delayed", "nvfp4"):
        assert_all_same(trained(recipe, True), trained(recipe, False))


def gathered_codes_are_never_stale(folder):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": True}

    def poison(model):
        if dist.get_rank() == 1:
            model[0].weight._local_tensor[0, 0] = math.nan

    for recipe in ("fp8", octavo.recipe("fp8-delayed", overflow="rescale")):
        models = [fsdp(uneven_mlp(recipe), in_8_bits, **options) for in_8_bits in (False, True)]
        for change in (
            passes,
            lambda model: model[0].weight._local_tensor.data.mul_(100),
            lambda model: model.load_state_dict({key: 3 * each for key, each in model.state_dict().items()}),
            octavo.revert,
            functools.partial(octavo.convert, recipe="mxfp4"),
        ):
            for model in models:
                change(model)
            assert_all_same(*(layers.forward_backward(model, layers.batch(0))[:2] for model in models))
        poison(models[1])
        assert not models[1](layers.batch(0)).isfinite().any()


def codes_survive_recomputation_offloading_and_the_meta_device(folder):
    def recomputed(in_8_bits):
        model = llama("fp8-delayed")
        model.layers[0] = checkpoint_wrapper(model.layers[0])
        return fsdp(model, in_8_bits, offload_policy=CPUOffloadPolicy(pin_memory=False))

    def materialised(in_8_bits):
        with torch.device("meta"):
            model = llama("fp8-block")
        fsdp(model, in_8_bits).to_empty(device="cpu").load_state_dict(fsdp(llama("fp8-block")).state_dict())
        return model

    for build in (recomputed, materialised):
        assert torch.equal(*(train(model, adamw(model), range(3)) for model in (build(False), build(True))))


def other_kinds_of_layer_are_gathered_as_before(folder):
    def build():
        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(48, 2, 64, dropout=0.0)
        return octavo.convert(nn.Sequential(nn.Conv1d(24, 24, 3, padding=1), encoder), "fp8-delayed")

    coded = fsdp(build())
    assert gather_weights_in_8_bits(coded) == ["1.self_attn.out_proj", "1.linear1", "1.linear2"]
    assert_all_same(passes(coded), passes(fsdp(build())))


def codes_take_half_of_bf16s_bytes(folder):
    def block(recipe):
        return octavo.convert(ByteLlama(Size(192, 1, 384, 6)).layers[0], recipe)

    def sent(model, dtype=torch.float32):
        with Traffic() as traffic:
            model(torch.ones(1, 4, 192, dtype=dtype)).sum().backward()
        return sum(count for name, count in traffic.sent.items() if "reduce_scatter" not in name)

    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": True}
    for recipe in ("fp8", "fp8-block"):
        coded, plain = (sent(fsdp(block(recipe), in_8_bits, **options)) for in_8_bits in (True, False))
        note(f"all-gather {recipe}: {coded / plain:.4f}")
        assert 0.5 <= coded / plain <= 0.52
    coded, plain = sent(ddp(block("fp8"), True)), sent(ddp(block("fp8").bfloat16()), torch.bfloat16)
    note(f"exchange: {coded / plain:.4f}")
    assert 0.5 <= coded / plain <= 0.52


def the_exchange_feeds_its_error_back_and_passes_an_overflow_on(folder):
    model, ranks = ddp(nn.Linear(1001, 1, bias=False), in_8_bits=True), dist.get_world_size()

    def gradient(x):
        model.zero_grad()
        model(x).sum().backward()
        return model.module.weight.grad.clone()

    inputs = [layers.batch(rank, 1, 1001) for rank in range(ranks)]
    exact, own = torch.stack(inputs).mean(0), inputs[dist.get_rank()]
    grads = torch.stack([gradient(own) for _ in range(30)])
    assert 0.01 < relative_error(grads[0], exact) < 0.06
    assert relative_error(grads.mean(0), exact) < 0.003
    assert not gradient(own * (math.inf if dist.get_rank() == 1 else 1)).isfinite().all()
    assert relative_error(gradient(own), exact) < 0.06


def uneven_tensor_parallel_shards_match_plain_layers(folder):
    def compare(spread, shard_input=lambda x: x):
        alone, model, x = uneven_mlp("fp32"), spread(uneven_mlp("fp32")), layers.batch(0, 7, 48)
        x_spread = shard_input(x).requires_grad_()
        y = model(x_spread)
        y = y.full_tensor() if hasattr(y, "full_tensor") else y
        y.backward(layers.batch(-1, 7, 1))
        actual = [y, x_spread.grad, *(parameter.grad for parameter in model.parameters())]
        torch.testing.assert_close(list(map(whole, actual)), layers.forward_backward(alone, x))

    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    compare(lambda model: parallelize_module(model, mesh(), plan))
    by_token = functools.partial(distribute_tensor, device_mesh=mesh(), placements=[Shard(0)])
    compare(lambda model: distribute_module(model, mesh()), by_token)
    with pytest.raises(octavo.OctavoError, match="DTensors on one mesh"):
        distribute_module(uneven_mlp("fp8"), mesh())(layers.batch(0))


def fsdp_and_tensor_parallel_combine(folder):
    for shape in ((dist.get_world_size(), 1), (1, dist.get_world_size())):
        grid, results = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")), []
        for in_8_bits in (False, True):
            model = fsdp(tensor_parallel(llama("fp8"), over=grid["tensor"]), in_8_bits, mesh=grid["data"])
            results.append(train(model, adamw(model, "fp8"), range(2), split=False))
        assert torch.equal(*results)


def ranks_may_run_different_layers_and_no_collective_is_added(folder):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(48, 5), nn.Linear(48, 5)

        def forward(self, x):
            """FSDP itself needs every rank to have every gradient."""
            layer = self.second if dist.get_rank() % 2 else self.first
            return layer(x) + sum(0 * parameter.sum() for parameter in self.parameters())

    def build():
        torch.manual_seed(0)
        return octavo.convert(Branches(), "fp8-delayed")

    for model, allowed in ((build(), ()), (fsdp(build()), ("allgather_base", "reduce_scatter_base"))):
        optimizer = adamw(model, "fp8")
        with Traffic() as traffic:
            layers.forward_backward(model, layers.batch(0))
            optimizer.step()
        assert set(traffic.sent) == set(allowed)
    coded, plain = (passes(fsdp(build(), in_8_bits))[-6] for in_8_bits in (True, False))
    assert relative_error(coded, plain) < 0.1


def an_overflow_in_one_shard_skips_the_step_on_all(folder):
    model = fsdp(uneven_mlp("fp8-delayed"))
    optimizer, scaler, before = adamw(model, "fp8"), LossScaler(model), weights(model)
    scaler.scale(model(layers.batch(0)).sum() / 2**16).backward()
    model[2].weight.grad._local_tensor.fill_(math.inf)
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(weights(model), before)
    assert [int(state["step"]) for state in optimizer.state.values()] == [0] * 4
    assert not octavo.scaling_state(model)["0.input_history"].any()
    assert (scaler.get_scale(), scaler.overflow.layer == "2") == (2**15, dist.get_rank() == 0)


def ranks_that_disagree_all_raise(folder):
    model = fsdp(uneven_mlp("fp8" if dist.get_rank() == 0 else "fp8-block"))
    for check in (check_ranks_agree, gather_weights_in_8_bits):
        with pytest.raises(
            octavo.OctavoError, match="Ranks 0 and 1 differ in the recipe of '0': fp8 and fp8-b"
        ):
            check(model)
    ran = fsdp(uneven_mlp("fp8"))
    passes(ran, [0])
    with pytest.raises(octavo.OctavoError, match="has run already"):
        gather_weights_in_8_bits(ran)


def moments(optimizer):
    wide = AdamW([{"params": group["params"]} for group in optimizer.param_groups], state_format="fp32")
    wide.load_state_dict(optimizer.state_dict())
    states = wide.state_dict()["state"].values()
    return torch.cat([whole(state[key]).flatten() for key in ("exp_avg", "exp_avg_sq") for state in states])


def checkpoints_resume_exactly_and_on_another_number_of_ranks(folder):
    def build(spread=fsdp):
        model = spread(uneven_mlp("fp8-delayed"))
        return model, adamw(model, "fp8")

    flat = StateDictOptions(flatten_optimizer_state_dict=True)

    def stock_state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=flat), strict=True))

    def stock_load(path, model, optimizer):
        dcp.load(state := stock_state(model, optimizer), checkpoint_id=f"{path}-stock")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    if dist.get_world_size() == 3:
        saved = torch.load(folder / "expected-2", weights_only=True)
        plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        by_tensor = functools.partial(parallelize_module, device_mesh=mesh(), parallelize_plan=plan)
        for load, spread in (
            (stock_load, fsdp),
            *((load_checkpoint, each) for each in (fsdp, ddp, by_tensor)),
        ):
            model, optimizer = build(spread)
            load(folder / "ranks-2", model, optimizer)
            assert torch.equal(weights(model), saved["weights"])
            # In new blocks, only what lies 2**15 below a neighbour changes.
            assert relative_error(moments(optimizer), saved["moments"]) < 2e-4
            if load is load_checkpoint:
                assert torch.equal(octavo.scaling_state(model)["0.input_history"], saved["history"])
            passes(model, [0], optimizer)

    path, (model, optimizer) = folder / f"ranks-{dist.get_world_size()}", build()
    passes(model, range(2), optimizer)
    save_checkpoint(path, model, optimizer, extra={"step": 2})
    dcp.save(stock_state(model, optimizer), checkpoint_id=f"{path}-stock")
    dist.all_reduce(history := octavo.scaling_state(model)["0.input_history"], dist.ReduceOp.MAX)
    expected = {"weights": weights(model), "moments": moments(optimizer), "history": history}
    if dist.get_rank() == 0:
        torch.save(expected, folder / f"expected-{dist.get_world_size()}")
    with pytest.raises(octavo.OctavoError, match="a folder that all share"):
        save_checkpoint(folder / f"private-{dist.get_rank()}", model)
    resumed, resumed_optimizer = build()
    assert load_checkpoint(path, resumed, resumed_optimizer) == {"step": 2}
    assert_all_same(passes(resumed, range(2, 5), resumed_optimizer), passes(model, range(2, 5), optimizer))


def the_example_trains_and_resumes(folder):
    step, loss = runpy.run_path(ROOT / "examples" / "distributed.py")["train"]("cpu")
    assert (step, loss < 1) == (10 * (dist.get_world_size() - 1), True)


def run_command(line, at_step=None, action=None):
    """The status, and what this rank printed."""
    out, err, stepped = io.StringIO(), io.StringIO(), TrainingView.stepped

    def act(view, metrics):
        stepped(view, metrics)
        if metrics.step == at_step and dist.get_rank() == 1:
            action()

    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.setattr(TrainingView, "stepped", act)
        patch.setattr(BuiltIn, "sample_tokens", 2)
        for chart in ("curves", "heat_map"):  # drawing takes a second
            patch.setattr(f"octavo.insight.report.charts.{chart}", lambda *_: "")
        return command(line.split()), out.getvalue(), err.getvalue()


TRAIN = "train --model tiny --device cpu --steps 4 --batch-size 5 --seq-len 16 --data text.txt --json"


def losses_in(run):
    dist.barrier()
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def the_trainer_matches_one_process_and_resumes(folder):
    ranks, rank, exact = dist.get_world_size(), dist.get_rank(), f"{TRAIN} --recipe fp32 --accumulate 2"
    alone = json.loads(run_command(f"{exact} --out alone-{ranks}-{rank}")[1])
    expected = pytest.approx(losses_in(f"alone-{ranks}-0"), rel=1e-5)
    stop = {"at_step": 2, "action": lambda: signal.raise_signal(signal.SIGTERM)}
    for mode, other in (("ddp", "fsdp"), ("fsdp", "ddp")):
        if ranks == 2:
            assert run_command(f"{exact} --parallel {mode} --out {mode}", **stop)[0] == 143
            continue
        status, out, err = run_command(f"train --resume --json --parallel {other} --out {mode}")
        assert status == 0, err
        assert losses_in(mode) == expected
        if rank == 0:
            assert "Resuming after step 2" in err
            assert json.loads(out)["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-5)
            actual, wanted = (load_file(f"{run}/model/model.safetensors") for run in (mode, "alone-3-0"))
            torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4)
        else:
            assert out + err == "", err
    if ranks == 3:
        return
    for recipe in ("fp8-delayed", "fp16"):
        line = f"{TRAIN} --recipe {recipe} --parallel fsdp --optimizer-state fp8"
        assert run_command(f"{line} --out unbroken-{recipe}")[0] == 0
        assert run_command(f"{line} --out broken-{recipe}", **stop)[0] == 143
        assert run_command(f"train --resume --out broken-{recipe}")[0] == 0
        assert (
            len({Path(f"{run}-{recipe}/checkpoint/index.json").read_text() for run in ("broken", "unbroken")})
            == 1
        )
    for flags, message in (
        ("--out ddp", "already holds a run"),
        (f"--seed {rank}", "differ in --seed: 0 and 1"),
        ("--batch-size 1", "split among 2 ranks"),
    ):
        status, _, err = run_command(f"{TRAIN} --parallel ddp {flags}")
        assert (status, message in err) == (2, True), err
    with pytest.MonkeyPatch.context() as patch:  # the ranks' timers disagree about every layer
        install(patch).cost = lambda layer: 10.0 if rank else 0.1
        status, out, err = run_command(f"{TRAIN} --parallel fsdp --tune")
    assert (status, rank or json.loads(out)["coverage"]) == (0, 1), err


def chats_train_as_in_one_process(folder, name="chat", more=""):
    """A step's last batch has one row, so a rank goes without, and ranks differ in counted tokens."""
    if dist.get_rank() == 0:
        save_chat_model("chat")
        write_lines("chats.jsonl", [{"messages": chat} for chat in sums(14)])
    dist.barrier()
    line = (
        "train --model chat --data chats.jsonl --device cpu --recipe fp32 --lr 0.01 --epochs 2 --seq-len 128 "
        f"--batch-size 2 --accumulate 2 --eval-every 2 --checkpoint-activations {more}"
    )
    logs = []
    for run, flags in (
        (f"alone{dist.get_rank()}", ""),
        ("ddp", "--parallel ddp"),
        ("fsdp", "--parallel fsdp"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("octavo.training.huggingface.HuggingFace.sample_tokens", 2)
            patch.setattr("octavo.training.run._write_report", lambda *_: None)
            status, _, err = run_command(f"{line} {flags} --out {name}-{run}")
        assert status == 0, err
        assert dist.get_rank() or "5 rows, packed" in err, err
        dist.barrier()
        logs.append(
            [json.loads(each) for each in Path(f"{name}-{run}/metrics.jsonl").read_text().splitlines()]
        )
    assert "val_loss" in logs[0][1]
    torch.testing.assert_close(logs[1:], logs[:1] * 2, rtol=1e-4, atol=0)


def adapters_train_over_sharded_codes_as_in_one_process(folder):
    chats_train_as_in_one_process(folder, "lora", "--lora 3 --base-format nvfp4")
    adapters = [
        load_file(f"lora-{run}/adapter/adapter_model.safetensors") for run in ("alone0", "ddp", "fsdp")
    ]
    torch.testing.assert_close(adapters[1:], adapters[:1] * 2, rtol=0, atol=1e-3)
    model = octavo.load("chat", format="nvfp4")
    whole = sum(tensor.nbytes for tensor in model.model.layers.state_dict().values())
    shard_loaded(model, SimpleNamespace(size=2), torch.device("cpu"))
    local = sum(local_part(tensor, tensor).nbytes for tensor in model.model.layers.state_dict().values())
    assert local < 0.51 * whole


def a_rank_that_dies_ends_the_others_with_an_error(folder):
    line = f"{TRAIN} --parallel {'ddp' if dist.get_world_size() == 2 else 'fsdp'}"
    status, _, err = run_command(line, at_step=2, action=lambda: os._exit(0))
    assert (status, err.splitlines()[-1][:24]) == (1, "Error: Another rank died"), err


CHECKS = [
    every_mode_follows_one_process,
    fused_models_spread_too,
    fsdp_runs_every_recipe_and_codes_give_the_same_bits,
    merged_projections_are_gathered_under_the_scale_that_they_share,
    an_fsdp_with_other_internals_warns_once_and_gathers_as_usual,
    codes_give_the_same_bits_when_backward_cannot_be_recognised,
    gathered_codes_are_never_stale,
    codes_survive_recomputation_offloading_and_the_meta_device,
    other_kinds_of_layer_are_gathered_as_before,
    codes_take_half_of_bf16s_bytes,
    the_exchange_feeds_its_error_back_and_passes_an_overflow_on,
    uneven_tensor_parallel_shards_match_plain_layers,
    fsdp_and_tensor_parallel_combine,
    ranks_may_run_different_layers_and_no_collective_is_added,
    an_overflow_in_one_shard_skips_the_step_on_all,
    ranks_that_disagree_all_raise,
    checkpoints_resume_exactly_and_on_another_number_of_ranks,
    fused_adam_resumes_from_sharded_checkpoints,
    cross_entropy_spans_a_split_vocabulary,
    te_tensor_parallel_layers_equal_whole_ones,
    te_ranks_gather_norm_outputs_reduce_amaxes_and_refuse_uneven_rows,
    the_example_trains_and_resumes,
    the_trainer_matches_one_process_and_resumes,
    chats_train_as_in_one_process,
    adapters_train_over_sharded_codes_as_in_one_process,
    a_rank_that_dies_ends_the_others_with_an_error,
]
TWO_RANKS_SUFFICE = (
    te_tensor_parallel_layers_equal_whole_ones,
    te_ranks_gather_norm_outputs_reduce_amaxes_and_refuse_uneven_rows,
    fused_adam_resumes_from_sharded_checkpoints,
    chats_train_as_in_one_process,
    adapters_train_over_sharded_codes_as_in_one_process,
    fused_models_spread_too,
    an_fsdp_with_other_internals_warns_once_and_gathers_as_usual,
    codes_give_the_same_bits_when_backward_cannot_be_recognised,
    gathered_codes_are_never_stale,
    codes_survive_recomputation_offloading_and_the_meta_device,
    other_kinds_of_layer_are_gathered_as_before,
    fsdp_and_tensor_parallel_combine,
)


CASES = {
    f"{check.__name__}-{ranks}_ranks": (check, ranks)
    for ranks in (2, 3)
    for check in CHECKS
    if ranks == 2 or check not in TWO_RANKS_SUFFICE
}


def note(text):
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, {text}", flush=True)


def main(folder, only):
    """The outcomes of the cases whose names start with one of `only`, or of all."""
    load_backend("cpu")
    os.chdir(folder)
    Path("text.txt").write_bytes(bytes(TEXT[:1500].tolist()))
    # On three ranks, a check may read the checkpoints that it wrote on two.
    chosen = [CASES[name] for name in CASES if not only or name.startswith(tuple(only))]
    chosen += [(check, 2) for check, _ in chosen]
    outcomes = {}
    for ranks in (2, 3):
        checks = {
            name: functools.partial(check, folder)
            for name, (check, size) in CASES.items()
            if size == ranks and (check, size) in chosen
        }
        outcomes |= run_checks(checks, ranks, folder)
    return outcomes


if __name__ == "__main__":
    results = main(Path(sys.argv[1]).absolute(), sys.argv[2:])
    for case, outcome in results.items():
        print(f"{case}: {outcome}")
    sys.exit(set(results.values()) != {PASSED})
