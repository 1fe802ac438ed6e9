"""Whole models that an earlier release pickled."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import octavo
from tests.support.checks import SAMPLES, relative_error

PICKLES = SAMPLES / "pickles-v1"
TRAINABLE = ("converted", "fused", "fused-llama", "own-layer", "convolutional")


def opened(name):
    return torch.load(PICKLES / f"{name}.pt", weights_only=False), load_file(PICKLES / "expected.safetensors")


def output(model, x):
    y = model(x)
    return getattr(y, "logits", y)


@pytest.mark.parametrize("name", [*TRAINABLE, "packed", "packed-llama"])
def test_a_pickled_model_gives_the_output_that_it_gave(name):
    model, stored = opened(name)
    with octavo.backend("reference"), torch.no_grad():
        assert relative_error(output(model, stored[f"{name}.input"]), stored[f"{name}.output"]) < 1e-5


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_pickled_model_trains_on_from_its_amax_history(name):
    model, stored = opened(name)
    output(model.train(), stored[f"{name}.input"]).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    histories = [tensor for key, tensor in octavo.scaling_state(model).items() if key.endswith("_history")]
    assert {int((history > 0).sum()) for history in histories} == {3}


def test_pickled_3d_and_transposed_convolutions_give_the_output_that_they_gave():
    for layer, x, y in opened("all-convolutions")[0]:
        with octavo.backend("reference"):
            assert relative_error(layer(x), y) < 1e-5


def test_a_pickled_quantized_tensor_keeps_its_values():
    quantized, stored = opened("quantized")
    assert type(quantized) is octavo.Quantized
    assert torch.equal(quantized.dequantize(), stored["quantized.output"])


def test_a_pickled_summary_of_a_fused_model_loads():
    summary = octavo.summary(opened("fused")[0])
    stored = pickle.dumps(summary, protocol=0)
    as_released = stored.replace(b"fusion.fusion_plan", b"fusion.plan")
    assert as_released != stored
    assert pickle.loads(as_released).fused == summary.fused
