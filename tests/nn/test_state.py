"""State under recomputation, evaluation, copies and restarts."""

import copy
import functools
import io
import pickle

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.kernels.common.random_bits import operand_key
from tests.support import layers
from tests.support.cases import QUANTISED
from tests.support.checks import SAMPLES, assert_all_same, assert_same_bits
from tests.support.layers import batch, forward_backward, mlp, sgd, train, warmed

_RANDOM = octavo.Cast("e4m3", rounding="stochastic", delayed=octavo.Delayed(history=4))
ALL_RANDOM = octavo.Recipe(
    *[octavo.Product(_RANDOM, _RANDOM, rotate=rotate) for rotate in (False, False, True)]
)
STATEFUL = ["fp8-delayed", "nvfp4", ALL_RANDOM]
every_recipe = pytest.mark.parametrize("recipe", [*QUANTISED, ALL_RANDOM], ids=str)
stateful = pytest.mark.parametrize("recipe", STATEFUL, ids=str)


@every_recipe
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit_even_for_a_model_called_twice(recipe, reentrant):
    plain, recomputed = mlp(recipe), mlp(recipe)
    through = functools.partial(checkpoint, recomputed, use_reentrant=reentrant)
    expected = train(plain, sgd(plain), range(3), call=lambda x: plain(plain(x)))
    assert_all_same(
        train(recomputed, sgd(recomputed), range(3), call=lambda x: through(through(x))), expected
    )
    assert_all_same(octavo.scaling_state(recomputed), octavo.scaling_state(plain))


@pytest.mark.parametrize("recipe", octavo.RECIPES)
@pytest.mark.parametrize(
    "negate",
    [
        lambda layer: layer.weight.detach().copy_(-layer.weight.detach()),
        lambda layer: layer.weight.data.neg_(),
        lambda layer: layer.load_state_dict({"weight": -layer.weight}),
        lambda layer: torch.optim.SGD([layer.weight], lr=2.0, fused=True).step(),
    ],
    ids=["copy_", "data", "load_state_dict", "optimizer"],
)
def test_a_changed_weight_is_cast_afresh(recipe, negate):
    layer = layers.layer(recipe, bias=False)
    before = layer(batch(0))
    layer.weight.grad = layer.weight.detach().clone()
    negate(layer)
    assert torch.equal(layer(batch(0)), -before)


@every_recipe
def test_evaluation_between_steps_leaves_training_identical(recipe):
    (plain, plain_optimizer), (model, optimizer) = warmed(recipe), warmed(recipe)
    model.eval()
    forward_backward(model, batch(9) * 100)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(batch(9) * 100)
    model.train()
    assert_all_same(train(model, optimizer, range(3, 6)), train(plain, plain_optimizer, range(3, 6)))


@stateful
def test_stochastic_rounding_and_histories_move_on(recipe):
    model, optimizer = warmed(recipe)
    before = octavo.scaling_state(model)
    train(model, optimizer, [3])
    assert any(not torch.equal(value, before[key]) for key, value in octavo.scaling_state(model).items())


@every_recipe
def test_save_restart_and_resume_is_bit_exact(recipe):
    model, optimizer = warmed(recipe)
    forward_backward(model, batch(7) * 9)  # a micro-batch whose amax is still pending
    weights, state = save(model.state_dict()), save(octavo.scaling_state(model))
    resumed = mlp(recipe, seed=1)
    resumed.load_state_dict(load(weights))
    octavo.load_scaling_state(resumed, load(state))
    assert_all_same(train(resumed, sgd(resumed), range(3, 6)), train(model, optimizer, range(3, 6)))


@every_recipe
def test_state_dict_is_the_plain_models(recipe):
    (model, _), plain = warmed(recipe), mlp(seed=1)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True)
    model.load_state_dict(plain.state_dict(), strict=True)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert not list(model.buffers())


@stateful
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_trains_alike_and_shares_no_state(recipe, clone):
    model, optimizer = warmed(recipe)
    duplicate, before = clone(model), octavo.scaling_state(model)
    results = train(duplicate, sgd(duplicate), range(3, 6))
    assert_all_same(octavo.scaling_state(model), before)
    assert_all_same(results, train(model, optimizer, range(3, 6)))


@stateful
def test_an_averaged_copy_runs_and_leaves_the_model_alone(recipe):
    (plain, plain_optimizer), (model, optimizer) = warmed(recipe), warmed(recipe)
    averaged = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    for step in range(3, 6):
        assert_all_same(train(model, optimizer, [step]), train(plain, plain_optimizer, [step]))
        averaged.update_parameters(model)
        assert averaged(batch(0)).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_changing_dtype_leaves_scales_in_float32(dtype):
    model, _ = warmed()
    before = octavo.scaling_state(model)
    assert_all_same(octavo.scaling_state(model.to(dtype)), before)
    assert model(batch(0).to(dtype)).dtype == dtype


@every_recipe
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device_trains_like_any_other(recipe, assign):
    with torch.device("meta"):
        model = mlp(recipe)
        y = model(torch.empty(5, 48, requires_grad=True))
        y.sum().backward()
    assert (y.shape, model[0].weight.grad.shape) == ((5, 48), (64, 48))
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(mlp().state_dict(), assign=assign)
    expected = mlp(recipe)
    assert_all_same(train(model, sgd(model), range(3)), train(expected, sgd(expected), range(3)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("2.scales"), "lacks '2.scales'"),
        (lambda state: state.update(extra=torch.ones(1)), "no place for 'extra'"),
        (lambda state: state.update({"2.input_history": torch.ones(3)}), r"needs torch.float32 \[1024\]"),
        (lambda state: state["2.scales"].fill_(float("nan")), "damaged"),
        (lambda state: state["format_version"].fill_(2), "upgrade Octavo"),
        (lambda state: state.clear(), "not what octavo.scaling_state"),
    ],
)
def test_a_state_that_does_not_fit_loads_nothing(damage, message):
    state, model = octavo.scaling_state(warmed()[0]), mlp("fp8-delayed")
    damage(state)
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.load_scaling_state(model, state)
    assert_all_same(octavo.scaling_state(model), octavo.scaling_state(mlp("fp8-delayed")))


def test_version_1_state_opens():
    stored = load_file(SAMPLES / "scaling-state-v1.safetensors")
    model = octavo.convert(mlp(), octavo.recipe("fp8-delayed", history=4), overrides={"2": "nvfp4"})
    octavo.load_scaling_state(model, stored)
    state = octavo.scaling_state(model)
    assert_same_bits(state["0.input_history"], stored["0.input_history"])
    assert state["0.scales"][0] == torch.tensor(448.0) / stored["0.input_history"].max()
    assert state["2.backward_stream"][1] == 3


@pytest.mark.gpu
def test_state_follows_the_device():
    model, _ = warmed()
    before = octavo.scaling_state(model)
    after = octavo.scaling_state(nn.Sequential(*model).cuda())
    assert after["0.scales"].is_cuda
    assert_all_same(after, before)


def test_training_in_eval_mode_draws_new_bits_at_each_step():
    layer = layers.layer("nvfp4").eval()
    before = forward_backward(layer, batch(0))[1]
    torch.optim.SGD(layer.parameters(), lr=0.0).step()
    assert not torch.equal(forward_backward(layer, batch(0))[1], before)


def halfway_layer(size=64):
    """Its weights lie halfway between E2M1's 0 and 0.5, and it rounds both forward operands at random."""
    cast = octavo.Cast("e2m1", scale="none", rounding="stochastic")
    layer = layers.layer(octavo.Recipe(forward=octavo.Product(cast, cast)), size, size, bias=False)
    nn.init.constant_(layer.weight, 0.25)
    return layer


def test_the_operands_of_a_gemm_round_independently():
    """If they drew the same bits, x[i] and w[i] would round up together and double the diagonal."""
    y = halfway_layer()(torch.full((64, 64), 0.25))
    exact = 64 * 0.25 * 0.25
    assert y.diagonal().mean().item() == pytest.approx(exact, rel=0.11)  # four standard errors


def test_no_two_operands_or_ranks_share_their_random_bits():
    keys = [operand_key(operand, rank) for operand in range(6) for rank in range(4096)]
    assert len(set(keys)) == len(keys)


def test_the_forward_pass_draws_new_bits_after_each_step_and_not_before():
    layer, x, outputs = halfway_layer(), torch.full((8, 64), 0.25), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    for _ in range(3):
        outputs.append(forward_backward(layer, x)[0])
        assert torch.equal(forward_backward(layer, x)[0], outputs[-1])
        optimizer.step()
    assert len(torch.stack(outputs).unique(dim=0)) == 3
