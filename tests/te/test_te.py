"""`octavo.te` against formulas in float64, written from Transformer Engine's documented layouts."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F

import octavo
import octavo.te as te
from octavo.te import recipe as recipes
from tests.support.checks import assert_all_same, relative_error
from tests.support.gradients import outputs_and_gradients
from tests.support.oracle import fake_quantized

PRESETS = {
    "fp8-delayed": recipes.DelayedScaling(reduce_amax=False),
    "fp8": recipes.Float8CurrentScaling(),
    "mxfp8": recipes.MXFP8BlockScaling(),
    "fp8-block": recipes.Float8BlockScaling(),
    "nvfp4": recipes.NVFP4BlockScaling(),
}


def shaken(module):
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * 0.2
    return module, {name: weight.double() for name, weight in module.state_dict().items()}


@pytest.mark.parametrize("name", PRESETS)
def test_each_recipe_is_its_preset_and_runs_only_inside_autocast(name):
    assert PRESETS[name].to_octavo() == octavo.recipe(name)
    (layer, _), x = shaken(te.Linear(40, 24)), torch.randn(5, 3, 40)
    ours = octavo.nn.Linear(40, 24, recipe=name)
    ours.load_state_dict(layer.state_dict())
    with te.autocast(recipe=PRESETS[name]):
        assert torch.equal(layer(x), ours(x))
        with te.fp8_autocast(enabled=False):
            assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))
        assert torch.equal(layer(x, is_first_microbatch=True), ours(x))
    assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))


def test_recipe_options_reach_the_casts():
    delayed = recipes.DelayedScaling(2, recipes.Format.E4M3, 16, "most_recent").to_octavo().grad_input.lhs
    assert delayed == octavo.Cast("e4m3", delayed=octavo.Delayed(16, 2, "most_recent", reduce_amax=True))
    plain = recipes.NVFP4BlockScaling(True, True, True).to_octavo()
    assert {cast for product in plain.products for cast in (product.lhs, product.rhs)} == {
        octavo.Cast("e2m1", (1, 16), "e4m3")
    }
    assert not plain.grad_weight.rotate
    changed = recipes.Float8BlockScaling(w_block_scaling_dim=1)
    changed.fp8_format = recipes.Format.HYBRID
    assert changed.to_octavo().grad_input == octavo.Product(
        *(octavo.Cast(name, (1, 128), "pow2") for name in ("e5m2", "e4m3"))
    )


def test_delayed_scales_advance_and_survive_passes_in_full_precision():
    layer, recipe = (
        te.Linear(8, 8),
        recipes.DelayedScaling(amax_history_len=4, amax_compute_algo=lambda rows: rows.sum(0)),
    )
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for amax in (1.0, 3.0):
        with te.autocast(recipe=recipe):
            y = layer(torch.full((2, 8), amax))
        y.sum().backward()
        optimizer.step()
        layer(torch.full((2, 8), 100.0))
    state = {key.rpartition(".")[2]: value for key, value in octavo.scaling_state(layer).items()}
    assert (state["input_history"].tolist(), state["scales"][0].item()) == ([3, 1, 0, 0], 448 / 4)


def layer_norm(x, weights, prefix):
    gain, bias = weights[prefix + "layer_norm_weight"], weights.get(prefix + "layer_norm_bias")
    return (
        F.rms_norm(x, gain.shape, gain + 1, 1e-5) if bias is None else F.layer_norm(x, gain.shape, gain, bias)
    )


def attention(q, k, v, keep, bias=0):
    """All are [tokens, batch, heads, width]."""
    k, v = (part.repeat_interleave(q.shape[2] // part.shape[2], 2) for part in (k, v))
    scores = torch.einsum("sbhd,tbhd->bhst", q, k) / q.shape[3] ** 0.5 + bias
    return torch.einsum("bhst,tbhd->sbhd", scores.masked_fill(~keep, -1e300).softmax(-1) * keep, v).flatten(2)


@pytest.mark.parametrize("fused", [False, True])
def test_transformer_layer_has_the_documented_names_and_layouts(fused):
    options = (
        {"activation": "swiglu", "normalization": "RMSNorm", "zero_centered_gamma": True} if fused else {}
    )
    layer, w = shaken(te.TransformerLayer(24, 40, 4, 2, 1e-5, 0.0, 0.0, fuse_qkv_params=fused, **options))
    first, mlp = "self_attention.layernorm_qkv.", "layernorm_mlp."
    angles = te.RotaryPositionEmbedding(6, rotary_base=50)(9)

    def turn(x):
        turns = torch.arange(7.0).double()[:, None, None, None] * 50 ** (-torch.arange(3.0).double() / 3)
        y = torch.complex(x[..., :3], x[..., 3:]) * torch.polar(turns * 0 + 1, turns)
        return torch.cat([y.real, y.imag], -1)

    def formula(x):
        normed = layer_norm(x, w, first)
        if fused:
            groups = F.linear(normed, w[first + "weight"], w[first + "bias"]).view(7, 3, 2, 4, 6)
            q, k, v = groups[:, :, :, :2].flatten(2, 3), groups[:, :, :, 2], groups[:, :, :, 3]
        else:
            parts = (
                F.linear(normed, w[f"{first}{name}_weight"], w[f"{first}{name}_bias"])
                for name in ("query", "key", "value")
            )
            q, k, v = (part.unflatten(2, (-1, 6)) for part in parts)
        mixed = attention(turn(q), turn(k), v, torch.ones(7, 7).tril().bool())
        x = x + F.linear(mixed, w["self_attention.proj.weight"], w["self_attention.proj.bias"])
        inner = F.linear(layer_norm(x, w, mlp), w[mlp + "fc1_weight"], w[mlp + "fc1_bias"])
        inner = F.silu(inner[..., :40]) * inner[..., 40:] if fused else F.gelu(inner, approximate="tanh")
        return x + F.linear(inner, w[mlp + "fc2_weight"], w[mlp + "fc2_bias"])

    x = torch.randn(7, 3, 24)
    expected = outputs_and_gradients(formula, x.double())
    assert (
        max(
            map(relative_error, outputs_and_gradients(lambda x: layer(x, rotary_pos_emb=angles), x), expected)
        )
        < 1e-5
    )
    with te.autocast(recipe=recipes.DelayedScaling(fp8_dpa=fused)):
        actual = outputs_and_gradients(lambda x: layer(x, rotary_pos_emb=angles), x)
    assert 1e-3 < max(map(relative_error, actual, expected)) < 0.2


QUERY, KEY = torch.arange(4)[:, None], torch.arange(6)
PADDING = (
    torch.arange(4) >= torch.tensor([4, 2]).view(2, 1, 1, 1),
    torch.arange(6) >= torch.tensor([3, 6]).view(2, 1, 1, 1),
)
UNPADDED = ~PADDING[0].mT & ~PADDING[1]


@pytest.mark.parametrize(
    ("options", "keep"),
    [
        ({}, KEY <= QUERY),
        ({"attn_mask_type": "no_mask", "attention_mask": PADDING}, KEY >= 0),
        ({"attn_mask_type": "causal_bottom_right"}, KEY <= QUERY + 2),
        ({"window_size": (1, 0), "checkpoint_core_attention": True}, (KEY <= QUERY) & (KEY >= QUERY - 1)),
        ({"attn_mask_type": "no_mask", "window_size": (-1, 0)}, KEY + QUERY >= 0),
        ({"attn_mask_type": "no_mask", "window_size": (1, 1)}, (KEY - QUERY - 2).abs() <= 1),
        ({"attn_mask_type": "arbitrary", "attention_mask": (KEY + QUERY) % 3 == 0}, (KEY + QUERY) % 3 != 0),
        ({"attn_mask_type": "padding_causal", "attention_mask": PADDING}, UNPADDED & (KEY <= QUERY)),
        (
            {"attn_mask_type": "padding_causal_bottom_right", "attention_mask": PADDING},
            UNPADDED & (QUERY + torch.tensor([-1, 4]).view(2, 1, 1, 1) >= KEY),
        ),
    ],
)
def test_masks_layouts_and_biases(options, keep):
    core, bias = te.DotProductAttention(4, 8, num_gqa_groups=2), torch.randn(1, 4, 4, 6)
    q, k, v = torch.randn(4, 2, 4, 8), torch.randn(6, 2, 2, 8), torch.randn(6, 2, 2, 8)
    exact = [part.double() for part in (q, k, v)]
    assert relative_error(core(q, k, v, **options), attention(*exact, keep)) < 1e-5
    biased = {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": bias, "qkv_format": "bshd"}
    y = core(*(part.transpose(0, 1) for part in (q, k, v)), **options, **biased)
    assert relative_error(y.transpose(0, 1), attention(*exact, keep, bias / 8**0.5)) < 1e-5


@pytest.mark.parametrize("fused", [False, True])
def test_cross_attention(fused):
    layer, w = shaken(
        te.MultiheadAttention(
            12,
            2,
            None,
            0.0,
            attention_type="cross",
            attn_mask_type="no_mask",
            fuse_qkv_params=fused,
            bias=False,
        )
    )
    x, memory = torch.randn(3, 2, 12), torch.randn(5, 2, 12).double()
    if fused:
        k, v = F.linear(memory, w["key_value.weight"]).view(5, 2, 2, 2, 6).unbind(3)
    else:
        k, v = (F.linear(memory, w[f"key_value.{name}_weight"]).view(5, 2, 2, 6) for name in ("key", "value"))
    mixed = attention(
        F.linear(x.double(), w["query_layer.weight"]).view(3, 2, 2, 6), k, v, torch.tensor(True)
    )
    assert relative_error(layer(x, encoder_output=memory.float()), F.linear(mixed, w["proj.weight"])) < 1e-5


def test_the_other_arrangements_of_a_layer():
    def build(**options):
        return shaken(te.TransformerLayer(12, 16, 2, hidden_dropout=0.0, attention_dropout=0.0, **options))[0]

    x, memory = torch.randn(3, 2, 12), torch.randn(5, 2, 12)
    layer = build(parallel_attention_mlp=True)
    torch.testing.assert_close(layer(x), x + layer.self_attention(x) + layer.layernorm_mlp(x))
    layer = build(layer_type="decoder", output_layernorm=True, apply_residual_connection_post_layernorm=True)
    y = sum(layer.inter_attention(x + layer.self_attention(x), encoder_output=memory))
    torch.testing.assert_close(layer(x, encoder_output=memory), layer.layernorm(sum(layer.layernorm_mlp(y))))
    assert {
        "self_attention.qkv.query_weight",
        "inter_attention.layernorm_query.query_weight",
        "layernorm.bias",
    } <= set(layer.state_dict())
    with torch.autocast("cpu", torch.bfloat16), te.autocast():
        assert layer(x, encoder_output=memory).dtype == torch.bfloat16


def test_returned_biases_and_norm_outputs():
    (layer, w), x = (
        shaken(te.LayerNormLinear(8, 6, return_bias=True, return_layernorm_output=True)),
        torch.randn(4, 8),
    )
    with te.autocast():
        y, bias, normed = layer(x)
    assert relative_error(normed, layer_norm(x.double(), w, "")) < 1e-6
    assert torch.equal(bias, layer.bias)
    x_values, w_values = (fake_quantized(each, octavo.Cast("e4m3")) for each in (normed, layer.weight))
    assert relative_error(y, F.linear(x_values, w_values)) < 1e-5
    assert te.Linear(8, 6, bias=False, return_bias=True)(x)[1].numel() == 0
    assert te.LayerNorm(8)(x.bfloat16()).dtype == torch.float32


def test_grouped_linear_with_an_empty_group():
    (layer, w), x = shaken(te.GroupedLinear(3, 16, 8)), torch.randn(7, 16)
    expected = torch.cat(
        [F.linear(rows.double(), w[f"weight{i}"], w[f"bias{i}"]) for i, rows in enumerate(x.split([2, 0, 5]))]
    )
    assert relative_error(layer(x, [2, 0, 5]), expected) < 1e-6
    with te.autocast(recipe=recipes.MXFP8BlockScaling()):
        y = layer(x, [2, 0, 5])
    y.sum().backward()
    assert 1e-3 < relative_error(y, expected) < 0.1
    assert [bool(getattr(layer, f"weight{i}").grad.any()) for i in range(3)] == [True, False, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_under_the_forward_recipe(reentrant):
    def gradients(layer, call):
        torch.manual_seed(1)
        with te.autocast(recipe=recipes.NVFP4BlockScaling()):
            y = call(layer, torch.randn(5, 2, 32))
        y.square().sum().backward()
        return [weight.grad for weight in layer.parameters()]

    layer = te.TransformerLayer(32, 48, 2, init_method=lambda weight: weight.normal_(std=0.1))
    duplicate = pickle.loads(pickle.dumps(layer))
    checkpointed = gradients(
        layer, lambda layer, x: te.checkpoint(layer, x, attention_mask=None, use_reentrant=reentrant)
    )
    assert_all_same(checkpointed, gradients(duplicate, lambda layer, x: layer(x)))


class NeverRead(io.BytesIO):
    def read(self, *_):
        raise AssertionError("the extra state was read")

    getvalue = getbuffer = readinto = readline = seek = read


def test_checkpoints_load_strictly_and_their_extra_state_is_never_read():
    source, model = (
        torch.nn.Sequential(shaken(te.TransformerLayer(8, 8, 2, bias=False))[0], te.RMSNorm(8))
        for _ in range(2)
    )
    owners = (
        "self_attention.layernorm_qkv",
        "self_attention.core_attention.fused_attention",
        "layernorm_mlp",
    )
    stored = {**source.state_dict(), **{f"0.{owner}._extra_state": NeverRead() for owner in owners}}
    stored |= {"1._extra_state": torch.ones(9, dtype=torch.uint8), "0.layernorm_mlp.fc1_bias": torch.empty(0)}
    model.load_state_dict(stored, strict=True)
    assert_all_same(model.state_dict(), source.state_dict())
    assert "1._extra_state" in stored
    with pytest.raises(RuntimeError, match="Unexpected"):
        model.load_state_dict({**stored, "0.layernorm_mlp.fc1_bias": torch.ones(8)})


def test_convert_and_revert_leave_these_layers_to_their_region():
    model, x = torch.nn.Sequential(te.LayerNormMLP(8, 8), torch.nn.Linear(8, 8)), torch.randn(2, 8)
    expected = copy.deepcopy(model[0])(x)
    assert torch.equal(octavo.convert(model, "mxfp4", fuse=True)[0](x), expected)
    assert [str(layer.recipe) for layer in octavo.summary(model).layers] == ["fp8-delayed", "mxfp4"]
    assert torch.equal(octavo.revert(model)[0](x), expected)


def test_positional_arguments_follow_the_documented_order():
    layer = te.Linear(
        4, 6, False, False, None, 1, None, None, torch.nn.init.ones_, False, False, torch.bfloat16
    )
    assert (list(layer.state_dict()), layer.weight.dtype, layer.weight.sum()) == (
        ["weight"],
        torch.bfloat16,
        24,
    )
    sizes = 8, 2, None, 0.0, 1e-5, None, None, None, "causal", None, None
    for later, softcap in (((None, 1, 1), 0), ((5.0, None, 1, 1), 5)):  # version 2.21 added the first
        core = te.MultiheadAttention(*sizes, *later).core_attention
        assert (core.softcap, core.num_gqa_groups) == (softcap, 1)
    assert list(inspect.signature(te.LayerNormMLP).parameters)[3:5] == ["sequence_parallel", "return_bias"]
    assert te.Linear(500, 500).weight.std().item() == pytest.approx(0.023, rel=0.02)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: te.Linear(4, 4, delay_wgrad_compute=True), "does not support delay_wgrad_compute=True"),
        (lambda: te.ops.Sequential(), "does not implement te.ops.Sequential"),
        (lambda: te.get_cpu_offload_context(enabled=True), "save_on_cpu"),
        (lambda: te.Linear(4, 4, dtype=torch.half), "no argument 'dtype'"),
        (lambda: te.Linear(4, 5, parameters_split=("a", "b")), "does not divide"),
        (lambda: te.Linear(4, 4)(torch.ones(1, 4), fp8_output=True), "fp8_output"),
        (lambda: te.LayerNormMLP(4, 4, activation="mish"), "Choose from"),
        (
            lambda: te.TransformerLayer(4, 4, 2, self_attn_mask_type="padding")(torch.ones(1, 1, 4)),
            "bool attention_mask",
        ),
        (lambda: recipes.DelayedScaling(fp8_format=recipes.Format.E5M2), "E4M3 or"),
        (lambda: recipes.MXFP8BlockScaling(fp8_mha=True), "fp8_mha"),
        (lambda: te.autocast(amax_reduction_group=object()), "process group"),
        (lambda: te.checkpoint(abs, 1, distribute_saved_activations=True), "distribute_saved"),
    ],
)
def test_what_is_not_supported_raises_and_says_so(call, words):
    with pytest.raises(octavo.OctavoError, match=words):
        call()
