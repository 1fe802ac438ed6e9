"""`TransformerLayer`'s two autograd nodes against its modules, which other tests hold against float64."""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import octavo
import octavo.te as te
from octavo.te import recipe as recipes
from tests.support.checks import assert_all_same, node_names, relative_error
from tests.support.simulated_gpu import simulated_gpu
from tests.support.sweeps import sweep

LLAMA = {"activation": "swiglu", "normalization": "RMSNorm", "bias": False, "num_gqa_groups": 2}
FUSED = {"fuse_qkv_params": True}
ANGLES = {"rotary_pos_emb": te.RotaryPositionEmbedding(16)(20)}
PACKED = {"cu_seqlens_q": torch.tensor([0, 5, 32]).int(), "self_attn_mask_type": "padding_causal"}
DELAYED, MXFP8 = recipes.DelayedScaling(amax_history_len=4), recipes.MXFP8BlockScaling()
CASES = {
    "default": ({"hidden_dropout": 0.1}, {}, DELAYED),
    "llama": (LLAMA | {"attn_input_format": "bshd"}, ANGLES, DELAYED),
    "llama, sbhd": (LLAMA, ANGLES | {"is_first_microbatch": True}, recipes.Float8CurrentScaling()),
    "interleaved": (FUSED | {"zero_centered_gamma": True, "qk_norm_type": "RMSNorm"}, ANGLES, MXFP8),
    "one weight": (
        LLAMA | FUSED | {"qkv_weight_interleaved": False, "qk_norm_type": "LayerNorm"},
        ANGLES,
        DELAYED,
    ),
    "thd": (
        LLAMA | {"attn_input_format": "thd"},
        PACKED | {"rotary_pos_emb": torch.rand(40, 1, 1, 16)},
        DELAYED,
    ),
    "main_grad": (FUSED | {"fuse_wgrad_accumulation": True, "params_dtype": torch.bfloat16}, {}, DELAYED),
    "held": (LLAMA, ANGLES, DELAYED),
    "held, mxfp8": (FUSED, {}, MXFP8),
    "autocast": (LLAMA | {"hidden_dropout": 0.1}, ANGLES, DELAYED),
}


def build(name):
    with te.quantized_model_init("held" in name):
        return te.TransformerLayer(
            64, 96, 4, **{"hidden_dropout": 0.0, "attention_dropout": 0.0} | CASES[name][0]
        )


def by_modules(layer):
    duplicate = copy.deepcopy(layer)
    duplicate.layernorm_mlp.register_forward_hook(lambda *_: None)
    return duplicate


def train(layer, name, call=lambda layer, *given, **named: layer(*given, **named), steps=2):
    (options, given, recipe), results = CASES[name], []
    shape = (32, 64) if name == "thd" else (16, 2, 64)
    for weight in layer.parameters():
        weight.main_grad = torch.zeros(weight.shape)
    for step in range(steps):
        torch.manual_seed(step)
        x = torch.randn(shape, dtype=options.get("params_dtype")).mul(1 + step).requires_grad_()
        with te.autocast(recipe=recipe), torch.autocast("cpu", enabled=name == "autocast"):
            y = call(layer, x, **given)
        y.backward(torch.randn_like(y))
        octavo.step(layer)
        results += [y.detach(), x.grad]
    return y, results + [own.main_grad if own.grad is None else own.grad for own in layer.parameters()]


@pytest.mark.parametrize("name", CASES)
def test_two_nodes_give_the_bits_of_the_modules(name):
    layer = build(name)
    modules = by_modules(layer)
    (slow, expected), (fast, actual) = train(modules, name), train(layer, name)
    assert (node_names(fast)["_AfterFunctionBackward"], node_names(slow)["_AfterFunctionBackward"]) == (1, 0)
    assert [own.grad is None for own in layer.parameters()] == [
        own.grad is None for own in modules.parameters()
    ]
    assert_all_same(actual, expected)
    with (
        torch.inference_mode(),
        te.autocast(recipe=CASES[name][2]),
        torch.autocast("cpu", enabled=name == "autocast"),
    ):
        outputs = [own.eval()(actual[0], **CASES[name][1]) for own in (layer, modules)]
    assert torch.equal(*outputs)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["default", "main_grad"])
def test_checkpointing_and_dispatch_modes_change_no_bit(name):
    layer = build(name)
    _, expected = train(copy.deepcopy(layer), name)
    for reentrant, mode in ((False, contextlib.nullcontext()), (True, Watching())):
        with mode:
            _, actual = train(
                copy.deepcopy(layer),
                name,
                lambda *given, own=reentrant: te.checkpoint(*given, use_reentrant=own),
            )
        assert_all_same(actual, expected)


@pytest.mark.parametrize("change", ["bias", "buffer", "class"])
def test_a_bias_that_is_no_parameter_and_a_patched_class_take_effect(change, monkeypatch):
    layer, x = build("llama"), torch.randn(2, 8, 64)
    if change == "bias":
        layer.self_attention.proj.bias = torch.ones(64)
    elif change == "buffer":
        del layer.self_attention.proj.bias
        layer.self_attention.proj.register_buffer("bias", torch.ones(64))
    else:
        monkeypatch.setattr(te.LayerNormMLP, "forward", lambda self, x, **_: x)
    with te.autocast():
        assert torch.equal(layer(x), by_modules(layer)(x))


def test_a_compiled_layer_is_one_graph_with_the_same_bits():
    layer, x = build("llama"), torch.randn(2, 8, 64)
    with te.autocast():
        expected = layer(x, **ANGLES)
        actual = torch.compile(layer, fullgraph=True, backend="eager")(x, **ANGLES, is_first_microbatch=True)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", sweep(CASES, usual=["default"]))
def test_the_cuda_back_end_agrees_with_the_reference(name):
    layer = build(name)
    with octavo.backend("reference"):
        _, expected = train(copy.deepcopy(layer), name, steps=1)
    with simulated_gpu(90) as matmul:
        y, actual = train(layer, name, steps=1)
    assert node_names(y)["_AfterFunctionBackward"] == 1
    assert matmul.calls or CASES[name][2].mxfp8()
    for own, exact in zip(actual, expected, strict=True):
        if exact.norm() > 1e-3:  # softmax cancels a bias of the keys, whose gradient is then only noise
            assert relative_error(own, exact) < 2e-3


def test_kept_rope_tables_follow_their_angles():
    layer, x, angles = build("llama, sbhd"), torch.randn(8, 2, 64), torch.rand(8, 1, 1, 16)
    with te.autocast():
        before = layer(x, rotary_pos_emb=angles)
        assert torch.equal(layer(x, rotary_pos_emb=angles.mul_(5)), layer(x, rotary_pos_emb=angles.clone()))
        assert not torch.equal(layer(x, rotary_pos_emb=angles), before)
        with pytest.raises(octavo.OctavoError, match="at least 9"):
            layer(torch.randn(9, 2, 64), rotary_pos_emb=angles)
