"""Convolutions and grouped layers through the `cuda` path."""

import copy
import itertools
import os

import pytest
import torch
from torch import nn

import octavo
from octavo.kernels.runtime import registry
from tests.support import layers
from tests.support.cases import UNUSUAL
from tests.support.checks import relative_error
from tests.support.contraction_steps import convolution_step, grouped_step, upsampling_step, video_step
from tests.support.contractions import (
    assert_convolution_matches,
    assert_grouped_matches,
    assert_predicted_shapes_are_true,
    convolution,
    model_of,
)
from tests.support.launches import traced
from tests.support.simulated_gpu import on_archs, pretend

# The interpreter is slow, so by default each path through the kernels runs under one recipe.
EVERY_RECIPE = (*octavo.RECIPES, *UNUSUAL)
SIMULATED = [
    *[(recipe, 90) for recipe in ("bf16", "fp8-delayed", "fp8-rowwise", "fp8-block", "int8", "mxfp6")],
    *[(recipe, 90) for recipe in ("weights-only", "hadamard-everywhere")],
    ("nvfp4", 100),
]
if os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION"):
    SIMULATED = list(itertools.product(EVERY_RECIPE, (80, 89, 90, 100, 120)))
CASES = pytest.mark.parametrize(
    ("recipe", "target"),
    [*SIMULATED, *[pytest.param(recipe, "gpu", marks=pytest.mark.gpu) for recipe in EVERY_RECIPE]],
)


@CASES
@pytest.mark.usefixtures("unchecked")
def test_a_convolution_gives_the_gemms_of_the_dequantised_operands(recipe, target, run_on):
    device, _ = run_on(target)
    layer, x = convolution("strided-dilated-grouped", UNUSUAL.get(recipe, recipe))
    assert_convolution_matches(layer.to(device), x)


@on_archs(90)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("strided-3d", "fp8"),
        ("transposed-1d", "nvfp4"),
        ("transposed-2d", "int8"),
        ("dilated-transposed-3d", "fp8-rowwise"),
        *[
            pytest.param(name, recipe, marks=pytest.mark.exhaustive)
            for name in ("transposed-2d", "transposed-3d")
            for recipe in EVERY_RECIPE
            if recipe != "int8" or name != "transposed-2d"
        ],
    ],
)
def test_3d_and_transposed_convolutions_give_them_too(name, recipe, target, run_on):
    device, _ = run_on(target)
    layer, x = convolution(name, UNUSUAL.get(recipe, recipe))
    assert_convolution_matches(layer.to(device), x)


@on_archs(90)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_spans_several_tiles_steps_and_shares(layout, target, run_on, monkeypatch):
    monkeypatch.setattr("octavo.kernels.cuda.convolution._LEAST_STEPS", 2)
    device, _ = run_on(target)
    layer = octavo.convert(nn.Conv2d(70, 67, (1, 2), padding=(1, 0)), "int8").to(device)
    assert_convolution_matches(layer, layers.batch(0, 2, 70, 7, 10).contiguous(memory_format=layout))


@CASES
@pytest.mark.usefixtures("unchecked")
def test_groups_give_the_gemms_of_the_dequantised_operands(recipe, target, run_on):
    device, _ = run_on(target)
    layer = octavo.nn.GroupedLinear(3, 24, 17, recipe=UNUSUAL.get(recipe, recipe))
    assert_grouped_matches(layer.to(device), [130, 0, 7])


@on_archs(100)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("recipe", ["fp8-block", "mxfp8"])
def test_groups_span_several_tiles_and_steps(recipe, target, run_on):
    device, _ = run_on(target)
    assert_grouped_matches(octavo.nn.GroupedLinear(2, 130, 130, recipe=recipe).to(device), [3, 20])


@on_archs(90)
def test_a_program_finds_its_group_among_more_than_it_reads_at_once(target, run_on, monkeypatch):
    from octavo.kernels.common.grouped import Groups
    from octavo.kernels.cuda.grouped import kernels
    from octavo.kernels.reference.grouped import pad_groups

    device, _ = run_on(target)
    monkeypatch.setattr(Groups, "height", 192)  # the bound for so many groups is slow to interpret
    sizes = torch.tensor([40, *[0] * 126, 3, 0, 33], device=device)
    arguments = (layers.batch(0, 76, 5).to(device), Groups(sizes, 76, 32))
    assert torch.equal(kernels("pad")["triton"](*arguments), pad_groups(*arguments))


@on_archs(90)
@pytest.mark.parametrize(
    "kind", ["convolution", "grouped", pytest.param("video", marks=pytest.mark.exhaustive)]
)
def test_the_kernels_pass_their_self_checks_in_bfloat16(kind, target, run_on):
    device, _ = run_on(target)
    model, x = model_of(kind, "fp8-rowwise").bfloat16(), layers.batch(0, 2, 9, 48).bfloat16()
    with octavo.backend("reference"):
        expected = layers.forward_backward(copy.deepcopy(model), x)
    assert max(map(relative_error, layers.forward_backward(model.to(device), x.to(device)), expected)) < 2**-7
    assert any(verdict.op.startswith(kind.replace("video", "convolution")) for verdict in registry.verdicts())
    assert not [verdict for verdict in registry.verdicts() if verdict.problem]


@pytest.mark.parametrize(
    ("kind", "module"), [("convolution", "convolution._convolve"), ("grouped", "grouped._matmul")]
)
def test_a_wrong_kernel_is_refused(kind, module, monkeypatch):
    name, function = f"octavo.kernels.cpu.{module}".rsplit(".", 1)
    real = getattr(pytest.importorskip(name), function)
    monkeypatch.setattr(f"{name}.{function}", lambda *arguments: real(*arguments) * 1.05)
    model, x = model_of(kind, "fp32"), layers.batch(0, 2, 9, 48)
    registry.reset()
    try:
        with pytest.warns(UserWarning, match="Octavo refuses the kernel"):
            assert relative_error(model(x), model_of(kind)(x)) < 1e-5
    finally:
        registry.reset()


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_steps_read_no_value_and_launches_do_not_grow_with_groups_or_taps(recipe, arch):
    def names(step, *arguments):
        with traced(arch) as launches:
            step(recipe, *arguments)
        return [launch.name for launch in launches]

    few = names(grouped_step, 2)
    assert few == names(grouped_step, 128)
    assert few.count("grouped_matmul_kernel") == 3
    for step in (convolution_step, video_step, upsampling_step):
        small = names(step, 3)
        assert small == names(step, 7)
        assert (small.count("convolution_kernel"), small.count("weight_gradient_kernel")) == (2, 1)


def test_an_expert_layers_launches_do_not_grow_with_its_experts():
    def names(count):
        with torch.device("meta"):
            experts = model_of("experts", "fp8").layer
            for name, weight in experts.named_parameters():
                experts._parameters[name] = nn.Parameter(torch.empty(count, *weight.shape[1:]))
            x, chosen, shares = torch.empty(40, 48), torch.empty(40, 2).long(), torch.empty(40, 2)
        with traced(90) as launches:
            experts(x.requires_grad_(), chosen, shares).sum().backward()
        return [launch.name for launch in launches]

    assert names(4) == names(64)
    assert names(4).count("grouped_forward_v3") == names(4).count("grouped_backward_v3") == 2


@on_archs(100)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("recipe", ["fp8", "int8", "nvfp4"])
def test_compiled_code_predicts_the_kept_layout(recipe, target, run_on):
    device, _ = run_on(target)
    assert_predicted_shapes_are_true(recipe, "cuda", device)


@pytest.mark.parametrize(
    ("size", "recipe", "emulated"),
    [(3, "fp8", False), (3, "int8", False), (3, "mxfp8", True), (1, "mxfp8", False)],
)
@pytest.mark.parametrize("cls", [nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d])
def test_summary_says_which_convolutions_are_emulated(cls, size, recipe, emulated):
    with pretend(100):
        layer = octavo.convert(cls(4, 4, size, device="meta"), recipe, all_convolutions=True)
        assert octavo.summary(layer).emulated == emulated


@on_archs(100)
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("cls", [nn.Conv3d, nn.ConvTranspose3d])
def test_windows_that_do_not_overlap_take_block_scaled_gemms(cls, target, run_on):
    device, _ = run_on(target)
    layer, x = octavo.convert(cls(5, 3, 2, 2), "mxfp8", all_convolutions=True), layers.batch(0, 2, 5, 2, 4, 2)
    with octavo.backend("reference"):
        expected = layers.forward_backward(copy.deepcopy(layer), x)
    assert max(map(relative_error, layers.forward_backward(layer.to(device), x.to(device)), expected)) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["convolution", "attention", "experts", "video"])
@pytest.mark.parametrize("recipe", ["fp8", "fp8-delayed", "fp8-rowwise", "nvfp4"])
def test_a_step_never_waits_for_the_gpu(kind, recipe):
    model, x = model_of(kind, recipe).cuda(), layers.batch(0, 2, 9, 48).cuda()
    g = torch.randn_like(model(x))
    layers.forward_backward(model, x, g)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layers.forward_backward(model, x, g)
    finally:
        torch.cuda.set_sync_debug_mode("default")
