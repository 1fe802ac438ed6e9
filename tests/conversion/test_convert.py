import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import octavo
from tests.support import layers
from tests.support.checks import assert_all_same, assert_same_bits
from tests.support.layers import batch, mlp


class Named(nn.Linear):
    def describe(self):
        return "mine"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Causal(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(nn.functional.pad(x, (2, 0)), weight, bias)


class Watched(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


def decoder():
    def block():
        experts = nn.ModuleList([nn.Linear(8, 8)])
        return nn.ModuleDict(
            {"q_proj": nn.Linear(8, 8), "mlp": nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": experts})}
        )

    return nn.ModuleDict(
        {
            "embed": nn.Embedding(10, 8),
            "blocks": nn.ModuleList([block(), block()]),
            "lm_head": nn.Linear(8, 10),
        }
    )


def recipes(model):
    return {layer.name: layer.recipe.name for layer in octavo.summary(model).layers if layer.recipe}


def reasons(model):
    return {layer.name: layer.reason for layer in octavo.summary(model).layers if layer.recipe is None}


def test_parameters_ties_and_an_earlier_optimizer_survive():
    model = nn.Sequential(nn.Linear(48, 48), nn.Linear(48, 48))
    model[1].weight = model[0].weight
    before, optimizer, start = list(model.parameters()), layers.sgd(model), model[0].weight.detach().clone()
    assert octavo.convert(model, "fp8-delayed") is model
    layers.train(model, optimizer, [0])
    assert [id(parameter) for parameter in model.parameters()] == [id(parameter) for parameter in before]
    assert not torch.equal(model[1].weight, start)
    assert all(octavo.scaling_state(model)[f"{index}.scales"].all() for index in range(2))


def test_hooks_class_name_and_methods_survive():
    layer, calls = Named(48, 32), []
    layer.register_forward_pre_hook(lambda *_: calls.append("before"))
    layer.register_forward_hook(lambda *_: calls.append("after"))
    layer.register_full_backward_hook(lambda *_: calls.append("backward"))
    layers.forward_backward(octavo.convert(layer), batch(0))
    assert calls == ["before", "after", "backward"]
    assert isinstance(layer, Named)
    assert (type(layer).__name__, layer.describe(), recipes(layer)) == ("Named", "mine", {"": "fp8"})
    assert type(octavo.revert(layer)) is Named


def test_accelerates_hook_calls_the_converted_forward():
    hooks = pytest.importorskip("accelerate.hooks")
    model = mlp()
    hooks.add_hook_to_module(model[0], hooks.ModelHook())
    assert_same_bits(octavo.convert(model)(batch(0)), mlp("fp8")(batch(0)))
    assert_same_bits(octavo.revert(model)(batch(0)), mlp()(batch(0)))


def awkward():
    patched = nn.Linear(8, 8)
    patched.forward = lambda x: x
    return nn.ModuleDict(
        {
            "plain": nn.Linear(8, 8),
            "own": Doubling(8, 8),
            "patched": patched,
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            "hooked": nn.utils.spectral_norm(nn.Linear(8, 8)),
            "complex": nn.Linear(8, 8, dtype=torch.complex64),
            "lazy": nn.LazyLinear(8),
            "conv": nn.Conv3d(8, 8, 1),
            "causal": Causal(8, 8, 3),
            "attention": Watched(8, 2),
        }
    )


def test_layers_that_cannot_be_converted_stay_with_a_reason():
    model = awkward()
    classes = {name: type(module) for name, module in model.named_modules() if name != "plain"}
    found = reasons(octavo.convert(model))
    expected = {
        "own": "own forward",
        "patched": "replaced on the instance",
        "normed": "parametrized",
        "hooked": "computed",
        "complex": "complex64",
        "lazy": "lazy",
        "conv": "all_convolutions=True",
        "causal": "own _conv_forward",
        "attention": "own forward",
        "attention.out_proj": "without calling it",
    }
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())
    assert all(type(model.get_submodule(name)) is cls for name, cls in classes.items())


def test_embeddings_heads_and_routers_are_left_alone_unless_named():
    model = octavo.convert(decoder())
    routers = {f"blocks.{index}.mlp.gate": "expert router" for index in range(2)}
    assert reasons(model) == {"embed": "embedding", **routers, "lm_head": "output head"}
    assert octavo.summary(model).coverage == 1
    assert recipes(octavo.convert(model, overrides={"lm_head": "mxfp8"}))["lm_head"] == "mxfp8"


def test_a_pattern_for_a_whole_block_does_not_name_its_router():
    model = octavo.convert(decoder(), overrides={"blocks.0": "bf16"})
    assert reasons(model)["blocks.0.mlp.gate"] == "expert router"
    assert recipes(model)["blocks.0.q_proj"] == "bf16"


def test_the_last_linear_is_not_taken_for_a_head():
    assert recipes(mlp("fp8")) == {"0": "fp8", "2": "fp8"}


def test_skip_wins_over_overrides_and_the_last_override_wins():
    overrides = {"blocks.*.q_proj": "int8", "blocks.1": "mxfp8", "blocks.1.mlp": "nvfp4"}
    model = octavo.convert(decoder(), skip=["blocks.0.q_*"], overrides=overrides)
    assert recipes(model) == {
        "blocks.0.mlp.experts.0": "fp8",
        "blocks.1.q_proj": "mxfp8",
        "blocks.1.mlp.experts.0": "nvfp4",
    }
    assert reasons(model)["blocks.0.q_proj"] == "skipped"
    assert octavo.summary(model).coverage == 0.75


@pytest.mark.parametrize("skip", ["2", ("2",), lambda name, module: module.in_features == 64])
def test_skip_takes_a_pattern_several_or_a_predicate(skip):
    assert recipes(octavo.convert(mlp("int8"), skip=skip)) == {"0": "fp8"}


def test_converting_twice_keeps_the_state_and_a_new_recipe_replaces_it():
    model, _ = layers.warmed()
    cls, state = type(model[0]), octavo.scaling_state(model)
    assert_all_same(octavo.scaling_state(octavo.convert(model, "fp8-delayed")), state)
    fresh = mlp("mxfp8")
    fresh.load_state_dict(model.state_dict())
    assert_same_bits(octavo.convert(model, "mxfp8")(batch(0)), fresh(batch(0)))
    assert type(model[0]) is cls


def test_revert_gives_plain_modules():
    model = octavo.convert(mlp(), "fp8-delayed", skip="0").append(octavo.nn.Linear(48, 48))
    assert octavo.revert(model) is model
    assert b"octavo" not in pickle.dumps(model)
    assert_same_bits(model[:3](batch(0)), mlp()(batch(0)))


def fail_on_the_last(name, module):
    return name == "2" and 1 / 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": fail_on_the_last}, ZeroDivisionError, "zero"),
        ({"overrides": {"2": "fp9"}}, octavo.OctavoError, "Unknown recipe 'fp9'"),
        ({"overrides": ["2"]}, octavo.OctavoError, "must map patterns"),
        ({"skip": [nn.Linear]}, octavo.OctavoError, "glob patterns"),
        ({"skip": nn.Linear}, octavo.OctavoError, "glob patterns"),
        ({"fuse_loss": "yes"}, octavo.OctavoError, "True or False"),
        ({"skip": ["nowhere"]}, UserWarning, "matches no layer"),
        (
            {"recipe": "bf16", "overrides": {"2": "fp8"}, "strict": True},
            octavo.OctavoError,
            "would be emulated in '2'",
        ),
    ],
)
@pytest.mark.parametrize("start", [None, "int8"])
def test_a_failed_conversion_changes_nothing(options, error, message, start):
    model = mlp(start)
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        octavo.convert(model, **options)
    assert (repr(model), reasons(model)) == (repr(mlp(start)), reasons(mlp(start)))


def test_strict_refuses_a_layer_that_it_cannot_convert():
    with pytest.raises(octavo.OctavoError, match=r"Cannot convert 'own'.*skip"):
        octavo.convert(awkward(), "bf16", strict=True)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Conv3d(1, 1, 1), {}, "Nothing was converted"),
        (mlp(), {"skip": "*"}, "Nothing was converted"),
        (mlp(), {"skip": ["0", "q_proj"]}, "skip pattern 'q_proj' matches no layer"),
        (mlp(), {"overrides": {"7": "int8"}}, "overrides pattern '7' matches no layer"),
    ],
)
def test_a_conversion_that_misses_says_so(model, options, message):
    with pytest.warns(UserWarning, match=message):
        octavo.convert(model, **options)


def test_summary_prints_a_table():
    assert str(octavo.summary(octavo.convert(mlp(), "bf16", skip="2"))).splitlines() == [
        "layer  weights  recipe  back end  note",
        "0        3,072  bf16    cpu",
        "2        3,072  -       -         skipped",
        "1 of 2 layers converted, 50.0% of the matrix weights",
    ]
    with octavo.backend("reference"):
        (layer,) = octavo.summary(layers.layer("fp8")).layers
    assert (layer.backend, layer.emulated) == ("reference", True)


def test_hugging_face_llama_converts_whole_and_saves_as_before(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    plain = transformers.LlamaForCausalLM(config)
    model = octavo.convert(copy.deepcopy(plain), "fp8-delayed")
    assert (octavo.summary(model).coverage, reasons(model)) == (
        1,
        {"model.embed_tokens": "embedding", "lm_head": "output head"},
    )
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    tokens = torch.randint(50, (2, 19))
    for each in (model, plain):
        each(tokens, labels=tokens, use_cache=False).loss.backward()
    gradients = (
        torch.cat([parameter.grad.flatten() for parameter in each.parameters()]) for each in (model, plain)
    )
    assert 0.98 < torch.cosine_similarity(*gradients, dim=0) < 1
    model.save_pretrained(tmp_path)
    assert_all_same(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorchs_encoder_does_not_bypass_converted_layers_in_eval_mode():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(48, 2, 64, batch_first=True), 1).eval()
    x, padding = batch(0, 2, 5, 48), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    evaluate = torch.no_grad()(lambda: model(x, src_key_padding_mask=padding))
    plain = evaluate()
    octavo.convert(octavo.convert(model), "mxfp4")
    assert (evaluate() - plain)[0].abs().max() > 0.01
    octavo.revert(model)
    assert_same_bits(evaluate(), plain)
