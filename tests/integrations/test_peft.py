import copy

import pytest
import torch
from torch import nn

import octavo
from tests.support import layers
from tests.support.checks import assert_all_same, assert_same_bits, relative_error
from tests.support.contractions import model_of

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.randint(1, 50, (4, 9), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
MODELS = {
    "LlamaForCausalLM": ({"intermediate_size": 48}, {"target_modules": ["q_proj", "down_proj", "lm_head"]}),
    "GPT2ForSequenceClassification": ({}, {"target_modules": ["c_attn"], "task_type": "SEQ_CLS"}),
}


def base(name):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**SIZES, **MODELS[name][0]))


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


def train(model, steps=3):
    torch.manual_seed(2)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    for _ in range(steps):
        model.train()(TOKENS).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@pytest.mark.parametrize("name", MODELS)
def test_converting_before_or_after_trains_alike_and_leaves_adapters_and_heads_alone(name):
    before = with_lora(octavo.convert(base(name), "fp8-delayed"), **MODELS[name][1])
    after = octavo.convert(with_lora(base(name), **MODELS[name][1]), "fp8-delayed")
    assert_all_same(train(before).state_dict(), train(after).state_dict())
    for model in (before, after):
        report = octavo.summary(model)
        assert report.coverage == 1
        assert {layer.reason for layer in report.layers if not layer.recipe} == {
            "embedding",
            "LoRA adapter",
            "output head",
        }
        assert all(
            value.count_nonzero() == 3
            for key, value in octavo.scaling_state(model).items()
            if "input_h" in key
        )


@pytest.mark.parametrize("name", MODELS)
def test_merging_gives_the_plain_models_weights_and_keeps_the_recipe(name):
    model = train(octavo.convert(with_lora(base(name), **MODELS[name][1]), "mxfp8"))
    expected = octavo.revert(copy.deepcopy(model)).merge_and_unload()
    merged = model.merge_and_unload()
    assert_all_same(merged.state_dict(), expected.state_dict())
    assert_same_bits(merged(TOKENS).logits, octavo.convert(expected, "mxfp8")(TOKENS).logits)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_merged_weights_are_not_clipped_to_the_range_of_the_frozen_ones(name, safe_merge):
    options = MODELS[name][1] | {"lora_alpha": 64}
    model = train(octavo.convert(with_lora(base(name), **options), "fp8-delayed"))
    merged = model.merge_and_unload(safe_merge=safe_merge)
    before = base(name).state_dict()
    grown = [
        layer
        for key, layer in merged.named_modules()
        if hasattr(layer, "recipe") and layer.weight.abs().max() > 1.5 * before[f"{key}.weight"].abs().max()
    ]
    assert grown
    for layer in grown:
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        rows = torch.eye(weight.shape[1]) / 10
        expected = rows.double() @ weight.double().T + (0 if layer.bias is None else layer.bias)
        assert relative_error(layer(rows), expected) < 0.05


def test_unloading_without_a_merge_keeps_the_history():
    name = "LlamaForCausalLM"
    model = train(octavo.convert(with_lora(base(name), **MODELS[name][1]), "fp8-delayed"))
    histories = [value for key, value in octavo.scaling_state(model.unload()).items() if "weight_h" in key]
    assert [int(history.count_nonzero()) for history in histories] == [3] * 7


def test_watching_for_merges_lets_other_models_build_modules_in_compiled_code():
    octavo.convert(nn.Sequential(nn.Linear(8, 8)), "fp8-delayed")
    plain, x = nn.Sequential(nn.ReLU(), nn.Tanh()), torch.linspace(-1, 1, 8)
    assert_same_bits(torch.compile(lambda x: plain[:1](x), fullgraph=True, backend="eager")(x), x.relu())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("convolution", {"target_modules": ["layer", "pointwise"]}),
        ("attention", {"target_modules": ["layer"]}),
        ("experts", {"target_modules": [], "target_parameters": ["layer.gate_up_proj", "layer.down_proj"]}),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_lora_on_the_other_kinds_of_layer_keeps_its_gradients(kind, options, first):
    options = options | {"init_lora_weights": False}
    plain = with_lora(model_of(kind), **options)
    model = (
        with_lora(model_of(kind, "fp16"), **options)
        if first
        else octavo.convert(copy.deepcopy(plain), "fp16")
    )
    actual, expected = (layers.forward_backward(each, layers.batch(0, 2, 9, 48)) for each in (model, plain))
    assert [each is None for each in actual] == [each is None for each in expected]
    assert (
        1e-5
        < max(relative_error(a, b) for a, b in zip(actual, expected, strict=True) if b is not None)
        < 5e-3
    )


def test_a_state_from_when_a_wrapped_head_was_converted_still_loads():
    def build(**options):
        model = nn.ModuleDict({"body": nn.Linear(8, 8), "lm_head": nn.Linear(8, 8)})
        return octavo.convert(with_lora(model, target_modules=["lm_head"]), "fp8-delayed", **options)

    state = octavo.scaling_state(build(overrides={"*.base_layer": "fp8-delayed"}))
    state["base_model.model.body.scales"] += 2
    with pytest.warns(UserWarning, match="whose layer is not converted"):
        octavo.load_scaling_state(model := build(), state)
    assert octavo.scaling_state(model)["base_model.model.body.scales"].tolist() == [2, 2, 2]
