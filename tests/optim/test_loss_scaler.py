import copy
import functools
import gc
import math
import pickle
import re
import runpy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.optim import AdamW, LossScaler
from tests.support import layers
from tests.support.checks import ROOT, assert_all_same

OPTIMIZERS = [AdamW, torch.optim.AdamW, functools.partial(torch.optim.AdamW, fused=True)]


def step(model, optimizer, scaler, x, clip=False):
    optimizer.zero_grad()
    scaler.scale(model(x).float().square().mean()).backward()
    if clip:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_scale_that_keeps_changing_leaves_delayed_training_bit_identical(device, frozen):
    def train(scaler):
        model = layers.mlp("fp8-delayed").to(device)
        model[2].requires_grad_(not frozen)
        optimizer = AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
        for number in range(5):
            step(model, optimizer, scaler, layers.batch(number).to(device))
        return flat_weights(model)

    options = {"init_scale": 1.0, "growth_factor": 16.0, "growth_interval": 1}
    unscaled = train(LossScaler(enabled=False))
    assert_all_same([train(LossScaler(**options))], [unscaled])
    assert not torch.equal(train(torch.amp.GradScaler(device, **options)), unscaled)


def flat_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("build", OPTIMIZERS)
def test_an_overflow_skips_the_step_and_stays_out_of_the_history(device, build):
    model, scaler = layers.mlp("fp8-delayed").to(device), LossScaler(init_scale=8)
    optimizer, x = build(model.parameters()), layers.batch(0).to(device)
    step(model, optimizer, scaler, x)
    weights, state = flat_weights(model), octavo.scaling_state(model)
    assert scaler.overflow is None
    broken = x * 1000
    broken[0, 0] = math.inf
    step(model, optimizer, scaler, broken)
    for index in (0, 2):
        state[f"{index}.grad_output_history"] /= 2
        state[f"{index}.scales"][2] *= 2
    assert_all_same(octavo.scaling_state(model), state)
    assert torch.equal(flat_weights(model), weights)
    assert (scaler.get_scale(), scaler.overflow.layer) == (4, "parameter 3 of group 0")
    step(model, optimizer, scaler, x)
    assert scaler.overflow is None
    assert not torch.equal(flat_weights(model), weights)


def test_a_scale_set_by_hand_is_followed_and_powers_of_two_stay_so():
    cast = octavo.Cast("e5m2", scale="pow2", delayed=octavo.Delayed())
    model = layers.layer(
        octavo.Recipe(octavo.Product(None, cast), octavo.Product(cast, None), octavo.Product())
    )
    optimizer, scaler = layers.sgd(model), LossScaler(init_scale=1)
    scaler.scale(model(layers.batch(0).requires_grad_()).sum()).backward()
    scaler.step(optimizer)
    before = octavo.scaling_state(model)
    scaler.update(3)
    after = octavo.scaling_state(model)
    assert after["grad_output_history"][0] == 3
    assert (before["scales"] / after["scales"]).tolist() == [1, 4]


class Backwards(nn.Module):
    """Its layers run in the reverse of the order in which they are defined."""

    def __init__(self):
        super().__init__()
        self.last, self.middle, self.first = (nn.Linear(48, 48) for _ in range(3))

    def forward(self, x):
        return self.last(self.middle(self.first(x).relu()).relu())


def poison_output_gradient(layer):
    layer.register_forward_hook(
        lambda _, x, y: y.register_hook(lambda grad: grad * math.inf) and None, prepend=True
    )


def poison_weight_gradient(layer):
    layer.weight.register_hook(lambda grad: grad * math.inf)


@pytest.mark.parametrize("name", ["first", "middle", "last"])
@pytest.mark.parametrize(
    ("poison", "tensor"),
    [
        (lambda layer: layer.weight.data.mul_(1e6), "output"),
        (poison_output_gradient, "output gradient"),
        (poison_weight_gradient, "parameter gradient"),
    ],
)
def test_an_overflow_is_traced_to_where_it_arose(name, poison, tensor):
    model = octavo.convert(Backwards(), "fp16")
    optimizer, scaler = AdamW(model.parameters()), LossScaler(model, init_scale=4)
    poison(getattr(model, name))
    step(model, optimizer, scaler, layers.batch(0) * 10, clip=True)
    assert (scaler.overflow.layer, scaler.overflow.tensor) == (name, tensor)
    assert str(scaler.overflow) == f"the {tensor} of {name}"


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_does_not_confuse_the_order_of_layers(reentrant):
    def recomputed(x):
        for layer in (model.first, model.middle, model.last):
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    model = Backwards()
    scaler = LossScaler(model)
    poison_weight_gradient(model.middle)
    poison_weight_gradient(model.first)
    step(recomputed, AdamW(model.parameters()), scaler, layers.batch(0).requires_grad_())
    assert scaler.overflow.layer == "middle"


def test_it_rescues_fp16_gradients_that_would_vanish():
    grads = []
    for recipe, enabled in (("fp32", False), ("fp16", False), ("fp16", True)):
        model, scaler = layers.layer(recipe), LossScaler(enabled=enabled)
        scaler.scale(model(layers.batch(0)).sum() * 2**-26).backward()
        scaler.unscale_(layers.sgd(model))
        grads.append(model.weight.grad * 2**26)
    assert not grads[1].any()
    torch.testing.assert_close(grads[2], grads[0], rtol=0, atol=0.01)


def test_the_manuals_table_is_what_the_example_measures():
    measured = runpy.run_path(ROOT / "examples" / "loss_scaling.py")["table"]()
    manual = (ROOT / "docs" / "optimizer.md").read_text()
    errors = [[int(each) for each in re.findall(r"\| (\d+)%", text)] for text in (measured, manual)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05, abs=1)


def test_its_hooks_do_not_hinder_copies_or_compiling_and_leave_with_it():
    model = layers.mlp("fp8-delayed")
    scaler = LossScaler(model, growth_interval=1)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    step(compiled, AdamW(model.parameters()), scaler, layers.batch(0) * math.inf)
    assert scaler.overflow.layer == "2"
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other(layers.batch(0)).sum().backward()
    restored = LossScaler()
    restored.load_state_dict(scaler.state_dict())
    assert restored.get_scale() == pickle.loads(pickle.dumps(scaler)).get_scale() == 2**15
    del scaler
    gc.collect()
    assert not model[0]._forward_hooks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LossScaler("cuda"), "needs no device"),
        (lambda: LossScaler(init_scale=0), "init_scale"),
        (lambda: LossScaler(growth_factor=1), "growth_factor"),
        (lambda: LossScaler(backoff_factor=2), "backoff_factor"),
        (lambda: LossScaler().step(layers.sgd(layers.mlp())), "No loss has been scaled"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(octavo.OctavoError, match=message):
        call()


def test_an_amax_that_awaits_its_step_follows_a_new_scale_too():
    model, scaler = layers.layer("fp8-delayed"), LossScaler(init_scale=1)
    optimizer = layers.sgd(model)
    step(model, optimizer, scaler, layers.batch(0))
    scaler.scale(3 * model(layers.batch(1)).sum()).backward()  # the output's gradient is 3 everywhere
    scaler.update(4)
    octavo.step(model)
    assert octavo.scaling_state(model)["grad_output_history"][0] == 3 * 4
