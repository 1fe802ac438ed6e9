"""What holds for a converted `Linear` holds for convolutions, grouped layers, attention and experts."""

import copy
import functools
import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.tuning.tuning_plan import Choice
from tests.support import layers
from tests.support.checks import assert_all_same, assert_same_bits, relative_error
from tests.support.contractions import KINDS, model_of
from tests.support.layers import batch, forward_backward, sgd

pytestmark = pytest.mark.parametrize("kind", KINDS)
SHAPE = (2, 11, 48)
STATEFUL = pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
train = functools.partial(layers.train, shape=SHAPE)


@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_results_follow_full_precision_and_zeros_or_no_input_give_zeros(kind, recipe):
    model, plain, x = model_of(kind, recipe), model_of(kind), batch(0, *SHAPE)
    error = max(map(relative_error, forward_backward(model, x), forward_backward(plain, x)))
    low, high = {"fp32": (0, 1e-5), "fp16": (1e-5, 3e-3), "bf16": (1e-3, 2e-2)}.get(recipe, (4e-3, 0.2))
    assert low <= error < (0.6 if "fp4" in recipe else high)
    y, *gradients = forward_backward(model, x[:0])
    assert y.numel() == 0
    assert not any(gradient.any() for gradient in gradients)
    zeros = torch.zeros_like(x)
    assert all(result.isfinite().all() for result in forward_backward(model, zeros))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-delayed", "int8", "nvfp4"])
def test_a_nan_reaches_the_output_and_the_next_step_is_clean(kind, recipe):
    model, x = model_of(kind, recipe), batch(0, *SHAPE)
    broken = x.clone()
    broken[1, 5, 7] = torch.nan
    y, *_ = forward_backward(model, broken)
    assert not y.isfinite().all()
    assert not all(weight.grad.isfinite().all() for weight in model.parameters() if weight.ndim > 1)
    octavo.step(model)
    assert all(result.isfinite().all() for result in forward_backward(model, x))


@STATEFUL
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_evaluation_change_no_bit(kind, recipe, reentrant):
    plain, model = model_of(kind, recipe), model_of(kind, recipe)

    def call(x):
        model.eval()(x.detach() * 100)
        return checkpoint(model.train(), x, use_reentrant=reentrant)

    assert_all_same(train(model, sgd(model), range(3), call), train(plain, sgd(plain), range(3)))
    assert_all_same(octavo.scaling_state(model), octavo.scaling_state(plain))


@STATEFUL
def test_a_resume_a_copy_and_a_pickle_go_on_bit_for_bit(kind, recipe):
    model, resumed = model_of(kind, recipe), model_of(kind, recipe, seed=1)
    train(model, sgd(model), range(3))
    assert model.state_dict().keys() == model_of(kind).state_dict().keys()
    resumed.load_state_dict(load(save(model.state_dict())))
    octavo.load_scaling_state(resumed, load(save(octavo.scaling_state(model))))
    others = [resumed, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = train(model, sgd(model), range(3, 5))
    for other in others:
        assert_all_same(train(other, sgd(other), range(3, 5)), expected)
    assert b"octavo.conversion" not in pickle.dumps(octavo.revert(model))


def test_the_optimizer_advances_every_scale_and_a_changed_weight_empties_them(kind):
    model = model_of(kind, "fp8-delayed")
    train(model, sgd(model), range(2))
    scales = {key: value for key, value in octavo.scaling_state(model).items() if key.endswith("scales")}
    assert [key for key, value in scales.items() if not value.all()] == ["layer.value.scales"] * (
        kind == "attention"
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(50)
    fresh = model_of(kind, "fp8-delayed")
    fresh.load_state_dict(model.state_dict())
    assert_all_same(forward_backward(model, batch(0, *SHAPE)), forward_backward(fresh, batch(0, *SHAPE)))


def saved_dtypes(model, x):
    dtypes = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: dtypes.add(saved.dtype) or saved, lambda s: s
    ):
        y = model(x)
    return y, dtypes


def test_frozen_weights_pass_the_gradient_on_and_save_no_codes(kind):
    model, x = model_of(kind, "fp8"), batch(0, *SHAPE).requires_grad_()
    assert torch.uint8 in saved_dtypes(model, x)[1]
    expected = forward_backward(model, x)[1]
    assert torch.uint8 not in saved_dtypes(model.requires_grad_(False), x)[1]
    _, gradient, *rest = forward_backward(model, x)
    assert_same_bits(gradient, expected)
    assert all(each is None for each in rest)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_dtypes_are_those_of_the_plain_layer(kind, dtype):
    def dtypes(recipe):
        model = model_of(kind, recipe).to(dtype or torch.float32)
        call = torch.autocast("cpu", enabled=dtype is None)(model.forward)
        return [result.dtype for result in forward_backward(model, batch(0, *SHAPE).to(dtype), call=call)]

    assert dtypes("fp8-delayed") == dtypes(None)


def test_backward_runs_twice_but_has_no_second_derivative(kind):
    model, x = model_of(kind, "fp8"), batch(0, *SHAPE).requires_grad_()
    loss = model(x).sum()
    assert_all_same(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))
    with pytest.raises(octavo.OctavoError, match="no second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_reused_weight_casts_change_no_bit(kind):
    model, x = model_of(kind, "mxfp8"), batch(0, *SHAPE)
    expected = forward_backward(model, x)
    with octavo.reuse_weight_casts():
        for _ in range(2):
            assert_all_same(forward_backward(model, x), expected)


def test_a_layer_built_on_the_meta_device_runs_there_and_then_for_real(kind):
    with torch.device("meta"):
        model = model_of(kind, "fp8-delayed")
    expected, x = model_of(kind, "fp8-delayed"), batch(0, *SHAPE)
    assert model(x.to("meta")).shape == expected(x).shape
    model.to_empty(device="cpu").load_state_dict(expected.state_dict())
    assert_same_bits(model(x), expected(x))


def test_a_state_from_when_the_layer_was_left_alone_loads_with_a_warning(kind):
    def build():
        return torch.nn.ModuleList([layers.mlp(), model_of(kind)])

    old, new = (octavo.convert(build(), "fp8-delayed", skip=own, all_convolutions=True) for own in ("1", ()))
    layers.train(old[0], sgd(old), range(2))
    train(new[1], sgd(new), range(2))
    with pytest.warns(UserWarning, match="has nothing for '1.layer'"):
        octavo.load_scaling_state(new, octavo.scaling_state(old))
    assert_all_same(octavo.scaling_state(new[0]), octavo.scaling_state(old[0]))
    assert_all_same(octavo.scaling_state(new[1]), octavo.scaling_state(model_of(kind, "fp8-delayed")))
    partial = octavo.scaling_state(new)
    partial.popitem()
    with pytest.raises(octavo.OctavoError, match="lacks"):
        octavo.load_scaling_state(new, partial)


def test_tune_weighs_the_layer_and_a_plan_from_before_its_adapter_leaves_it_alone(kind):
    if kind == "video":
        pytest.skip("tune weighs these layers only once they are converted")
    model = torch.nn.Sequential(layers.mlp(), model_of(kind))
    plan = octavo.tune(model, batch(0, *SHAPE), recipe="fp8-delayed", quiet=True)
    assert "1.layer" in plan.overrides
    older = {
        name: Choice(choice.shape, octavo.recipe("int8"))
        for name, choice in plan._layers.items()
        if name < "1"
    }
    found = octavo.summary(octavo.TuningPlan(older, {}).apply(model)).layers
    assert {each.name for each in found if each.recipe} == {"0.0", "0.2"}
    assert "plan does not know it" in found[-1].reason
