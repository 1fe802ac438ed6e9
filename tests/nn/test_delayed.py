"""Delayed scales: their arithmetic, and when they advance."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn

import octavo
from tests.support import layers, oracle
from tests.support.checks import assert_all_same, assert_same_bits, relative_error
from tests.support.layers import batch, forward_backward


def identity(device="cpu", **options):
    layer = nn.Linear(16, 16, bias=False, device=device)
    nn.init.eye_(layer.weight)
    return octavo.convert(layer, octavo.recipe("fp8-delayed", **options))


def ramp(amax, device="cpu"):
    return (torch.linspace(-1, 1, 64).view(4, 16) * amax).to(device)


def run_steps(layer, amaxes):
    for amax in amaxes:
        layer(ramp(amax, layer.weight.device))
        octavo.step(layer)


def history(model, prefix=""):
    return [value for value in octavo.scaling_state(model)[prefix + "input_history"].tolist() if value]


def assert_cast_with(layer, amax, scale):
    x, scale = ramp(amax), np.float32(scale)
    expected = oracle.rounded(x.numpy() * scale, "e4m3") / scale
    np.testing.assert_allclose(layer(x.to(layer.weight.device)).detach().cpu().numpy(), expected, rtol=1e-5)


octavo.register_amax_algorithm("mean", lambda history: history[history > 0].mean())


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 448 / 11),
        ({"history": 2}, 448 / 5),
        ({"margin": 2}, 112 / 11),
        ({"algorithm": "most_recent"}, 448 / 3),
        ({"algorithm": "mean"}, 448 / (19 / 3)),
    ],
)
def test_scale_comes_from_the_history(options, scale, device):
    layer = identity(device, **options)
    run_steps(layer, [11, 5, 3])
    assert history(layer) == [3, 5, 11][: options.get("history")]
    assert_cast_with(layer, 2.9, scale)


def test_empty_history_uses_the_current_amax(device):
    assert_cast_with(identity(device), 1e-5, np.float32(448) / np.float32(1e-5))


def test_scale_is_fixed_between_steps_and_clips(device):
    layer = identity(device)
    run_steps(layer, [3])
    assert_cast_with(layer, 30, 448 / 3)
    assert_cast_with(layer, 20, 448 / 3)
    octavo.step(layer)
    assert history(layer) == [30, 3]


def test_rescale_redoes_only_a_cast_that_clipped(device):
    layer = identity(device, overflow="rescale")
    run_steps(layer, [3])
    assert_cast_with(layer, 2.9, 448 / 3)
    assert_cast_with(layer, 30, 448 / 30)


def test_a_step_with_no_amax_changes_nothing():
    layer = identity(history=2)
    run_steps(layer, [3])
    before = octavo.scaling_state(layer)
    for _ in range(3):
        octavo.step(layer)
    assert_all_same(octavo.scaling_state(layer), before)
    assert_cast_with(layer, 2, 448 / 3)


def test_zeros_and_non_finite_values_stay_out_of_the_history(device):
    layer = identity(device)
    run_steps(layer, [3, 0, float("nan"), float("inf")])
    assert history(layer) == [3]


def test_each_optimizer_steps_only_its_own_layers():
    first, second = identity(), identity()
    for layer in (first, second):
        forward_backward(layer, ramp(3))
    layers.sgd(first).step()
    assert (history(first), history(second)) == ([3], [])
    assert octavo.scaling_state(first)["grad_output_history"][0] == batch(-1, 4, 16).abs().max()


def test_frozen_layer_advances_with_any_optimizer():
    model = nn.Sequential(identity().requires_grad_(False), nn.Linear(16, 16))
    optimizer = layers.sgd(model[1])
    for amax in (3, 300):
        forward_backward(model, ramp(amax))
        optimizer.step()
    assert history(model, "0.") == [300, 3]


def test_layer_whose_optimizer_is_gone_advances_with_the_next():
    model = nn.Sequential(identity(), nn.Linear(16, 16))
    for amax, trained in ((3, model), (300, model[1])):
        gc.collect()
        forward_backward(model, ramp(amax))
        layers.sgd(trained).step()
    assert history(model, "0.") == [300, 3]


@pytest.mark.parametrize("warm", [False, True])
def test_hand_written_updates_never_meet_a_stale_scale(warm):
    layer = identity()
    run_steps(layer, [1] * warm)
    for amax in (1, 100, 1e4):
        assert relative_error(forward_backward(layer, ramp(amax))[0], ramp(amax)) < 0.05
        with torch.no_grad():
            layer.weight -= 1e-12 * layer.weight.grad


def test_hand_written_updates_followed_by_step_keep_their_history():
    layer = identity()
    for amax in (5, 3):
        forward_backward(layer, ramp(amax))
        with torch.no_grad():
            layer.weight -= 1e-6 * layer.weight.grad
        octavo.step(layer)
    assert history(layer) == [3, 5]


@pytest.mark.parametrize("fused", [False, True])
def test_step_that_grad_scaler_skips_leaves_valid_scales(fused):
    layer, scaler = identity(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-6, fused=fused)
    for amax, poison in ((3, 1.0), (5, float("inf")), (4, 1.0)):
        optimizer.zero_grad()
        scaler.scale(layer(ramp(amax)).sum() * poison).backward()
        scaler.step(optimizer)
        scaler.update()
    assert max(history(layer)) == 5
    assert all(tensor.isfinite().all() for tensor in octavo.scaling_state(layer).values())
    assert scaler.get_scale() == 2


@pytest.mark.parametrize("how", ["load_state_dict", "copy_"])
def test_larger_weights_are_not_clipped_by_old_scales(how):
    model, _ = layers.warmed()
    larger = {key: value * 100 for key, value in model.state_dict().items()}
    if how == "copy_":
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                parameter.copy_(larger[key])
    else:
        model.load_state_dict(larger)
    current = layers.mlp("fp8")
    current.load_state_dict(larger)
    assert_same_bits(model(batch(0)), current(batch(0)))


def test_a_failing_algorithm_changes_no_state():
    octavo.register_amax_algorithm("everything", lambda history: history)
    layer = identity(algorithm="everything")
    layer(ramp(3))
    before = octavo.scaling_state(layer)
    with pytest.raises(octavo.OctavoError, match="one number"):
        octavo.step(layer)
    assert_all_same(octavo.scaling_state(layer), before)


def written(layer):
    layer.weight.detach().mul_(100)
    return layer


def replaced(layer):
    layer.weight = nn.Parameter(layer.weight.detach() * 100)
    return layer


def frozen_written_and_stepped(layer):
    written(layer.requires_grad_(False))
    layers.sgd(nn.Linear(1, 1)).step()
    return layer


def written_then_restarted(layer):
    state, restarted = octavo.scaling_state(written(layer)), identity()
    restarted.load_state_dict(layer.state_dict())
    octavo.load_scaling_state(restarted, state)
    return restarted


def written_through_data_and_reloaded(layer):
    layer.weight.data.mul_(100)
    layer.load_state_dict(layer.state_dict())
    return layer


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "enlarge",
    [
        written,
        replaced,
        frozen_written_and_stepped,
        written_then_restarted,
        written_through_data_and_reloaded,
        lambda layer: written(copy.deepcopy(layer)),
        lambda layer: copy.deepcopy(written(layer)),
        lambda layer: lambda x: torch.func.functional_call(layer, {"weight": layer.weight * 100}, x),
    ],
)
def test_no_way_of_changing_a_weight_meets_a_stale_scale(enlarge, training):
    layer = identity()
    run_steps(layer, [1])
    assert relative_error(enlarge(layer.train(training))(ramp(1)), ramp(100)) < 0.05


def test_an_evaluation_with_borrowed_weights_keeps_the_history():
    layer = identity()
    run_steps(layer, [3])
    torch.func.functional_call(layer.eval(), {"weight": layer.weight * 100}, ramp(1))
    run_steps(layer.train(), [2])
    assert history(layer) == [2, 3]


def test_an_odd_layer_does_not_disturb_other_optimizers():
    emptied, normed = identity(), nn.utils.parametrizations.spectral_norm(layers.layer("fp8-delayed"))
    emptied.weight, before = None, copy.deepcopy(normed.state_dict())
    layers.sgd(nn.Linear(1, 1)).step()
    assert_all_same(normed.state_dict(), before)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("through_data", [False, True])
def test_an_ema_copy_that_is_stepped_gets_current_scaling(through_data, training):
    model, _ = layers.warmed()
    ema, current = copy.deepcopy(model).train(training).requires_grad_(False), layers.mlp("fp8")
    for _ in range(2):
        for _ in range(3):
            for mean, now in zip(ema.parameters(), model.parameters(), strict=True):
                (mean.data if through_data else mean).lerp_(now.data * 20, 0.1)
            octavo.step(ema)
        current.load_state_dict(ema.state_dict())
        assert_same_bits(ema(batch(0)), current(batch(0)))


def test_a_step_by_hand_after_an_optimizers_keeps_the_history():
    (model, optimizer), (expected, other) = layers.warmed(), layers.warmed()
    for step in range(3):
        layers.train(model, optimizer, [step])
        octavo.step(model)
        layers.train(expected, other, [step])
    assert_all_same(octavo.scaling_state(model), octavo.scaling_state(expected))


@pytest.mark.parametrize("by_hand", [False, True])
def test_training_on_in_eval_mode_meets_no_stale_scale(by_hand):
    layer = identity()
    run_steps(layer, [1])
    layer.eval().weight.grad = -99 * torch.eye(16)
    if by_hand:
        layer.weight.data -= layer.weight.grad
        octavo.step(layer)
        layer.weight.data *= 1.001
        octavo.step(layer)
    else:
        torch.optim.SGD(layer.parameters(), 1.0).step()
    assert relative_error(layer(ramp(1)), ramp(100)) < 0.05
