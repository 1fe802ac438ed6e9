"""Where a private API that fusion uses has changed, Octavo warns once and the modules' own code runs."""

import copy
import dis
import types

import pytest
import torch

import octavo
from octavo.nn import transformers_internals
from tests.support.checks import node_names

pytest.importorskip("transformers")

from tests.support.models import tiny_model, tokens


def half_blocks(logits):
    return node_names(logits)["_AfterFunctionBackward"]


def private_api_warnings(warned):
    return [str(own.message) for own in warned if "Octavo cannot use" in str(own.message)]


@pytest.fixture
def fused():
    return octavo.convert(tiny_model("Llama"), "fp8", fuse=True)


@pytest.fixture
def other_bytecode(fused, monkeypatch):
    def renamed(code):
        return [step._replace(opname=step.opname.lower()) for step in dis.get_instructions(code)]

    caches = transformers_internals.can_read_code, transformers_internals.read_code
    monkeypatch.setattr(
        transformers_internals, "dis", types.SimpleNamespace(**vars(dis) | {"get_instructions": renamed})
    )
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_unknown_bytecode_leaves_every_module_unfused(fused, other_bytecode):
    with pytest.warns(UserWarning, match="code objects") as warned:
        models = octavo.convert(tiny_model("Llama"), "fp8", fuse=True), copy.deepcopy(fused)
    assert len(private_api_warnings(warned)) == 1
    expected = octavo.convert(tiny_model("Llama"), "fp8")(tokens()).logits
    for model in models:
        assert not any(row.fused for row in octavo.summary(model).fused)
        assert torch.equal(model(tokens()).logits, expected)


def test_a_changed_output_hook_makes_layers_run_module_by_module(fused, monkeypatch):
    fused(tokens(), output_hidden_states=True)  # which leaves the hooks behind
    expected = fused(tokens()).logits
    for layer in fused.model.layers:
        for hook in layer.self_attn._forward_hooks.values():
            names = tuple("renamed" if name == "key" else name for name in hook.__code__.co_freevars)
            hook.__code__ = hook.__code__.replace(co_freevars=names)
    monkeypatch.setattr(transformers_internals, "_output_hook_is_known", True)  # so that it is restored
    with pytest.warns(UserWarning, match="hook that collects outputs in transformers") as warned:
        logits = fused(tokens()).logits
    assert len(private_api_warnings(warned)) == 1
    assert (half_blocks(expected), half_blocks(logits)) == (2, 0)
    assert torch.equal(logits, expected)


def test_without_autograds_state_layers_run_module_by_module(fused, monkeypatch):
    expected = copy.deepcopy(fused)(tokens()).logits
    monkeypatch.setattr("octavo.conversion.fusion.decoder_layer.next_node_number", None)
    logits = fused(tokens()).logits
    assert (half_blocks(expected), half_blocks(logits)) == (2, 0)
    assert torch.equal(logits, expected)
    assert "module by module" in repr(octavo.summary(fused))
