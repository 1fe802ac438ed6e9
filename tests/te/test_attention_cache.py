"""Decoding with `InferenceParams` equals one causal pass over each sequence in float64."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pad_sequence

import octavo
import octavo.te as te
from octavo.te import inference
from tests.support.checks import relative_error
from tests.te.attention_oracle import attention, block, offsets, shaken

# Sequences end, join, change rows, rest, and take several tokens at once.
STEPS = [{0: 3, 1: 5, 2: 1}, {0: 1, 1: 1, 2: 1}, {0: 1, 2: 1, 7: 4}, {7: 1, 0: 3, 2: 0}, {0: 0, 7: 1}, {7: 1}]


@pytest.fixture(autouse=True)
def built_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def laid_out(parts, layout):
    return torch.cat(parts) if layout == "thd" else pad_sequence(parts, layout == "bshd", math.nan)


def taken_apart(y, lengths, layout):
    if layout == "thd":
        return y[: sum(lengths)].split(lengths)
    return [row[:n] for row, n in zip(y if layout == "bshd" else y.transpose(0, 1), lengths, strict=False)]


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("paged", [False, True])
def test_decoding_equals_one_causal_pass(layout, paged):
    slopes, given, meaning = torch.rand(4), {}, {}
    if paged:
        given = {
            "window_size": (3, 0),
            "softcap": 2.0,
            "core_attention_bias_type": "alibi",
            "alibi_slopes": slopes,
        }
        meaning = {"before": 3, "cap": 2.0, "slopes": slopes}
    options = {"kv_channels": 6, "attn_input_format": layout, "self_attn_mask_type": "padding_causal"}
    layers = [shaken(te.TransformerLayer(16, 24, 4, 2, layer_number=n, **options)).eval() for n in (1, 2)]
    cache = te.InferenceParams(3, 8, 2, 6, torch.float32, None, paged, 6, 4, 5, layout)
    cache.allocate_memory(2)
    given |= {"inference_params": cache, "rotary_pos_emb": te.RotaryPositionEmbedding(6)(8)}
    inputs = {name: torch.randn(8, 16) for name in (0, 1, 2, 7)}
    expected = {name: x.double() for name, x in inputs.items()}
    for layer in layers:
        w = {name: own.double() for name, own in layer.state_dict().items()}
        expected = {name: block(w, x, 6, **meaning) for name, x in expected.items()}
    for mode in (torch.inference_mode, torch.no_grad):
        cache.reset()
        done = dict.fromkeys(inputs, 0)
        for step in STEPS:
            cache.pre_step(step)
            assert cache.get_seqlens_pre_step()[: len(step)].tolist() == [done[name] for name in step]
            spans = {name: slice(done[name], done[name] + count) for name, count in step.items()}
            x = laid_out([inputs[name][span] for name, span in spans.items()], layout)
            with mode():
                for layer in layers:
                    x = layer(x, cu_seqlens_q=offsets(step.values()), **given)
            wanted = torch.cat([expected[name][span] for name, span in spans.items()])
            assert relative_error(torch.cat(taken_apart(x, list(step.values()), layout)), wanted) < 1e-5
            done |= {name: span.stop for name, span in spans.items()}


@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_a_recorded_step_follows_later_lengths_and_inherits_no_nan(layout, monkeypatch):
    core = te.DotProductAttention(2, 4, None, 0.0, layout, "padding")
    cache = te.InferenceParams(3, 8, 2, 4, torch.float32, max_ctx_len=1, qkv_format=layout)

    def run(x):
        return core(x, x, x, inference_params=cache)

    monkeypatch.setattr(inference, "is_capturing", lambda _: True)
    for _ in range(6):
        cache.pre_step({0: 1, 1: 1, 2: 1})
        run(sample := laid_out([torch.full((1, 2, 4), math.nan)] * 3, layout))
    replay, inputs = make_fx(run)(sample), torch.randn(3, 4, 2, 4)
    cache.reset()
    for at in range(4):
        names = [0, 1, 2] if at < 2 else [2, 0]
        cache.pre_step(dict.fromkeys(names, 1))
        y = replay(laid_out([inputs[name, at : at + 1] for name in [*names, 1][:3]], layout))
        expected = [attention(*[inputs[name].double()] * 3, after=0)[at] for name in names]
        assert relative_error(y.view(3, 8)[: len(names)], torch.stack(expected)) < 1e-5


def test_a_bias_spans_the_whole_cache():
    core = te.DotProductAttention(2, 4, None, 0.0, "bshd", "padding_causal")
    cache, x, bias = te.InferenceParams(1, 8, 2, 4, torch.float32), torch.randn(5, 2, 4), torch.randn(2, 5, 8)
    expected = attention(*[x.double()] * 3, after=0, late=bias[..., :5])
    for span in (slice(0, 3), slice(3, 5)):
        cache.pre_step({0: len(x[span])})
        given = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias[None, :, span]}
        y = core(*[x[None, span]] * 3, inference_params=cache, **given)
        assert relative_error(y[0], expected[span]) < 1e-5
    assert torch.equal(cache.cache_manager.cache[1][0][0, :5], x)


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        ({}, {}, "pre_step"),
        ({0: 1, 1: 1, 2: 1}, {}, "at most max_batch_size"),
        ({0: 5}, {}, "max_sequence_length is 4"),
        ({0: 4}, {}, "1 rows of 3 tokens"),
        ({0: 3}, {"self_attn_mask_type": "causal"}, "padding mask type"),
        ({0: 3}, {"kv_channels": 2}, "holds heads of"),
        ({0: 3}, {"layer_type": "decoder"}, "no inference_params"),
        ({0: 3}, {}, "Two layers with layer_number=1"),
    ],
)
def test_misuse_of_the_cache_raises(step, options, words):
    options = {"attn_input_format": "bshd", "self_attn_mask_type": "padding_causal"} | options
    cache, x = te.InferenceParams(2, 4, 2, 4, torch.float32), torch.ones(1, 3, 8)

    def run():
        cache.pre_step(step)
        for layer in [te.TransformerLayer(8, 8, 2, **options) for _ in range(2)]:
            layer(x, encoder_output=x, inference_params=cache)

    with pytest.raises(octavo.OctavoError, match=words):
        run()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": None}, "needs num_heads_kv"),
        ({"is_paged": True, "page_size": 2, "total_num_pages": 3}, "total_num_pages=3"),
        ({"qkv_format": "thd"}, "max_ctx_len"),
        ({"custom_cache_manager": object}, "custom_cache_manager"),
    ],
)
def test_caches_that_cannot_work_are_not_built(options, words):
    with pytest.raises(octavo.OctavoError, match=words):
        te.InferenceParams(2, 4, 2, 4, **{"dtype": torch.float32} | options)
