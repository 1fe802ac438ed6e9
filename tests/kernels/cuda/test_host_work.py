"""Launches and synchronisation, on the meta device, where asking for a value raises."""

import functools
import sys
import weakref

import pytest
import torch

import octavo
from octavo.kernels.common.operands import DelayedScales
from octavo.kernels.runtime import registry
from octavo.ops.amax_history import advance_scales
from tests.support.cases import UNUSUAL
from tests.support.checks import ROOT
from tests.support.fused_launches import activation_step
from tests.support.launches import linear_step, table, traced
from tests.support.simulated_gpu import pretend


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
    cast, gemm = "cast_kernel", "_scaled_mm"
    assert [launch.name for launch in launches] == [cast, cast, gemm, cast, cast, gemm, gemm]


def test_a_cast_whose_history_may_be_empty_follows_a_pass_for_its_amax():
    with traced(90) as launches:
        linear_step("fp8-delayed", steady=False)
    cast, gemm = ["zero_", "amax_kernel", "cast_kernel"], ["_scaled_mm"]
    assert [launch.name for launch in launches] == cast * 2 + gemm + cast * 2 + gemm * 2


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


@pytest.fixture
def python_calls():
    """Counts a step's calls into Octavo, on the `cuda` path with launches that do nothing."""

    def count(step):
        files, before = [], sys.getprofile()
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        try:
            step()
        finally:
            sys.setprofile(before)
        return sum(file.startswith(octavo.__path__[0]) for file in files)

    with pretend(90) as patch:
        patch.setenv("TRITON_INTERPRET", "1")  # which lets the back end take CPU tensors
        patch.setattr("octavo.kernels.cuda.launch.Launcher.__call__", lambda *_: None)
        patch.setattr("octavo.nn.scaling.step_hook._registrations", weakref.WeakKeyDictionary())
        patch.setattr(registry, "_is_verified", lambda entry, name: True)
        yield count


@pytest.mark.parametrize("recipe", ["fp8", "fp8-delayed", "fp8-rowwise", "fp8-block"])
def test_a_grouped_layer_is_planned_once_for_each_number_of_rows(recipe, python_calls):
    layer = octavo.nn.GroupedLinear(4, 16, 128, bias=False, recipe=recipe)

    def step(rows):
        y = layer(torch.zeros(rows, 16, requires_grad=True), [rows, 0, 0, 0])
        y.backward(y)

    _, again, new = (python_calls(functools.partial(step, rows)) for rows in (16, 16, 17))
    assert again <= 170
    assert new <= 400


@pytest.mark.parametrize("recipe", ["fp8", "fp8-delayed"])
@pytest.mark.parametrize("freed", ["input", "gradient", "weight", "weight after forward"])
@pytest.mark.parametrize("kind", ["Linear", "RMSNorm"])
def test_no_kernel_is_given_a_freed_tensor(kind, freed, recipe, python_calls):
    layer = octavo.nn.Linear(128, 128, False, recipe=recipe) if kind == "Linear" else octavo.nn.RMSNorm(128)
    x, g = torch.zeros(16, 128, requires_grad=True), torch.zeros(16, 128)

    def step():
        if freed in ("input", "weight"):
            (x if freed == "input" else layer.weight).untyped_storage().resize_(0)
            layer(x)
        else:
            y = layer(x)
            (g if freed == "gradient" else layer.weight).untyped_storage().resize_(0)
            y.backward(g)

    with pytest.raises(octavo.OctavoError, match="memory was freed"):
        step()


def test_an_adamw_step_takes_two_calls_a_parameter(python_calls):
    def calls(count):
        weights = [torch.zeros(64, requires_grad=True) for _ in range(count)]
        for weight in weights:
            weight.grad = torch.zeros(64)
        step = octavo.optim.AdamW(weights).step
        return [python_calls(step) for _ in range(3)][-1]

    assert calls(1) <= 30
    assert calls(101) - calls(1) <= 200
