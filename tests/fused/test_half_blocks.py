"""A decoder layer as two autograd nodes, against the same layer run module by module."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import octavo
from octavo.bench.layers import saved_bytes
from octavo.training.model import ByteLlama, Size
from tests.support.cases import QUANTISED
from tests.support.checks import assert_all_same, node_names, relative_error

transformers = pytest.importorskip("transformers")

from tests.support.models import joined, loss_and_gradients, tiny_model, tokens  # noqa: E402

ALIGNED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 64}


def fused(family="Llama", recipe="fp8-delayed", *, sizes=None, **options):
    return octavo.convert(tiny_model(family, **sizes or {}), recipe, fuse=True, **options)


def by_modules(model):
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.register_forward_hook(lambda *_: None)
    return model


def half_blocks(model, ids=None):
    return node_names(model(tokens() if ids is None else ids)[0])["_AfterFunctionBackward"]


def train(model, batches=((2, 13), (1, 7)), device="cpu", autocast=False):
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for shape in batches:
        ids = tokens(*shape).to(device)
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = model(ids, ids) if isinstance(model, ByteLlama) else model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        seen += [loss.detach(), *(weight.grad for weight in model.parameters() if weight.requires_grad)]
        optimizer.step()
    return [*seen, *octavo.scaling_state(model).values()]


def assert_same_training(model, layers=2, **options):
    other = by_modules(model)
    assert_all_same(train(model, **options), train(other, **options))
    with torch.autocast("cpu", torch.bfloat16, options.get("autocast", False)):
        assert (half_blocks(model), half_blocks(other)) == (layers, 0)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("recipe", QUANTISED)
def test_every_recipe_keeps_its_bits(recipe, merged):
    assert_same_training(fused(recipe=recipe, merge_projections=merged).bfloat16())


@pytest.mark.parametrize("family", ["Mistral", "Qwen2", "Qwen3", "Gemma"])
def test_other_families_keep_their_bits(family):
    assert_same_training(fused(family, merge_projections=True))


@pytest.mark.parametrize("family", ["Gemma2", "Granite", "Olmo", "Helium", "SmolLM3", "Phi3"])
def test_a_layer_that_does_more_runs_its_own_code(family):
    assert half_blocks(fused(family)) == 0


@pytest.mark.parametrize("autocast", [False, True])
def test_the_built_in_model_keeps_its_bits(autocast):
    model = octavo.convert(ByteLlama(Size(32, 2, 48, 2)), "fp8", fuse=True, merge_projections=True)
    assert_same_training(model, autocast=autocast)


@pytest.mark.parametrize(
    "options",
    [{"exact_activations": True}, {"fp8_attention": True}, {"keep_weight_casts": True}],
    ids=lambda options: min(options),
)
def test_options_under_autocast_keep_their_bits(options):
    assert_same_training(fused(sizes={"attention_bias": True, "mlp_bias": True}, **options), autocast=True)


@pytest.mark.parametrize("frozen", ["layernorm", "mlp", "_proj", "embed_tokens"])
def test_frozen_parts_get_no_gradient(frozen):
    model = fused(merge_projections=True)
    for name, weight in model.named_parameters():
        weight.requires_grad_(frozen not in name)
    assert_same_training(model)


@pytest.mark.parametrize("anywhere", ["hopper", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(
    ("recipe", "merged", "length"),
    [("fp8-delayed", True, 64), ("fp8-delayed", False, 5), ("fp8", True, 5), ("fp8-block", True, 5)],
)
def test_the_gpus_kernels_agree_with_the_cpus(anywhere, recipe, merged, length):
    sizes = (ALIGNED if merged else {"attention_bias": True}) | {"num_hidden_layers": 1}
    model = fused(recipe=recipe, sizes=sizes, merge_projections=merged, keep_weight_casts=not merged)
    model.model.norm = nn.Identity()
    # A first step fills the histories. 64 tokens need no masks.
    batches, on_cpu = [(1, 3)] * (recipe == "fp8-delayed") + [(1, length)], copy.deepcopy(model)
    actual = train(model.to(anywhere), batches, anywhere)
    assert "run as half-blocks ×1" in str(octavo.summary(model))
    with octavo.backend("cpu"):
        expected = train(on_cpu, batches)
    # Sums in another order tip a few codes. A wrong scale or a missing term would be far off.
    errors = [relative_error(a, b) for a, b in zip(actual, expected, strict=True) if b.any()]
    assert max(errors) < (0.02 if anywhere == "cpu" else 0.1)


def test_the_gradient_follows_float64():
    exact = joined(loss_and_gradients(tiny_model("Llama").double(), tokens())[1:])
    model = fused(recipe="fp8-block", merge_projections=True)
    assert 0.02 < relative_error(joined(loss_and_gradients(model, tokens())[1:]), exact) < 0.15


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def double(owner):
    forward = owner.forward
    owner.forward = lambda *args: 2 * forward(*args)


CHANGES = {
    "a hook on a projection": lambda layer: layer.mlp.up_proj.register_forward_hook(lambda _, x, y: 2 * y),
    "a hook before a norm": lambda layer: layer.input_layernorm.register_forward_pre_hook(
        lambda _, x: x[0] + 1
    ),
    "a hook on the activation": lambda layer: layer.mlp.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
    "a backward hook": lambda layer: layer.mlp.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "a wrapped forward": lambda layer: double(layer.self_attn.v_proj),
    "a parametrised bias": lambda layer: parametrize.register_parametrization(
        layer.self_attn.q_proj, "bias", Doubled()
    ),
    "a parametrised norm": lambda layer: parametrize.register_parametrization(
        layer.input_layernorm, "weight", Doubled()
    ),
    "another module": lambda layer: setattr(layer, "mlp", nn.Tanh()),
    "a plain projection": lambda layer: octavo.revert(layer.self_attn.o_proj),
    "another recipe": lambda layer: octavo.convert(layer.mlp.down_proj, "mxfp4"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_steps_aside_for_what_watches_or_changes_its_insides(change):
    model = fused("Qwen2", "fp8")
    assert half_blocks(model) == 2
    other = by_modules(model)
    for each in (model, other):
        CHANGES[change](each.model.layers[1])
    assert half_blocks(model) == 1
    assert_all_same(train(model), train(other))


def test_changed_settings_are_followed():
    model = fused(recipe="fp8")
    assert half_blocks(model) == 2
    for layer in model.model.layers:
        layer.input_layernorm.variance_epsilon, layer.self_attn.scaling = 0.5, 2.0
        layer.mlp.act_fn = nn.ReLU()
    assert_same_training(model)


def test_a_patched_class_and_a_hook_on_all_modules_are_obeyed(monkeypatch):
    model, seen = fused(recipe="fp8"), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(tokens())
    assert model.model.layers[0].mlp.gate_proj in seen
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama.LlamaDecoderLayer, "forward", lambda _, x, **__: x
    )
    torch.testing.assert_close(model.model(tokens())[0], model.model.norm(model.model.embed_tokens(tokens())))


def test_the_summary_says_which_layers_step_aside():
    model = fused(skip="*.1.mlp.up_proj")
    assert "decoder layers that run as half-blocks ×1" in str(octavo.summary(model))
    assert "module by module ×1: a projection is not converted" in str(octavo.summary(model))
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    assert "×1: sibling projections differ in what they train" in str(octavo.summary(model))
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    assert "×1: a norm or the MLP runs its own code" in str(octavo.summary(model))


def save_all(*_, **__):
    return CheckpointPolicy.MUST_SAVE


@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(create_selective_checkpoint_contexts, save_all),
        },
    ],
    ids=["reentrant", "plain", "selective"],
)
@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
def test_checkpointing_changes_no_bit(recipe, how):
    model, other = (
        fused(recipe=recipe, sizes={"use_cache": False}, merge_projections=True) for _ in range(2)
    )
    model.gradient_checkpointing_enable(how)
    assert_all_same(train(model), train(other))


@pytest.mark.parametrize("hooked", [(True, False, True), (False, True, False), (False, False, True)])
def test_a_checkpoints_second_pass_takes_the_route_of_its_own_first(hooked):
    """`hooked` is for two forward passes, and then the backward pass through both."""
    model = fused(recipe="fp8", sizes={"use_cache": False})
    expected = [2 * grad for grad in loss_and_gradients(copy.deepcopy(model), tokens())[1:]]
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def watching(wanted):
        act = model.model.layers[0].mlp.gate_proj
        return act.register_forward_hook(lambda *_: None) if wanted else contextlib.nullcontext()

    loss = 0
    for wanted in hooked[:2]:
        with watching(wanted):
            loss = loss + model(tokens(), labels=tokens()).loss
    with watching(hooked[2]):
        actual = torch.autograd.grad(loss, model.parameters())
    assert relative_error(joined(actual), joined(expected)) < 1e-6


def test_the_hooks_that_transformers_leaves_behind_count_only_while_they_collect():
    model = fused(sizes={"attn_implementation": "eager"})
    assert len(model(tokens(), output_attentions=True).attentions) == 2
    assert half_blocks(model) == 2
    assert len(model(tokens(), output_hidden_states=True).hidden_states) == 3


def test_generation_with_a_cache_and_padding_gives_the_same_logits():
    model, ids = fused(recipe="mxfp8").eval(), tokens()
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_all_same(
        *(each.generate(ids, attention_mask=mask, **options).logits for each in (model, by_modules(model)))
    )


def test_it_saves_no_more_than_the_modules_do():
    model = fused(recipe="fp8", sizes=ALIGNED).bfloat16()
    ours, theirs = (saved_bytes(each.model, tokens(1, 64)) for each in (model, by_modules(model)))
    assert ours <= theirs


def test_pickling_packing_and_reverting():
    model = pickle.loads(pickle.dumps(fused(merge_projections=True)))
    assert half_blocks(model) == 2
    packed = pickle.loads(pickle.dumps(octavo.pack(copy.deepcopy(model), "fp8")))
    never_fused = octavo.pack(tiny_model("Llama"), "fp8")
    assert relative_error(packed(tokens()).logits, never_fused(tokens()).logits) < 1e-5
    stock = tiny_model("Llama")
    assert [type(own) for own in octavo.revert(model).modules()] == [type(own) for own in stock.modules()]
