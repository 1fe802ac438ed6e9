"""Launches and synchronisation, on the meta device, where asking for a value raises."""

import pytest
import torch

import octavo
from octavo.kernels.common.operands import DelayedScales
from octavo.ops.amax_history import advance_scales
from tests.support.cases import UNUSUAL
from tests.support.checks import ROOT
from tests.support.fused_launches import activation_step
from tests.support.launches import linear_step, table, traced


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
@pytest.mark.parametrize("recipe", [*octavo.RECIPES, *UNUSUAL])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_step_passes_pytorchs_own_checks_and_reads_no_value(recipe, arch, dtype):
    # PyTorch's meta kernel, unlike its CUDA one, takes only whole blocks of 128.
    tokens, in_features, out_features = shape = (256, 512, 128) if recipe == "fp8-block" else (17, 127, 33)
    with traced(arch):
        results = linear_step(UNUSUAL.get(recipe, recipe), *shape, dtype)
    expected = [(tokens, out_features), (tokens, in_features), (out_features, in_features), (out_features,)]
    assert [(result.shape, result.dtype) for result in results] == [(each, dtype) for each in expected]
    assert all(result.is_contiguous() and result._base is None for result in results)


@pytest.mark.parametrize("arch", [89, 90, 100, 120])
@pytest.mark.parametrize("tokens", [4096, 1001])
def test_delayed_scaling_takes_seven_launches(arch, tokens):
    with traced(arch) as launches:
        linear_step("fp8-delayed", tokens)
    cast, product = "cast_kernel", "_scaled_mm"
    assert [launch.name for launch in launches] == [cast, cast, product, cast, cast, product, product]


def test_a_cast_whose_history_may_be_empty_follows_a_pass_for_its_amax():
    with traced(90) as launches:
        linear_step("fp8-delayed", steady=False)
    cast, product = ["zeros", "amax_kernel", "cast_kernel"], ["_scaled_mm"]
    assert [launch.name for launch in launches] == cast * 2 + product + cast * 2 + product * 2


def test_one_launch_advances_every_layers_scales():
    recipes = ["fp8-delayed", octavo.recipe("fp8-delayed", history=4, algorithm="most_recent")] * 10
    states = [octavo.nn.Linear(4, 4, recipe=recipe)._scaling.delayed_scales() for recipe in recipes]
    moved = [(state.slots, [tensor.to("meta") for tensor in state.tensors]) for state in states]
    layers = [DelayedScales(slots, *tensors[:3], tuple(tensors[3:])) for slots, tensors in moved]
    with traced(90) as launches:
        advance_scales(layers, torch.device("meta"))
        launches.clear()
        advance_scales(layers, torch.device("meta"))
    assert [(launch.name, len(launch.arguments[0])) for launch in launches] == [("advance_kernel", 60)]


def test_the_manual_has_the_true_counts():
    assert table() in (ROOT / "docs" / "gpu.md").read_text()


@pytest.mark.parametrize("recipe", ["fp8-delayed", "fp8-block", "mxfp8"])
def test_an_activation_and_the_next_cast_are_one_launch_that_writes_no_wide_output(recipe):
    with traced(100) as launches:
        activation_step(recipe)
    assert [launch.name for launch in launches] == ["cast_kernel", "activation_backward_kernel"]
    assert len({id(x) for x in launches[0].tensors if x.dtype == torch.bfloat16}) == 1
