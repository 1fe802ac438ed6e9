"""`te.optimizers` against Adam and SGD written out in float64."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import octavo
import octavo.te as te
from octavo.ops.fp8_weight import held_as_fp8
from octavo.te.optimizers import FusedAdam, FusedSGD
from tests.support.checks import SAMPLES, assert_all_same, assert_same_bits, relative_error
from tests.support.simulated_graphs import Graph

F32, BF16, F16, U8 = torch.float32, torch.bfloat16, torch.float16, torch.uint8
MASTERS = {"master_weights": True}
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 0.05, "weight_decay": 0.3}


def moments(first, second):
    return {"exp_avg_dtype": first, "exp_avg_sq_dtype": second}


def parameter(kind, shape=(6, 64), seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return nn.Parameter(held_as_fp8(values.bfloat16(), False) if kind == "codes" else values.to(kind))


def gradient(own, step):
    return torch.randn(own.shape, generator=torch.Generator().manual_seed(100 + step)).to(own.dtype)


def take_steps(optimizer, steps):
    for step in steps:
        for own in optimizer.param_groups[0]["params"]:
            own.grad = gradient(own, step)
        optimizer.step()


def adam(weight, grads, adam_w_mode=True, bias_correction=True, **_):
    lr, (beta1, beta2), eps, decay = SETTINGS.values()
    weight, first, second = weight.detach().double(), 0, 0
    for step, grad in enumerate(grads, 1):
        grad = grad.double() + (0 if adam_w_mode else decay * weight)
        first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad**2
        bias1, bias2 = (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)
        change = first / bias1 / ((second / bias2).sqrt() + eps) + (decay * weight if adam_w_mode else 0)
        weight = weight - lr * change
    return weight, first, second


def master_of(optimizer, own):
    master = optimizer.get_unscaled_state(own, "master_param") if optimizer.master_weights else own
    if master.dtype != torch.int16:
        return master
    bits = own.detach().float().view(torch.int32).numpy() + master.numpy()
    return torch.from_numpy(bits.view("float32"))


# The tolerance is relative to the change of the weights, so no update at all scores 1.
CASES = {
    "plain": (F32, {}, 1e-4),
    "l2": (F32, {"adam_w_mode": False}, 1e-4),
    "uncorrected": (F32, {"bias_correction": False}, 1e-4),
    "capturable": (BF16, MASTERS | {"capturable": True}, 1e-4),
    "own-master": (F32, MASTERS, 1e-4),
    "bf16-master": (BF16, MASTERS, 1e-4),
    "fp16-master": (F16, MASTERS | {"adam_w_mode": False}, 1e-4),
    "codes-master": ("codes", MASTERS | {"store_param_remainders": True}, 1e-4),
    "remainders": (BF16, MASTERS | {"store_param_remainders": True}, 1e-4),
    "small-master": (BF16, MASTERS | {"master_weight_dtype": F16}, 0.04),
    "fp16": (F16, {}, 0.04),
    "bf16-moments": (F32, moments(BF16, BF16), 0.01),
    "mixed-moments": (F32, moments(BF16, F16), 0.01),
    "8-bit-moments": (F32, moments(U8, U8), 0.1),
}


@pytest.mark.parametrize("case", CASES)
def test_adam_follows_float64_and_resumes_with_the_same_bits(case):
    kind, options, tolerance = CASES[case]
    weights = [parameter(kind), parameter(kind, (3, 40), 1)]
    starts = [own.detach().double() for own in weights]
    optimizer = FusedAdam(weights, **SETTINGS, **options)
    take_steps(optimizer, range(2))
    copies = copy.deepcopy(weights)
    resumed = FusedAdam(copies, **options)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    whole_copy = copy.deepcopy(optimizer)
    for each in (optimizer, resumed, whole_copy):
        take_steps(each, range(2, 4))
        assert each.param_groups[0]["step"] == 4
        assert_all_same(
            *([own.float() for own in one.param_groups[0]["params"]] for one in (each, optimizer))
        )
        assert_all_same(each.state_dict()["state"][1], optimizer.state_dict()["state"][1])
    for own, start in zip(weights, starts, strict=True):
        expected, *expected_moments = adam(start, [gradient(own, step) for step in range(4)], **options)
        master = master_of(optimizer, own)
        assert relative_error(master - start, expected - start) < tolerance
        for name, moment in zip(("exp_avg", "exp_avg_sq"), expected_moments, strict=True):
            assert relative_error(optimizer.get_unscaled_state(own, name), moment) < tolerance
        if kind == "codes":
            scales = (master.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
            assert torch.equal(own.float(), (master / scales).to(torch.float8_e4m3fn).float() * scales)
        elif case != "small-master":
            assert_same_bits(own, master.to(kind))


@pytest.mark.parametrize("kind", [BF16, "codes"])
@pytest.mark.parametrize("corrects", [True, False])
def test_without_masters_small_updates_add_up(kind, corrects):
    own = parameter(kind, (64, 128))
    start = own.detach().double()
    optimizer = FusedAdam([own], lr=2e-4, betas=(0, 0), bias_correction=corrects)
    for _ in range(100):
        own.grad = torch.ones(own.shape, dtype=BF16)
        optimizer.step()
    change = start - own.detach().double()
    assert change.mean().item() == pytest.approx(0.02, rel=0.1)
    assert change.std() < 0.08  # the same random bits in every step would move a few weights far


def test_decoupled_gradients_seeded_masters_and_groups():
    own, frozen, empty = parameter("codes"), parameter(F32).requires_grad_(False), parameter(F32, (0, 4))
    groups = [{"params": [own, frozen, empty], **SETTINGS}, {"params": []}]
    optimizer, start = FusedAdam(groups, use_decoupled_grad=True, **MASTERS), parameter(F32).detach()
    optimizer.initialize_state(own, store_param_remainders=False)
    optimizer.set_scaled_state(own, "master_param", start)
    own.grad, own.decoupled_grad, empty.decoupled_grad = gradient(own, 0), gradient(start, 1), empty.detach()
    optimizer.step()
    expected = adam(start, [own.decoupled_grad])[0]
    assert relative_error(optimizer.state[own]["master_param"] - start, expected - start) < 1e-4
    assert ([group["step"] for group in optimizer.param_groups], len(optimizer.state)) == ([1, 1], 2)
    optimizer.zero_grad(set_to_none=False)
    assert not own.decoupled_grad.any()
    optimizer.zero_grad()
    assert own.decoupled_grad is None
    assert own.grad.any()


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_loss_scaler_unscales_once_and_skips_overflows(capturable, unscales_first):
    own, scaler = parameter(F32), torch.amp.GradScaler("cpu")
    start, grads = own.detach().clone(), [gradient(own, step) for step in range(2)]
    optimizer = FusedAdam([own], **SETTINGS, capturable=capturable, adam_w_mode=False)
    for grad in (grads[0], grads[0] / 0, grads[1]):
        optimizer.zero_grad()
        scaler.scale((own * grad).sum()).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert relative_error(own - start, adam(start, grads, adam_w_mode=False)[0] - start) < 1e-4


def test_a_step_advances_the_delayed_scales_and_keeps_their_history():
    layer = te.Linear(32, 32, params_dtype=BF16, device="cpu")
    optimizer = FusedAdam(layer.parameters(), **MASTERS)
    for size in (3.0, 2.0):
        with te.autocast(recipe="fp8-delayed"):
            layer(torch.full((4, 32), size, dtype=BF16)).sum().backward()
        optimizer.step()
    (history,) = [own for name, own in octavo.scaling_state(layer).items() if "input_history" in name]
    assert history[:3].tolist() == [2, 3, 0]


def fused_adam_resumes_from_sharded_checkpoints(folder):
    """A check for `tests/integrations/ranks.py`. The last layer has one row, so some shards are empty."""
    mesh, x = init_device_mesh("cpu", (dist.get_world_size(),)), parameter(BF16, (4, 8)).detach()

    def build(options, is_sharded=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 1)).bfloat16()
        model = fully_shard(model, mesh=mesh) if is_sharded else model
        return model, FusedAdam(model.parameters(), **SETTINGS, **MASTERS, **options)

    def step(model, optimizer):
        model(x).sum().backward()
        grads = [own.grad.full_tensor() for own in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
        return grads

    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    for number, options in enumerate(
        [{}, {"store_param_remainders": True}, moments(F16, F16), moments(U8, U8)]
    ):
        (model, optimizer), path = build(options), folder / f"fused-adam-{dist.get_world_size()}-{number}"
        grads = [step(model, optimizer) for _ in range(2)]
        saved = {
            "plain": optimizer.state_dict(),
            "flat": get_optimizer_state_dict(model, optimizer, options=flat),
        }
        dcp.save(saved, checkpoint_id=path)
        (first, by_itself), (second, by_helpers) = build(options), build(options)
        loaded = {
            "plain": by_itself.state_dict(),
            "flat": get_optimizer_state_dict(second, by_helpers, options=flat),
        }
        dcp.load(loaded, checkpoint_id=path)
        by_itself.load_state_dict(loaded["plain"])
        set_optimizer_state_dict(second, by_helpers, loaded["flat"], options=flat)
        for resumed in (first, second):
            resumed.load_state_dict(model.state_dict())
        results = []
        for pair in ((model, optimizer), (first, by_itself), (second, by_helpers)):
            last = step(*pair)
            states = pair[1].state_dict()["state"].values()
            results.append([own.to_local() for state in states for own in state.values()])
            assert_all_same(results[-1], results[0])
        if not options:
            starts = build({}, False)[0].parameters()
            for state, start, *own in zip(states, starts, *grads, last, strict=True):
                assert relative_error(state["master_param"].full_tensor(), adam(start, own)[0]) < 1e-6


def sample_optimizer():
    weights = [parameter(BF16, (2, 4)), parameter(F32, (3,), 1)]
    return FusedAdam(weights, **SETTINGS, **MASTERS), weights


@pytest.mark.parametrize("as_transformer_engine_saves", [False, True])
def test_the_stored_state_resumes(as_transformer_engine_saves):
    """The sample is `sample_optimizer`'s state after steps 0 and 1."""
    with safe_open(SAMPLES / "fused-adam-state-v1.safetensors", "pt") as file:
        names = "exp_avg", "exp_avg_sq", "master_param"
        state = {key: {name: file.get_tensor(f"{key}.{name}") for name in names} for key in range(2)}
        groups = json.loads(file.metadata()["param_groups"])
    optimizer, weights = sample_optimizer()
    expected = [adam(own, [gradient(own, step) for step in range(3)])[0] for own in weights]
    weights[1].data.copy_(state[1]["master_param"])
    if as_transformer_engine_saves:  # with no version, and a stale master for a float32 weight
        del groups[0]["state_version"]
        state[1]["master_param"].zero_()
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    take_steps(optimizer, [2])
    assert max(map(relative_error, [master_of(optimizer, own) for own in weights], expected)) < 1e-6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(state_version=2), "upgrade Octavo"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "other groups"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.zeros(1)), r"shape \[3\]"),
        (lambda saved: saved["state"][1].update(step=torch.zeros(())), "like the one that saved"),
        (lambda saved: saved["state"][0].update(master_param=torch.zeros(2, 4).short()), "must be floats"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    optimizer, _ = sample_optimizer()
    saved = copy.deepcopy(optimizer.state_dict())
    take_steps(optimizer, [0])
    before = copy.deepcopy(optimizer.state_dict())
    damage(saved)
    with pytest.raises(octavo.OctavoError, match=message):
        optimizer.load_state_dict(saved)
    assert_all_same(optimizer.state_dict()["state"][0], before["state"][0])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize(
    ("bad", "grad", "message"),
    [
        (parameter(torch.float64), torch.zeros(6, 64), "float64"),
        (parameter(F32), torch.zeros(6, 64).to_sparse(), "sparse"),
        (parameter(F32), torch.zeros(64), r"shape \[64\]"),
        (parameter("codes", (6, 40)), torch.zeros(6, 40), "needs master_weights"),
    ],
)
def test_a_step_that_raises_changes_nothing(bad, grad, message):
    good = parameter(F32)
    good.decoupled_grad, bad.decoupled_grad = gradient(good, 0), grad
    with pytest.raises(octavo.OctavoError, match=message):
        FusedAdam([{"params": [good]}, {"params": [bad]}], use_decoupled_grad=True).step()
    assert torch.equal(good, parameter(F32))


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"betas": (0.9, 1)},
        moments(U8, F32),
        MASTERS | {"master_weight_dtype": BF16},
        MASTERS | {"capturable": True, "store_param_remainders": True},
    ],
)
def test_refusals(options):
    with pytest.raises(octavo.OctavoError):
        FusedAdam([parameter(F32)], **options)


def test_only_a_capturable_step_may_be_captured_and_its_replays_count(monkeypatch):
    monkeypatch.setattr("octavo.te.optimizers.is_capturing", lambda device: True)
    own, graph = parameter(BF16), Graph()
    own.grad = gradient(own, 0)
    expected = adam(own, [own.grad] * 3)[0]
    with pytest.raises(octavo.OctavoError, match="capturable=True"):
        FusedAdam([own]).step()
    optimizer = FusedAdam([own], **SETTINGS, **MASTERS, capturable=True)
    optimizer.initialize_state(own, False)
    first = copy.deepcopy(optimizer.state_dict())
    with octavo.backend("reference"), graph:
        optimizer.step()
    optimizer.load_state_dict(first)
    for _ in range(3):
        graph.replay()
    assert relative_error(master_of(optimizer, own), expected) < 1e-6


def test_sgd_follows_float64():
    own = parameter(F32)
    optimizer = FusedSGD([own], 0.1, 0.9, weight_decay=0.2, set_grad_none=False)
    expected, velocity = own.detach().double(), 0
    for step in range(3):
        velocity = 0.9 * velocity + gradient(own, step) + 0.2 * expected
        expected = expected - 0.1 * velocity
    take_steps(optimizer, range(3))
    optimizer.zero_grad()
    assert relative_error(own, expected) < 1e-6
    assert not own.grad.any()


@pytest.mark.gpu
def test_a_captured_step_counts_on_the_device():
    own = nn.Parameter(parameter(BF16).detach().cuda())
    optimizer, graph = FusedAdam([own], **SETTINGS, **MASTERS, capturable=True), torch.cuda.CUDAGraph()
    own.grad = gradient(own, 0).cuda()
    expected = adam(own, [own.grad] * 3)[0]
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(2):
        graph.replay()
    assert relative_error(master_of(optimizer, own), expected) < 1e-6
