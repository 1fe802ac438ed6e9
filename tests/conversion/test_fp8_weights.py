import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import octavo
from octavo.integrations import RecipeState, load_checkpoint, save_checkpoint
from octavo.ops.fp8_weight import Fp8Weight
from octavo.ops.linear import _WeightCast
from octavo.optim import AdamW
from tests.support.checks import SAMPLES, assert_all_same, node_names, relative_error
from tests.support.models import tiny_model, tokens
from tests.support.sweeps import sweep

RECIPES = ["fp8-delayed", "fp8-block", "fp8", "fp8-rowwise"]
each_recipe = pytest.mark.parametrize("recipe", sweep(RECIPES, usual=RECIPES[:2]))
LEAN = {"second_moment": "factored", "in_backward": True}


def mlp(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 160), nn.Tanh(), nn.Linear(160, 136)).to(dtype)


def held(recipe="fp8", dtype=torch.float32, seed=0):
    return octavo.convert(mlp(dtype, seed), recipe, weights="fp8")


def batch(step=0):
    return torch.randn(24, 64, generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps):
    for step in steps:
        model(batch(step).to(model[0].weight.dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def stored(model):
    return [
        part.clone()
        for own in model.parameters()
        for part in ((own.codes, own.scales) if isinstance(own, Fp8Weight) else (own.data,))
    ]


def test_a_weight_becomes_the_nearest_e4m3_values_and_stays_the_same_parameter():
    model = mlp()
    weight, before, calls = model[0].weight, model[0].weight.detach().numpy().copy(), []
    weight.register_hook(calls.append)
    weight.tag = "kept"
    octavo.convert(model, "fp8", weights="fp8")
    scales = 2 ** np.ceil(np.log2(np.abs(before).max(1, keepdims=True) / 448))
    expected = (before / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
    assert np.array_equal(model.state_dict()["0.weight"].numpy(), expected)
    model(batch()).sum().backward()
    assert (model[0].weight is weight, weight.tag, len(calls)) == (True, "kept", 1)
    octavo.revert(model)
    assert (model[0].weight is weight, type(weight), type(model[0])) == (True, nn.Parameter, nn.Linear)
    assert np.array_equal(weight.detach().numpy(), expected)


@each_recipe
def test_the_gemms_follow_float64_and_cast_no_weight(recipe, monkeypatch):
    monkeypatch.delattr(_WeightCast, "__init__")
    octavo.kernels.runtime.registry.reset()
    model, exact, results = held(recipe), mlp(torch.float64), []
    exact.load_state_dict(model.state_dict())
    for each, x in ((model, batch()), (exact, batch().double())):
        y = each(x.requires_grad_())
        y.square().sum().backward()
        results.append([y, x.grad, *(own.grad for own in each.parameters())])
    assert all(1e-4 < relative_error(*pair) < 0.09 for pair in zip(*results, strict=True))


@each_recipe
@pytest.mark.parametrize("options", [{}, LEAN])
def test_a_run_resumes_from_plain_values_bit_for_bit(recipe, options):
    model, resumed = held(recipe, torch.bfloat16), held(recipe, torch.bfloat16, seed=1)
    with torch.no_grad():
        model[0].weight.copy_(torch.zeros(()))
    optimizer, other = (AdamW(each.parameters(), 0.02, **options) for each in (model, resumed))
    train(model, optimizer, range(3))
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    octavo.load_scaling_state(resumed, octavo.scaling_state(model))
    other.load_state_dict(optimizer.state_dict())
    assert_all_same(stored(resumed), stored(model))
    for pair in ((model, optimizer), (resumed, other)):
        train(*pair, range(3, 5))
    assert_all_same(stored(resumed), stored(model))
    assert model[0].weight.abs().mean() > 0.01


@each_recipe
def test_a_recipe_state_makes_a_plain_model_hold_its_weights_again(recipe):
    model, plain = held(recipe), mlp(seed=1)
    plain.load_state_dict(model.state_dict())
    RecipeState(plain).load_state_dict(RecipeState(model).state_dict())
    assert_all_same(stored(plain), stored(model))
    assert plain[0].recipe == model[0].recipe


def test_a_sharded_checkpoint_holds_such_weights_and_a_factored_moment(tmp_path):
    models = held(), held(seed=1)
    pairs = [(model, AdamW(model.parameters(), 0.02, **LEAN)) for model in models]
    train(*pairs[0], range(2))
    save_checkpoint(tmp_path / "saved", *pairs[0])
    load_checkpoint(tmp_path / "saved", *pairs[1])
    for pair in pairs:
        train(*pair, range(2, 4))
    assert_all_same(*map(stored, models))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-block"])
@pytest.mark.parametrize("second_moment", ["full", "factored"])
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_steps_far_below_a_code_add_up_also_among_the_subnormals(recipe, second_moment, start):
    layer = nn.Linear(128, 128, bias=False)
    nn.init.constant_(layer.weight, start).data[:, 0] = 400
    octavo.convert(layer, recipe, weights="fp8")
    rate = 2e-3 if start else 4e-5  # a code's step is 0.125 and 0.002
    optimizer = AdamW(layer.parameters(), rate, weight_decay=0, second_moment=second_moment, maximize=True)
    layer.weight.grad = torch.ones(128, 128)
    for _ in range(40):
        optimizer.step()
    assert (layer.weight[:, 1:].mean().item() - start) == pytest.approx(40 * rate, rel=0.04)


def test_what_lasts_between_steps_is_under_2_2_bytes_a_parameter():
    layer = octavo.convert(nn.Linear(256, 256, bias=False), weights="fp8")
    optimizer = AdamW(layer.parameters(), **LEAN)
    layer(torch.ones(2, 256)).sum().backward()
    optimizer.step()
    lasting = [*stored(layer), *optimizer.state[layer.weight].values()]
    assert layer.weight.grad is None
    assert sum(own.nbytes for own in lasting) < 2.2 * 256 * 256


@each_recipe
def test_half_blocks_give_the_bits_of_the_separate_fused_ops(recipe):
    results = []
    for hooked in (False, True):
        model = tiny_model("Llama", hidden_size=64, intermediate_size=96, head_dim=16)
        octavo.convert(model.train(), recipe, fuse=True, weights="fp8")
        for layer in model.model.layers if hooked else ():
            layer.mlp.down_proj.register_forward_hook(lambda *_: None)
        loss = model(tokens(), labels=tokens()).loss
        assert any("_AfterFunction" in name for name in node_names(loss)) != hooked
        loss.backward()
        results.append([loss, *(own.grad for own in model.parameters())])
    assert_all_same(*results)


@pytest.mark.parametrize(
    "context", [lambda: FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu]
)
def test_dispatch_modes_and_saved_tensor_hooks_see_the_same_layer(context):
    def gradients():
        model, x = held(), batch().requires_grad_()
        model(x).square().sum().backward()
        return [x.grad, *(own.grad for own in model.parameters())]

    expected = gradients()
    with context():
        actual = gradients()
    assert all(relative_error(*pair) < 1e-3 for pair in zip(actual, expected, strict=True))


def test_the_monitor_reads_such_weights():
    model, records = held(), []
    with octavo.Monitor(model, every=1, callback=records.append) as monitor:
        train(model, AdamW(model.parameters(), **LEAN), [0])
        monitor.step()
    assert "weight" in str(records)
    assert "fault" not in str(records)


def test_a_compiled_model_trains_alike():
    models = held(), held()
    for model, run in zip(
        models, (models[0], torch.compile(models[1], backend="aot_eager", fullgraph=True)), strict=True
    ):
        optimizer = AdamW(model.parameters(), 0.02, **LEAN)
        for step in range(2):
            run(batch(step)).square().mean().backward()
            optimizer.step()
    assert relative_error(*(own.state_dict()["0.weight"] for own in models)) < 0.01
    assert relative_error(models[1].state_dict()["0.weight"], mlp()[0].weight) > 0.1


@each_recipe
def test_the_export_has_the_codes_that_trained(recipe, tmp_path):
    model = held(recipe)
    train(model, AdamW(model.parameters(), 0.02), range(2))
    octavo.export(model, tmp_path / "out")
    tensors = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    assert tensors["2.weight"].view(torch.uint8).equal(model[2].weight.codes)
    assert tensors["2.weight_scale"].equal(model[2].weight.scales)
    expected = model.eval()(batch())
    assert relative_error(octavo.pack(model, "int8")(batch()), expected) < 0.06


def test_copies_moves_and_loads_keep_the_codes():
    model, file = held("fp8-block"), io.BytesIO()
    torch.save(model, file)
    with torch.device("meta"):
        empty, assigned = held("fp8-block"), held("fp8-block")
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assigned.load_state_dict(model.state_dict(), assign=True)
    copies = [
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        empty,
        assigned,
    ]
    before = stored(model)
    for each in copies:
        assert_all_same(stored(each), before)
        train(each.bfloat16(), AdamW(each.parameters(), 0.02), [0])
        assert (type(each[0].weight), each[0].weight.dtype) == (Fp8Weight, torch.bfloat16)
        assert not each[0].weight.codes.equal(before[0])
    assert_all_same(stored(model), before)


@pytest.mark.parametrize("then_load", [False, True])
def test_a_write_to_the_state_dict_warns_unless_it_is_loaded(then_load, recwarn):
    layer = octavo.convert(nn.Linear(32, 32), weights="fp8")
    state = layer.state_dict()
    layer(torch.ones(32))
    state["weight"].copy_(torch.eye(32))
    if then_load:
        layer.load_state_dict(state)
    layer(torch.ones(32))
    assert sum("changed in place" in str(each.message) for each in recwarn) == (not then_load)


def test_the_original_weights_load_into_a_converted_model_that_is_in_use():
    model = held()
    before, output = stored(model), model(batch())
    model.load_state_dict(mlp().state_dict())
    assert_all_same(stored(model), before)
    model.bfloat16()
    assert {own.dtype for own in model.parameters()} == {torch.bfloat16}
    assert relative_error(model(batch().bfloat16()), output) < 0.05


def test_a_weight_and_its_views_read_as_their_values():
    model = held()
    weight, values = model[0].weight.detach(), model.state_dict()["0.weight"]
    assert (weight.tolist(), repr(weight[0])) == (values.tolist(), repr(values[0]))
    assert np.array_equal(weight.T.numpy(), values.T.numpy())
    assert not weight.numpy().flags.writeable
    assert_all_same([copy.deepcopy(weight.T), pickle.loads(pickle.dumps(weight.T))], [values.T] * 2)


def test_a_layer_that_an_override_keeps_in_high_precision_keeps_its_weight():
    model = octavo.convert(mlp(), "fp8", weights="fp8", overrides={"2": "bf16"})
    assert [type(model[index].weight) for index in (0, 2)] == [Fp8Weight, nn.Parameter]


def test_the_first_pickled_weight_still_loads():
    weight = pickle.loads((SAMPLES / "fp8-weight-v1.pickle").read_bytes())
    assert (isinstance(weight, nn.Parameter), type(weight)) == (True, Fp8Weight)
    assert (weight + 0).tolist() == [[0.5] * 32, [-3.0] * 32]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: torch.optim.AdamW(reversed(list(model.parameters()))).step(),
        lambda model: model[0].weight.data.mul_(2),
        lambda model: model[0].weight.data[0].zero_(),
        lambda model: model[0].weight.data.copy_(model[0].weight.data - 1e-5 * model[0].weight.grad),
        lambda model: setattr(model[0].weight, "data", torch.zeros(160, 64)),
        lambda model: octavo.tune(model, batch()),
    ],
)
def test_other_optimizers_and_writes_are_refused_and_change_nothing(change):
    model = held()
    model(batch()).sum().backward()
    before = stored(model)
    with pytest.raises(octavo.OctavoError, match="held as FP8"):
        change(model)
    assert_all_same(stored(model), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"recipe": name}, f"{name} is not") for name in ("bf16", "mxfp8", "int8", "nvfp4")),
        ({"overrides": {"2": "mxfp4"}}, "mxfp4 is not"),
        ({"merge_projections": True}, "merge_projections"),
        ({"weights": "int8"}, "fp8"),
        ({}, "still in use"),
    ],
)
def test_a_refused_conversion_changes_nothing(options, message):
    model = mlp()
    view = model[2].weight.T
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.convert(model, **{"weights": "fp8"} | options)
    assert (type(model[0]), type(model[0].weight), view.shape) == (nn.Linear, nn.Parameter, (160, 136))


def test_weights_that_cannot_be_held_are_named_and_shared_ones_stay_shared():
    model = nn.Sequential(nn.Embedding(32, 32), *(nn.Linear(32, 32) for _ in range(3)), nn.Linear(33, 4))
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    with pytest.warns(UserWarning, match="2 of the converted weights .* '1': another kind of layer"):
        octavo.convert(model, weights="fp8")
    assert [type(own.weight) is Fp8Weight for own in model] == [False, False, True, True, False]
    assert model[3].weight is model[2].weight
