"""Fusion changes no result, whatever input comes and whatever is changed after `convert`."""

import copy
import functools
import gc
import pickle
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import octavo
from tests.support.checks import relative_error

transformers = pytest.importorskip("transformers")

from transformers.models.llama import modeling_llama as llama  # noqa: E402

from tests.support.models import joined, loss_and_gradients, tiny_model, tokens  # noqa: E402


class CustomLayerNorm(nn.Module):
    """`odd` says when it normalises axis 1, and not the last."""

    def __init__(self, odd=lambda self, x: self.options["format"][0] == "channels_first"):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(8)), 1e-5
        self.odd, self.options = odd, {"format": ["channels_last"]}

    def forward(self, x):
        axis = 1 if self.odd(self, x) else -1
        return F.layer_norm(x.movedim(axis, -1), self.weight.shape, self.weight, None, self.eps).movedim(
            -1, axis
        )


class OddMLP(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(8, 8) for _ in range(3))
        self.act, self.drop = act, nn.Dropout(0.0)

    def forward(self, x):
        return self.down_proj(self.drop(self.act(self.gate_proj(x)) * self.up_proj(x)))


def with_fused_copy(stock, **options):
    return stock, octavo.convert(copy.deepcopy(stock), "fp32", fuse=True, **options)


def assert_same_output(stock, fused, x):
    expected, actual = ((torch.manual_seed(0), each(x))[1] for each in (stock, fused))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert relative_error(actual, expected) < (1e-5 if x.dtype == torch.float32 else 0.02)


@pytest.mark.filterwarnings("ignore:Nothing was converted")
@pytest.mark.parametrize(
    ("build", "fuses"),
    [
        (lambda: CustomLayerNorm(lambda _, x: x.ndim == 4), True),
        (lambda: CustomLayerNorm(lambda _, x: x.dtype == torch.bfloat16), True),
        (lambda: CustomLayerNorm(lambda _, x: x.shape[1] == 8), False),
        (lambda: CustomLayerNorm(lambda _, x: bool(x.flatten()[0] == 7)), False),
        (lambda: OddMLP(lambda x: F.silu(x) if x.dim() == 3 else x.tanh()), True),
        (lambda: OddMLP(lambda x: x.tanh() if x.dtype == torch.bfloat16 else F.silu(x)), True),
        (lambda: OddMLP(lambda x: x.tanh() if len(x) > 4 else F.silu(x)), False),
    ],
)
def test_an_input_that_the_module_treats_otherwise_gets_its_own_code(build, fuses):
    stock, fused = with_fused_copy(build())
    assert [row.fused for row in octavo.summary(fused).fused] == [fuses]
    for dtype in (torch.float32, torch.bfloat16):
        for shape in ((2, 8), (5, 8, 8), (2, 8, 3, 8)):
            x = torch.randn(shape, dtype=dtype)
            x.view(-1)[0] = 7
            assert_same_output(stock.to(dtype), fused.to(dtype), x)


def wider(norm):
    norm.normalized_shape, norm.weight = (8, 8), nn.Parameter(torch.arange(64.0).view(8, 8))


def biased(norm):
    norm.bias = nn.Parameter(torch.ones(8))


def setting(path, value):
    *owners, name = path.split(".")
    return lambda module: setattr(functools.reduce(getattr, owners, module), name, value)


CHANGES = {
    "shape": (lambda: nn.LayerNorm(8, elementwise_affine=False), setting("normalized_shape", (8, 8))),
    "weight": (lambda: nn.RMSNorm(8), wider),
    "broadcast weight": (lambda: llama.LlamaRMSNorm(8), setting("weight", nn.Parameter(torch.ones(1) * 3))),
    "unread bias": (lambda: llama.LlamaRMSNorm(8), biased),
    "epsilon": (lambda: llama.LlamaRMSNorm(8), setting("variance_epsilon", 4.0)),
    "format": (CustomLayerNorm, lambda norm: norm.options["format"].insert(0, "channels_first")),
    "child": (lambda: OddMLP(nn.SiLU()), setting("act", nn.Tanh())),
    "fusable child": (lambda: OddMLP(nn.SiLU()), setting("act", nn.ReLU())),
    "function": (lambda: OddMLP(F.silu), setting("act", torch.sigmoid)),
    "approximation": (lambda: OddMLP(nn.GELU()), setting("act.approximate", "tanh")),
    "dropout": (lambda: OddMLP(nn.SiLU()), setting("drop.p", 1.0)),
    "appended": (lambda: OddMLP(nn.Sequential(nn.SiLU())), lambda mlp: mlp.act.append(nn.Tanh())),
    "child's forward": (lambda: OddMLP(nn.SiLU()), setting("act.forward", torch.tanh)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_convert_counts(name):
    build, change = CHANGES[name]
    (stock, fused), x = with_fused_copy(build(), strict=True), torch.randn(2, 8, 8)
    for each in (stock, fused):
        change(each)
    assert_same_output(stock, fused, x)
    assert_same_output(stock, copy.deepcopy(fused), x)
    (row,) = octavo.summary(fused).fused
    assert row.fused == (name in ("shape", "weight", "epsilon", "fusable child", "approximation"))
    assert row.fused or row.reason


@pytest.mark.parametrize("name", ["weight", "epsilon", "format", "child", "function", "dropout"])
def test_a_change_after_compiling_counts(name):
    torch._dynamo.reset()
    build, change = CHANGES[name]
    (stock, fused), x, graphs = with_fused_copy(build(), strict=True), torch.randn(2, 8, 8), []

    def backend(graph, _):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    for each in (fused, copy.deepcopy(fused)):
        assert_same_output(stock, torch.compile(each, fullgraph=True, backend=backend), x)
    (graph,) = graphs  # modules that are built alike share their compiled code
    assert "norm_forward" in graph or "activation_forward" in graph
    for each in (stock, fused):
        change(each)
    assert_same_output(stock, torch.compile(fused, fullgraph=True, backend=backend), x)


def doubled(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


def without_rope(q, k, *_):
    return q, k


def muted(forward):
    return lambda *args, **kwargs: (forward(*args, **kwargs)[0] * 0, None)


def doubled_loss(forward):
    return lambda *args, **kwargs: type(result := forward(*args, **kwargs))(loss=result.loss * 2)


@pytest.mark.filterwarnings("ignore:With logits_to_keep")
@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (llama.LlamaRMSNorm, "forward", doubled),
        (llama.LlamaMLP, "forward", doubled),
        (llama.LlamaAttention, "forward", muted),
        (llama.LlamaForCausalLM, "forward", doubled_loss),
        (llama, "apply_rotary_pos_emb", lambda _: without_rope),
        (llama, "rotate_half", doubled),
        (F, "silu", doubled),
        (F, "cross_entropy", doubled),
    ],
)
def test_code_that_is_patched_after_convert_runs(owner, name, patch, monkeypatch):
    stock, fused = with_fused_copy(tiny_model("Llama", num_hidden_layers=1), fuse_loss=True)
    before = joined(loss_and_gradients(fused, tokens()))
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    actual, expected = (joined(loss_and_gradients(each, tokens())) for each in (fused, stock))
    assert relative_error(actual, expected) < 1e-5 < 1e-3 < relative_error(before, expected)
    monkeypatch.undo()
    assert all(row.fused for row in octavo.summary(fused).fused)


def test_the_fused_loss_follows_the_configuration():
    stock, fused = with_fused_copy(tiny_model("Llama", num_hidden_layers=1), fuse_loss=True)
    for each in (stock, fused):
        torch.manual_seed(0)
        each.resize_token_embeddings(120, mean_resizing=False)
    result, expected = (each(tokens(), labels=tokens()) for each in (fused, stock))
    assert result.logits is None
    torch.testing.assert_close(result.loss, expected.loss)
    fused.config.final_logit_softcapping = 0.1  # Llama does not read it
    with pytest.warns(UserWarning, match="keeps the logits"):
        torch.testing.assert_close(fused(tokens(), labels=tokens()).loss, expected.loss)


class TemperedForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, inputs_embeds=None, labels=None, temperature=None, **kwargs):
        hidden = self.model(input_ids=input_ids, inputs_embeds=inputs_embeds, **kwargs).last_hidden_state
        logits = self.lm_head(hidden) / (temperature or 1)
        loss = self.loss_function(logits, labels, self.config.vocab_size)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def test_an_argument_of_the_models_own_reaches_its_loss():
    stock, fused = with_fused_copy(TemperedForCausalLM(tiny_model("Llama").config), fuse_loss=True)
    assert fused(tokens(), labels=tokens()).logits is None
    with pytest.warns(UserWarning, match="argument of the model's own"):
        losses = [each(tokens(), labels=tokens(), temperature=0.1).loss for each in (fused, stock)]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("head", [None, "fp8"])
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
def test_a_batch_with_no_label_gives_zero_gradients(head, count):
    model = tiny_model("Llama", num_hidden_layers=1)
    octavo.convert(model, "fp8", overrides={"lm_head": head}, fuse_loss=True)
    loss = model(tokens(), labels=torch.full_like(tokens(), -100), num_items_in_batch=count).loss
    loss.backward()
    assert loss.isnan()
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_hook_on_all_modules_sees_the_activation():
    stock, fused = with_fused_copy(OddMLP(nn.SiLU()))
    with nn.modules.module.register_module_forward_hook(lambda own, _, y: y * (1 + (type(own) is nn.SiLU))):
        assert_same_output(stock, fused, torch.randn(2, 8))


def test_a_norm_that_is_parametrized_later_runs_and_reverts():
    stock, fused = with_fused_copy(nn.LayerNorm(8))
    for each in (stock, fused):
        parametrize.register_parametrization(each, "weight", nn.Tanh())
    assert_same_output(stock, fused, torch.randn(2, 8))
    assert_same_output(stock, octavo.revert(fused), torch.randn(2, 8))


def test_a_module_that_keeps_changing_is_not_checked_for_ever():
    stock, fused = with_fused_copy(nn.LayerNorm(8))
    for step in range(20):
        stock.eps = fused.eps = 1.0 + step
        assert_same_output(stock, fused, torch.randn(2, 8))
    assert "too often" in octavo.summary(fused).fused[0].reason


def test_the_check_calls_no_python_function_and_holds_no_module():
    model = octavo.convert(tiny_model("Llama", num_hidden_layers=1), fuse=True)
    parts, x, calls = list(model.model.layers[0].children()), torch.randn(1, 2, 48), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        fusions = list(map(type(parts[0]).fusion_for, parts, [x] * 4, [True] * 4))
    finally:
        sys.setprofile(None)
    assert all(fusions)
    assert calls == ["fusion_for"] * 4
    gc.disable()
    try:
        copies = [weakref.ref(pickle.loads(pickle.dumps(part)).eval()) for part in parts]
        assert not any(own() for own in copies)
    finally:
        gc.enable()


@pytest.mark.parametrize("held_as", ["buffer", "tensor", "parametrisation"])
@pytest.mark.parametrize("change", ["fuse", "pack", "pack and fuse"])
def test_a_bias_that_is_no_parameter_is_added(change, held_as):
    stock, ids = tiny_model("Llama").eval(), tokens()
    model = copy.deepcopy(stock)
    if "pack" in change:
        octavo.pack(model, "fp8")
    if "fuse" in change:
        octavo.convert(model, "bf16" if "pack" in change else "fp8", fuse=True)
    for own in (stock, model):
        layer = own.model.layers[0].self_attn.o_proj
        bias = torch.linspace(-1, 1, own.config.hidden_size)
        del layer.bias
        if held_as == "tensor":
            layer.bias = bias
        else:
            layer.register_buffer("bias", bias)
        if held_as == "parametrisation":
            parametrize.register_parametrization(layer, "bias", nn.Tanh())
    assert relative_error(model(ids).logits, stock(ids).logits) < 0.1
