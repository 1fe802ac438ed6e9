"""`convert(..., fuse=True)` against the stock models."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo.bench.layers import saved_bytes
from octavo.conversion.fusion.rotary import fused_rotary
from octavo.training.model import SIZES, ByteLlama
from tests.support.checks import assert_all_same, node_names, relative_error

transformers = pytest.importorskip("transformers")

from tests.support.models import FAMILIES, joined, loss_and_gradients, tiny_model, tokens  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:Cannot fuse")


def fused_kinds(model):
    rows = octavo.summary(model).fused
    assert [row for row in rows if not row.fused] == []
    return {row.kind for row in rows}


@pytest.mark.parametrize("family", FAMILIES)
def test_fused_fp32_gives_the_stock_logits_and_gradients(family):
    stock, ids = tiny_model(family), tokens()
    model = octavo.convert(copy.deepcopy(stock), "fp32", fuse=True, fuse_loss=family != "Bert", strict=True)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    assert {"norm", "attention", "activation" if family in ("GPT2", "Bert") else "gated MLP"} <= fused_kinds(
        model
    )
    assert list(model.state_dict()) == list(stock.state_dict())
    assert relative_error(model(ids).logits, stock(ids).logits) < 1e-5
    actual, expected = (loss_and_gradients(each, ids, attention_mask=mask) for each in (model, stock))
    assert max(relative_error(a, b) for a, b in zip(actual, expected, strict=True) if b.norm() > 1e-6) < 1e-4


@pytest.mark.parametrize("family", ["Llama", "Gemma", "GPT2", "Bert"])
def test_everything_on_follows_the_float32_gradient(family):
    stock, options = tiny_model(family), {"fuse_loss": family != "Bert", "fp8_attention": True}
    model = octavo.convert(copy.deepcopy(stock), "fp8-delayed", fuse=True, **options)
    without = octavo.convert(copy.deepcopy(stock), "fp8-delayed", fuse=True)
    actual, expected, other = (
        joined(loss_and_gradients(each, tokens())[1:]) for each in (model, stock, without)
    )
    assert 0.97 < F.cosine_similarity(actual, expected, 0) < 0.99999
    assert not torch.allclose(actual, other)


@pytest.mark.parametrize("recipe", ["fp8-delayed", "mxfp8", "int8"])
def test_sharing_casts_changes_no_bit_and_keeps_every_history(monkeypatch, recipe):
    def run():
        model = octavo.convert(tiny_model("Llama"), recipe, fuse=True, exact_activations=True)
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        for length in (5, 9, 13):
            seen += loss_and_gradients(model, tokens(2, length))
            optimizer.step()
        return [*seen, *octavo.scaling_state(model).values()]

    shared = run()
    monkeypatch.setattr("octavo.nn.fused.consumers.has_pre_hook", lambda layer: True)
    assert_all_same(shared, run())


def test_a_fused_llama_layer_saves_under_045_of_bf16():
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_key_value_heads": 4, "head_dim": 64}
    model = tiny_model("Llama", num_hidden_layers=1, **sizes).bfloat16()
    layer, x = model.model.layers[0], torch.randn(1, 64, 256, dtype=torch.bfloat16, requires_grad=True)
    turns = model.model.rotary_emb(x, torch.arange(64)[None])

    def saved():
        return saved_bytes(layer, x, position_embeddings=turns)

    stock = saved()
    octavo.convert(model, "fp8", fuse=True)
    compact = saved()
    octavo.convert(model, "fp8", fuse=True, exact_activations=True)
    assert compact <= 0.45 * stock < saved() < 0.7 * stock


def test_rotary_is_fused_and_the_class_itself_is_untouched():
    model = octavo.convert(tiny_model("Llama"), "fp32", fuse=True)
    builtin = octavo.convert(ByteLlama(SIZES["tiny"]), "fp32", fuse=True)
    for each, wanted in ((model, True), (builtin, True), (tiny_model("Llama"), False)):
        assert ("_RotaryFunctionBackward" in node_names(each(tokens())[0])) == wanted
    interleaved = type(tiny_model("Cohere").model.layers[0].self_attn)
    assert fused_rotary(interleaved) == {}


def test_fuse_loss_drops_the_logits_only_when_training_with_labels():
    stock, ids = tiny_model("Llama"), tokens()
    model = octavo.convert(copy.deepcopy(stock), "fp32", fuse_loss=True)
    assert model(ids, labels=ids).logits is None
    assert model(ids).logits is not None
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    for options in (
        {"num_items_in_batch": 7},
        {"shift_labels": ids.flip(1)},
        {"ignore_index": int(ids[0, 3])},
    ):
        expected = stock(ids, labels=ids, **options).loss
        torch.testing.assert_close(model(ids, labels=ids, return_dict=False, **options)[0], expected)
    assert len(model(ids, labels=ids, output_hidden_states=True).hidden_states) == 3
    assert model.eval()(ids, labels=ids).logits is not None
    assert torch.equal(model.generate(ids, max_new_tokens=3), stock.eval().generate(ids, max_new_tokens=3))


def test_a_model_that_scales_its_logits_keeps_its_own_loss():
    with pytest.warns(UserWarning, match="not the cross-entropy"):
        model = octavo.convert(tiny_model("Cohere"), "fp32", fuse_loss=True)
    assert model(tokens(), labels=tokens()).logits is not None


class ClippedRMSNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class ChannelsFirstLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class OddMLP(nn.Module):
    def __init__(self, limit=None, dropout=0.0):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(3, 3) for _ in range(3))
        self.limit, self.drop = limit, nn.Dropout(dropout)

    def forward(self, x):
        up = self.up_proj(x) if self.limit is None else self.up_proj(x).clamp(max=self.limit)
        return self.drop(self.down_proj(F.silu(self.gate_proj(x)) * up))


def test_what_fails_the_self_check_is_left_alone_with_a_reason():
    odd = [ClippedRMSNorm(3), ChannelsFirstLayerNorm(3), OddMLP(limit=7), OddMLP(dropout=0.1)]
    model = nn.Sequential(
        *odd, OddMLP(), nn.LayerNorm(3, bias=False), nn.LayerNorm(3, elementwise_affine=False)
    ).eval()
    classes, generator = [type(module) for module in model.modules()], torch.get_rng_state()
    with pytest.raises(octavo.OctavoError, match="Cannot fuse '0'"):
        octavo.convert(model, "fp32", fuse=True, strict=True)
    assert [type(module) for module in model.modules()] == classes
    rows = octavo.summary(octavo.convert(model, "fp32", fuse=True)).fused
    assert [row.fused for row in rows] == [False] * 4 + [True] * 3
    assert all("on a probe it differs" in row.reason for row in rows[:4])
    assert "on a probe it differs" in str(octavo.summary(model))
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["Llama", "Gemma", "GPT2"])
def test_fused_norms_keep_the_stock_output_type(family):
    for weights, inputs in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16)):
        stock = next(
            module for module in tiny_model(family).to(weights).modules() if "Norm" in type(module).__name__
        )
        x = torch.randn(2, 48, dtype=inputs)
        torch.testing.assert_close(
            octavo.convert(copy.deepcopy(stock), fuse=True)(x), stock(x), rtol=0.02, atol=0.02
        )


def test_fused_models_copy_pickle_save_and_revert(tmp_path):
    stock, ids = tiny_model("Llama"), tokens()
    with torch.device("meta"):
        assert fused_kinds(octavo.convert(tiny_model("Llama"), fuse=True, fuse_loss=True))
    model = octavo.convert(copy.deepcopy(stock), "fp8", fuse=True, fuse_loss=True)
    expected = loss_and_gradients(model, ids)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_all_same(loss_and_gradients(duplicate, ids), expected)
    model.gradient_checkpointing_enable()
    assert_all_same(
        loss_and_gradients(octavo.convert(model, "fp8", fuse=True, fuse_loss=True), ids), expected
    )
    model.save_pretrained(tmp_path)
    assert_all_same(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock.state_dict()
    )
    assert not octavo.summary(octavo.convert(model, "fp8")).fused
    octavo.revert(octavo.convert(model, "fp8", fuse=True))
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert not any(
        name.startswith(("_fusion", "_octavo")) for module in model.modules() for name in vars(module)
    )


def test_the_first_pass_may_be_a_checkpointed_one():
    stock = tiny_model("Llama")
    model = octavo.convert(copy.deepcopy(stock), "fp32", fuse=True)
    model.gradient_checkpointing_enable()
    assert relative_error(*(joined(loss_and_gradients(each, tokens())) for each in (model, stock))) < 1e-5


def test_skip_covers_fusion():
    model = octavo.convert(tiny_model("Llama"), fuse=True, skip=["model.layers.0", "model.norm"])
    left = {row.name for row in octavo.summary(model).fused if not row.fused}
    assert "model.norm" in left
    assert {name.split(".")[2] for name in left - {"model.norm"}} == {"0"}


def test_lora_adapters_see_real_inputs():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False)

    def gradients(before, after):
        model = after(peft.get_peft_model(before(tiny_model("Llama")), copy.deepcopy(config)))
        return joined(loss_and_gradients(model, tokens())[1:])

    def fuse(model):
        state = torch.get_rng_state()
        octavo.convert(model, "fp8", fuse=True, fuse_loss=True)
        assert torch.equal(torch.get_rng_state(), state)
        return model

    expected = gradients(lambda model: model, lambda model: model)
    for order in ((fuse, lambda model: model), (lambda model: model, fuse)):
        assert 0.97 < F.cosine_similarity(gradients(*order), expected, 0) < 0.9999


def test_options_that_cannot_apply_say_so():
    with pytest.raises(octavo.OctavoError, match="fuse=True as well"):
        octavo.convert(nn.Linear(2, 2), fp8_attention=True)
    with pytest.warns(UserWarning, match="no causal Hugging Face model"):
        octavo.convert(nn.Linear(2, 2), fuse_loss=True)
    with pytest.warns(UserWarning, match='attn_implementation="sdpa"'):
        octavo.convert(tiny_model("Llama", attn_implementation="eager"), fuse=True, fp8_attention=True)
    model = octavo.convert(tiny_model("Llama"), fuse=True, fp8_attention=True)
    model.set_attn_implementation("eager")
    with pytest.warns(UserWarning, match="not in FP8"):
        model(tokens())


@pytest.mark.parametrize(("family", "fp8_attention"), [("Llama", True), ("GPT2", False)])
def test_fused_models_compile_whole(family, fp8_attention):
    torch._dynamo.reset()
    model = tiny_model(family, use_cache=False)
    octavo.convert(model, "fp8-delayed", fuse=True, fuse_loss=True, fp8_attention=fp8_attention)
    model.gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=fp8_attention):
        actual, expected = (joined(loss_and_gradients(each, tokens())) for each in (compiled, model))
    assert relative_error(actual, expected) < 0.01


def test_stock_grad_scaler_and_clipping_work():
    model, scaler = (
        octavo.convert(tiny_model("Llama"), "fp8-delayed", fuse=True, fuse_loss=True),
        torch.amp.GradScaler("cpu", 2.0**30),
    )
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(25):
        with torch.autocast("cpu", torch.float16):
            losses.append(model(tokens(), labels=tokens()).loss)
        scaler.scale(losses[-1]).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 1 < scaler.get_scale() < 2.0**30
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hook_that_works_in_place_counts_where_tensors_have_no_version(compiled):
    def in_place(x):
        x.mul_(-4)

    def logits(scale, run):
        model = octavo.convert(tiny_model("Llama", num_hidden_layers=1, use_cache=False), "fp8", fuse=True)
        layer = model.model.layers[0]
        layer.input_layernorm.register_forward_hook(lambda _, inputs, y: scale(y))
        layer.mlp.register_forward_pre_hook(lambda _, inputs: scale(inputs[0]))
        with torch.no_grad() if compiled else torch.inference_mode():
            return run(model)(tokens()).logits

    torch._dynamo.reset()
    actual = logits(in_place, lambda model: torch.compile(model, backend="eager", disable=not compiled))
    assert relative_error(actual, logits(lambda x: x * -4, lambda model: model)) < 0.01


def test_a_hook_or_a_loss_function_set_after_converting_is_not_passed_by():
    stock = tiny_model("Llama")
    model, ids = octavo.convert(copy.deepcopy(stock), "fp32", fuse=True, fuse_loss=True), tokens()
    for each in (model, stock):
        each.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, inputs, y: y * 100)
        each.loss_function = lambda logits, **_: logits.square().mean()
    assert relative_error(model(ids).logits, stock(ids).logits) < 1e-5
    with pytest.warns(UserWarning, match="new loss_function"):
        torch.testing.assert_close(model(ids, labels=ids).loss, stock(ids, labels=ids).loss)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_shared_cast_keeps_the_larger_amax_that_a_sibling_saw_alone(compiled):
    torch._dynamo.reset()
    mlp = octavo.convert(tiny_model("Llama"), "fp8-delayed", fuse=True).model.layers[0].mlp
    x = torch.ones(3, mlp.up_proj.in_features)
    mlp.up_proj(5 * x)
    (torch.compile(mlp, fullgraph=True, backend="aot_eager") if compiled else mlp)(x)
    octavo.step(mlp)
    state = octavo.scaling_state(mlp)
    assert [state[f"{name}_proj.input_history"][0] for name in ("gate", "up")] == [1, 5]
