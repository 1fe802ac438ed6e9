"""Whole models of the kinds that people train."""

import copy
import importlib

import pytest
import torch
from torch import nn

import octavo
from tests.support import oracle
from tests.support.checks import relative_error
from tests.support.layers import batch, forward_backward
from tests.support.sweeps import sweep

transformers = pytest.importorskip("transformers")

BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = BLOCKS | {"vocab_size": 100, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = torch.randint(3, 100, (4, 32), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
IMAGES = {"pixel_values": batch(0, 8, 3, 32, 32), "labels": torch.arange(8) % 2}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
} | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)

RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}


def stripes(count):
    """Noisy pictures whose label is the direction of their stripes."""
    labels = torch.arange(count) % 2
    waves = (torch.arange(32) * 0.8 + 3 * batch(1, count, 1, 1, 1)).sin().expand(count, 3, 32, 32)
    pictures = torch.where(labels.view(-1, 1, 1, 1) == 1, waves, waves.mT) + batch(2, count, 3, 32, 32) / 2
    return {"pixel_values": pictures, "labels": labels}


MODELS = {
    "LlamaForCausalLM": (DECODER, TEXT),
    "Qwen3MoeForCausalLM": (
        DECODER | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        TEXT,
    ),
    "MixtralForCausalLM": (DECODER | {"num_local_experts": 4}, TEXT),
    "GemmaForCausalLM": (DECODER, TEXT),
    "GPT2LMHeadModel": ({"vocab_size": 100, "n_embd": 64, "n_layer": 2, "n_head": 4}, TEXT),
    "BertForMaskedLM": (BLOCKS | {"vocab_size": 100}, TEXT),
    "T5ForConditionalGeneration": (
        {
            "vocab_size": 100,
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "decoder_start_token_id": 0,
        },
        TEXT,
    ),
    "ViTForImageClassification": (BLOCKS | {"image_size": 32, "patch_size": 8}, IMAGES),
    "WhisperForConditionalGeneration": (
        WHISPER | {"vocab_size": 100, "d_model": 64, "num_mel_bins": 16, "max_source_positions": 20},
        {"input_features": batch(0, 4, 16, 40), "labels": TOKENS},
    ),
    "ResNetForImageClassification": (RESNET | {"layer_type": "basic"}, stripes(64)),
}


def gradient(model, loss_of):
    torch.manual_seed(0)  # the same dropout
    loss_of(model.train()).backward()
    return torch.cat(
        [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    ).double()


def assert_trains_like_float32(plain, loss_of):
    model = octavo.convert(copy.deepcopy(plain), "fp8")
    assert octavo.summary(model).coverage >= 0.95
    cosine = torch.cosine_similarity(gradient(model, loss_of), gradient(plain, loss_of), dim=0)
    print(f"coverage {octavo.summary(model).coverage:.3f}, cosine {cosine:.4f}")
    assert 0.97 <= cosine < 0.99999
    optimizer, before = torch.optim.AdamW(model.parameters(), 1e-3), loss_of(model).item()
    for _ in range(5):
        optimizer.step()
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
    assert loss < 0.98 * before


# One model for each kind of layer: Linear, experts, Conv1D, Conv1d and Conv2d.
USUAL = ("Llama", "Qwen3Moe", "GPT2", "Whisper", "ResNet")


@pytest.mark.parametrize("name", sweep(MODELS, usual=[name for name in MODELS if name.startswith(USUAL)]))
def test_a_transformers_model_trains_in_fp8(name):
    cls, (options, inputs) = getattr(transformers, name), MODELS[name]
    assert_trains_like_float32(cls(cls.config_class(**options)), lambda model: model(**inputs).loss)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"])
def test_a_fused_module_is_not_said_to_bypass_its_layers(name):
    cls = getattr(transformers, name)
    model = octavo.convert(cls(cls.config_class(**MODELS[name][0])), fuse=True)
    assert octavo.summary(model).coverage == 1


class Rounding(torch.autograd.Function):
    """The oracle's E4M3 on the way forward, or its E5M2 on the way back."""

    @staticmethod
    def rounded(x, name):
        return oracle.fake_quantized(x.flatten(1), octavo.Cast(name)).view(x.shape).float()

    @staticmethod
    def forward(ctx, x, backward):
        ctx.rounds = backward
        return x.clone() if backward else Rounding.rounded(x, "e4m3")

    @staticmethod
    def backward(ctx, g):
        return Rounding.rounded(g, "e5m2") if ctx.rounds else g, None


def test_on_pure_noise_a_resnet_loses_as_much_of_its_gradient_as_fp8_must():
    """Rounding flips ReLUs, and with nothing to learn the samples' gradients have no common direction."""
    plain = transformers.ResNetForImageClassification(transformers.ResNetConfig(**RESNET))
    converted, simulated = octavo.convert(copy.deepcopy(plain), skip="classifier"), copy.deepcopy(plain)
    for conv in simulated.modules():
        if isinstance(conv, nn.Conv2d):
            conv.forward = lambda x, conv=conv: Rounding.apply(
                conv._conv_forward(Rounding.apply(x, False), Rounding.apply(conv.weight, False), None), True
            )
    exact, *rounded = (
        gradient(model, lambda model: model(**IMAGES).loss) for model in (plain, converted, simulated)
    )
    ours, theirs = (torch.cosine_similarity(each, exact, dim=0).item() for each in rounded)
    print(f"cosine {ours:.4f}, simulated {theirs:.4f}")
    assert ours == pytest.approx(theirs, abs=0.02)


def test_pytorchs_transformer_trains_in_fp8():
    source, target = batch(0, 4, 9, 64), batch(1, 4, 7, 64)
    mask = nn.Transformer.generate_square_subsequent_mask(7)
    assert_trains_like_float32(
        nn.Transformer(64, 4, 2, 2, 128, batch_first=True),
        lambda model: nn.functional.mse_loss(model(source, target, tgt_mask=mask), target.roll(1, 2)),
    )


@pytest.mark.parametrize(
    ("module", "name", "config"),
    [
        ("mixtral", "MixtralExperts", "MixtralConfig"),
        ("gpt_oss", "GptOssExperts", "GptOssConfig"),  # transposed, interleaved and with biases
        ("nemotron_h", "NemotronHExperts", "NemotronHConfig"),  # without a gate
    ],
)
def test_experts_of_each_layout_equal_their_own_forward_in_fp32(module, name, config):
    sizes = {"hidden_size": 48, "intermediate_size": 24, "moe_intermediate_size": 24}
    settings = getattr(transformers, config)(**sizes, num_local_experts=4, n_routed_experts=4)
    settings._experts_implementation = "eager"
    plain = getattr(importlib.import_module(f"transformers.models.{module}.modeling_{module}"), name)(
        settings
    )
    for weight in plain.parameters():
        nn.init.normal_(weight, std=0.2)
    # Expert 2 gets no token; Mixtral also takes 4, which stands for no expert.
    chosen = torch.tensor([[0, 1], [3, 0], [1, 4 if module == "mixtral" else 3]]).repeat(8, 1)
    results = [
        forward_backward(
            experts, batch(0), call=lambda x, experts=experts: experts(x, chosen, x[:, :2].softmax(1))
        )
        for experts in (octavo.convert(copy.deepcopy(plain), "fp32"), plain)
    ]
    assert max(map(relative_error, *results)) < 1e-5
    assert not any(each[2].any() for each in results[0][2:])
