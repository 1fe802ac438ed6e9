"""What scripts ask first: which recipes the GPU suits, what kind a recipe is, and where names come from."""

import importlib

import pytest
import torch

import octavo
import octavo.te as te
from octavo.te import recipe as recipes
from tests.support.checks import relative_error
from tests.support.oracle import fake_quantized

QUESTIONS = ("bf16", "fp8", "fp8_block_scaling", "mxfp8", "nvfp4")


@pytest.mark.parametrize(
    ("capability", "native", "default"),
    [
        (None, QUESTIONS, "DelayedScaling"),
        ((7, 5), (), "DelayedScaling"),
        ((8, 0), ("bf16",), "DelayedScaling"),
        ((8, 9), ("bf16", "fp8"), "DelayedScaling"),
        ((9, 0), ("bf16", "fp8", "fp8_block_scaling"), "DelayedScaling"),
        ((10, 0), QUESTIONS, "MXFP8BlockScaling"),
        ((12, 0), ("bf16", "fp8", "fp8_block_scaling", "nvfp4"), "Float8CurrentScaling"),
    ],
)
def test_the_gpu_decides_what_is_available_and_the_default(monkeypatch, capability, native, default):
    layer = te.Linear(8, 8)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        patch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        for name in QUESTIONS:
            ask = getattr(te, f"is_{name}_available")
            answer, reason = ask(return_reason=True)
            assert (ask(), answer, not reason) == (name in native,) * 3
        assert type(te.get_default_recipe()).__name__ == default
        region = te.autocast()
    with region:
        layer(torch.ones(2, 8))
    assert layer.recipe == getattr(recipes, default)().to_octavo()


@pytest.mark.parametrize(
    ("recipe", "kinds"),
    [
        (recipes.DelayedScaling(), {"delayed", "float8_per_tensor_scaling"}),
        (recipes.Float8CurrentScaling(), {"float8_current_scaling", "float8_per_tensor_scaling"}),
        (recipes.Float8BlockScaling(), {"float8_block_scaling"}),
        (recipes.MXFP8BlockScaling, {"mxfp8"}),
        (recipes.NVFP4BlockScaling(), {"nvfp4"}),
    ],
)
def test_a_recipe_says_its_kind(recipe, kinds):
    names = "delayed float8_current_scaling float8_per_tensor_scaling float8_block_scaling mxfp8 nvfp4 custom"
    assert {name for name in names.split() if getattr(recipe, name)()} == kinds


def test_split_accumulators_reach_the_gemms():
    def fast(recipe):
        return [product.fast_accumulate for product in recipe.to_octavo().products]

    exact, quick = recipes.MMParams(), recipes.MMParams(use_split_accumulator=False)
    assert fast(recipes.Float8CurrentScaling()) == [True, False, False]
    assert fast(recipes.Float8CurrentScaling(fp8_gemm_fprop=exact, fp8_gemm_wgrad=quick)) == [
        False,
        False,
        True,
    ]
    assert recipes.Float8CurrentScaling(False, recipes.Format.HYBRID, True).fp8_dpa
    with pytest.raises(octavo.OctavoError, match="use_split_accumulator=True"):
        recipes.Float8BlockScaling(fp8_gemm_dgrad=quick)
    with pytest.raises(octavo.OctavoError, match="by keyword"):
        recipes.Float8CurrentScaling(False, recipes.Format.HYBRID, quick)
    with pytest.raises(octavo.OctavoError, match="fp8_quant_fwd_inp"):
        recipes.Float8CurrentScaling().fp8_quant_fwd_inp = None


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override(override):
    layer, x, g = te.Linear(16, 8), torch.randn(5, 16, requires_grad=True), torch.randn(5, 8)
    with te.autocast(recipe=recipes.Float8CurrentScaling(backward_override=override)):
        layer(x).backward(g)
    inputs, weights = (
        fake_quantized(own, octavo.Cast("e4m3")) if override == "dequantized" else own.double()
        for own in (x, layer.weight)
    )
    assert relative_error(x.grad, g.double() @ weights) < 1e-6
    assert relative_error(layer.weight.grad, g.double().T @ inputs) < 1e-6


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("pytorch", "Linear", te.Linear),
        ("common.recipe", "Format", recipes.Format),
        ("pytorch.attention", "DotProductAttention", te.DotProductAttention),
        ("pytorch.quantization", "get_default_fp8_recipe", te.get_default_recipe),
        ("pytorch.fp8", "fp8_model_init", te.fp8_model_init),
        ("pytorch.distributed", "checkpoint", te.checkpoint),
        ("pytorch.module.base", "TransformerEngineBaseModule", te.Linear.__mro__[2]),
        ("pytorch.quantized_tensor", "QuantizedTensor", te.QuantizedTensor),
    ],
)
def test_transformer_engines_import_paths_lead_to_the_same_objects(path, name, value):
    assert getattr(importlib.import_module(f"octavo.te.{path}"), name) is value


def test_overlap_is_declined_with_a_warning():
    with pytest.warns(UserWarning, match="does not overlap"):
        te.module.base.initialize_ub([8, 8], 2)
