"""`octavo.te`'s attention in each layout, against float64 formulas that see one sequence at a time."""

import contextlib
import functools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from octavo.te.attention.rope import apply_rotary_pos_emb
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pad_sequence

import octavo
import octavo.te as te
from octavo.te import sequences
from tests.support.checks import relative_error
from tests.support.gradients import assert_matches_float64, outputs_and_gradients
from tests.te.attention_oracle import attention, block, offsets, rope, shaken

QUERIES, KEYS = [5, 0, 1, 7, 6, 3], [8, 2, 4, 7, 6, 0]
SIX_SLOPES = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
SLOPES = torch.linspace(0.1, 1, 36).view(6, 6)
ALIBI = {"core_attention_bias_type": "alibi"}

matches = functools.partial(assert_matches_float64, tolerance=2e-5)


@pytest.fixture(autouse=True)
def built_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def spread(x, lengths, layout, filler):
    """Lay packed tokens out with `filler` for padding. "gaps" is thd with two tokens after each sequence."""
    parts = x.split(lengths)
    if layout == "gaps":
        return torch.cat([F.pad(part, (0, 0) * (x.ndim - 1) + (0, 2), value=filler) for part in parts])
    return x if layout == "thd" else pad_sequence(parts, layout != "sbhd", filler)


def described(layout, queries, keys):
    """Return the keywords that give the lengths. "mask" is bshd with padding masks."""
    if layout == "mask":
        masks = (torch.arange(max(own)) >= torch.tensor(own).view(-1, 1, 1, 1) for own in (queries, keys))
        return {"qkv_format": "bshd", "attention_mask": tuple(masks)}
    given = {"qkv_format": layout, "cu_seqlens_q": offsets(queries), "cu_seqlens_kv": offsets(keys)}
    if layout == "gaps":
        given |= {"qkv_format": "thd", "cu_seqlens_q_padded": offsets([n + 2 for n in queries])}
        given |= {"cu_seqlens_kv_padded": offsets([n + 2 for n in keys]), "pad_between_seqs": True}
    return given


@pytest.mark.parametrize("layout", ["thd", "gaps", "sbhd", "mask"])
@pytest.mark.parametrize(
    ("kind", "options", "meaning"),
    [
        ("padding", {}, {}),
        ("padding_causal", {}, {"after": 0}),
        ("padding_causal_bottom_right", {"window_size": (2, 0)}, {"before": 2, "after": 0, "end": True}),
        ("padding", {"window_size": (1, 2)}, {"before": 1, "after": 2, "end": True}),
        ("padding", {"window_size": (1, 0), "bottom_right_diagonal": False}, {"before": 1, "after": 0}),
        ("padding", ALIBI, {"slopes": SIX_SLOPES, "end": True}),
        ("padding,causal", ALIBI | {"alibi_slopes": SLOPES}, {"after": 0}),
        ("padding_causal", {"softcap": 0.7, "checkpoint_core_attention": True}, {"after": 0, "cap": 0.7}),
    ],
)
def test_sequences_of_uneven_length_see_only_themselves(layout, kind, options, meaning):
    core = te.DotProductAttention(6, (8, 4), 2, attn_mask_type=kind)

    def ours(*parts):
        laid = (spread(x, own, layout, math.nan) for x, own in zip(parts, (QUERIES, KEYS, KEYS), strict=True))
        return core(*laid, **described(layout, QUERIES, KEYS), **options)

    def formula(q, k, v):
        slopes = [{"slopes": row} if "alibi_slopes" in options else {} for row in SLOPES]
        each = zip(q.split(QUERIES), k.split(KEYS), v.split(KEYS), slopes, strict=True)
        return spread(
            torch.cat([attention(*own, **meaning, **more) for *own, more in each]), QUERIES, layout, 0
        )

    matches(ours, formula, torch.randn(22, 6, 8), torch.randn(27, 2, 8), torch.randn(27, 2, 4))


def test_packed_attention_costs_the_sum_of_the_squared_lengths(monkeypatch):
    lengths, scores, stock = [200, *range(1, 41)], [], F.scaled_dot_product_attention

    def counted(q, k, v, mask, *args, **kwargs):
        assert mask is None  # so a flash kernel can run
        scores.append(len(q) * q.shape[2] * k.shape[2])
        return stock(q, k, v, mask, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counted)
    core, x = te.DotProductAttention(1, 4, attn_mask_type="padding_causal"), torch.randn(sum(lengths), 1, 4)
    core(x, x, x, **described("thd", lengths, lengths))
    assert 1 <= sum(scores) / sum(n * n for n in lengths) < 2
    assert len(scores) <= 12


def test_layers_share_one_read_of_a_device_s_lengths_until_they_change():
    reads = []

    class OnDevice(torch.Tensor):
        is_cpu = False

        def tolist(self):
            reads.append(self)
            return super().tolist()

    given, x = offsets([2, 3]).as_subclass(OnDevice), torch.empty(5)
    assert [sequences.packing(x, given).lengths.on_host for _ in range(3)] == [[2, 3]] * 3
    given[1] = 4
    assert (sequences.packing(x, given).lengths.on_host, len(reads)) == ([4, 1], 2)


def test_lengths_first_seen_in_inference_mode_still_train():
    core, x = te.DotProductAttention(1, 4, attn_mask_type="padding"), torch.randn(13, 1, 4)
    with torch.inference_mode():
        core(x, x, x, **described("thd", [4, 9], [4, 9]))
    matches(
        lambda x: core(x, x, x, **described("thd", [4, 9], [4, 9])),
        lambda x: torch.cat([attention(own, own, own) for own in x.split([4, 9])]),
        x,
    )


def test_a_recorded_packed_pass_follows_new_lengths(monkeypatch):
    monkeypatch.setattr(sequences, "is_capturing", lambda _: True)
    core, x = te.DotProductAttention(2, 4, None, 0.0, "thd", "padding"), torch.randn(9, 2, 4)

    def run(x, given):
        return core(x, x, x, cu_seqlens_q=given, cu_seqlens_kv=given, max_seqlen_q=6, max_seqlen_kv=6)

    replay = make_fx(run)(x, offsets([3, 3, 3]))
    expected = torch.cat([attention(own, own, own) for own in x.double()[:8].split([6, 0, 2])])
    assert relative_error(replay(x, offsets([6, 0, 2])), F.pad(expected, (0, 0, 0, 1))) < 1e-5


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
@pytest.mark.parametrize(
    ("place", "cap", "kind"),
    [("early", 0.8, "causal"), ("late", 0.8, "no_mask"), ("early", 0, "causal_bottom_right")],
)
def test_softcap_biases_and_softmax_offsets(softmax_type, place, cap, kind):
    core = te.DotProductAttention(4, 8, 2, 0.0, "bshd", kind, None, None, cap, softmax_type=softmax_type)
    learns = softmax_type == "learnable"
    assert {name: own.tolist() for name, own in core.state_dict().items()} == (
        {"softmax_offset": [0] * 4} if learns else {}
    )

    def ours(q, k, v, bias, sink):
        given = {"core_attention_bias_type": "pre_scale_bias" if place == "early" else "post_scale_bias"}
        given["core_attention_bias"], parameters = bias[None], {"softmax_offset": sink} if learns else {}
        return torch.func.functional_call(core, parameters, (q[None], k[None], v[None]), given)[0]

    def formula(q, k, v, bias, sink):
        sink = torch.zeros(4) if softmax_type == "off-by-one" else sink
        after = 0 if "causal" in kind else None
        return attention(q, k, v, None, after, "right" in kind, cap=cap, sink=sink, **{place: bias})

    inputs = torch.randn(3, 4, 8), *torch.randn(2, 5, 2, 8), torch.randn(4, 3, 5)
    matches(ours, formula, *inputs, torch.randn(4) if learns else None)


@pytest.mark.parametrize("axis", [-3, -2])
def test_stacked_inputs(axis):
    core = te.DotProductAttention(3, 8)

    def formula(*parts):
        return attention(*(part[:, 0] for part in parts), after=0)[:, None]

    inputs = torch.randn(3, 5, 1, 3, 8)
    matches(lambda *own: core(qkv_layer=torch.stack(own, axis), qkv_interleave_dim=axis), formula, *inputs)
    matches(
        lambda q, *own: core(q, kv_layer=torch.stack(own, axis), qkv_interleave_dim=axis), formula, *inputs
    )


@pytest.mark.parametrize(
    ("kind", "window", "meaning"),
    [
        ("causal", (-1, -1), {"after": 0}),
        ("causal", (2, 3), {"before": 2, "after": 0}),
        ("causal", (2, -1), {"before": 2, "after": 0}),
        ("no_mask", (-1, 0), {}),
        ("causal", (-1, 3), {"after": 0}),
        ("no_mask", (-1, 3), {"after": 3}),
        ("no_mask", (3, -1), {"before": 3}),
        ("no_mask", (3, -2), None),
    ],
)
def test_windows_are_corrected_with_a_warning_or_refused(kind, window, meaning):
    x = torch.randn(6, 1, 2, 4)
    with pytest.raises(octavo.OctavoError) if meaning is None else pytest.warns(match="window_size"):
        y = te.DotProductAttention(2, 4)(x, x, x, attn_mask_type=kind, window_size=window)
    assert meaning is None or relative_error(y[:, 0], attention(*[x[:, 0].double()] * 3, **meaning)) < 1e-5


@pytest.mark.parametrize("shape", [(1, 1, 6, 6), (1, 2, 1, 6)])
def test_a_padding_mask_may_be_spread_over_heads_or_queries_and_values_may_be_narrower(shape):
    x, hidden = torch.randn(6, 1, 2, 4), (torch.arange(6) >= 4).expand(shape)
    y, real = (
        te.DotProductAttention(2, 4, attn_mask_type="padding")(x, x, x[..., :3], hidden),
        x[:4, 0].double(),
    )
    assert relative_error(y[:4, 0], attention(real, real, real[..., :3])) < 1e-5
    assert not y[4:].any()


@pytest.mark.parametrize("kind", ["padding", "padding_causal"])
@pytest.mark.parametrize("head_axis", [True, False])
def test_a_padding_mask_of_all_scores_hides_what_it_marks(kind, head_axis):
    x, padding = torch.randn(2, 6, 2, 4), torch.arange(6) >= torch.tensor([[6], [4]])
    later = torch.ones(6, 6, dtype=torch.bool).triu(1)
    hidden = padding[:, None] | later
    scores = torch.einsum("bqhd,bkhd->bhqk", x.double(), x.double()) / 2
    weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, x.double()).flatten(2)
    x[padding], expected[padding] = torch.nan, 0
    layer = te.DotProductAttention(2, 4, qkv_format="bshd", attn_mask_type=kind)
    assert relative_error(layer(x, x, x, hidden[:, None] if head_axis else hidden), expected) < 1e-5


def test_an_option_reaches_attention_through_a_wrapper():
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "layer_type": "decoder"}
    changed, x = shaken(te.TransformerLayer(8, 8, 2, **options)), torch.randn(5, 2, 8)
    built = te.TransformerLayer(8, 8, 2, **options, self_attn_mask_type="no_mask")
    built.load_state_dict(changed.state_dict())
    changed.self_attention = checkpoint_wrapper(changed.self_attention)
    changed.self_attn_mask_type = "no_mask"
    assert torch.equal(changed(x, encoder_output=x), built(x, encoder_output=x))


@pytest.mark.parametrize(
    ("base", "name", "value"),
    [
        (te.TransformerLayer, "layer_number", 2),
        (te.TransformerLayer, "enc_dec_window_size", (2, 2)),
        (te.MultiheadAttention, "window_size", (2, 0)),
        (te.LayerNormLinear, "eps", 0.5),
        (te.LayerNormMLP, "normalization", "RMSNorm"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_subclass_may_set_an_option_before_the_constructor_runs(base, name, value):
    class Subclass(base):
        def __init__(self):
            setattr(self, name, value)
            super().__init__(8, 8, *[2] * (base is te.TransformerLayer), **{name: getattr(self, name)})

    assert getattr(Subclass(), name) == value


@pytest.mark.parametrize(("name", "value"), [("normalization", "RMSNorm"), ("use_bias", False)])
@pytest.mark.parametrize("kind", [te.LayerNormLinear, te.LayerNormMLP])
def test_setting_an_option_that_only_the_constructor_reads_warns(kind, name, value):
    with pytest.warns(UserWarning, match=f"Setting {name} does not change"):
        setattr(kind(8, 8), name, value)


def test_options_can_be_set_as_attributes():
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "layer_type": "decoder"}
    changes = {"self_attn_mask_type": "no_mask", "window_size": (1, 1), "softcap": 0.01, "layer_number": 3}
    changes |= {"enc_dec_attn_mask_type": "causal"}
    changed, x = shaken(te.TransformerLayer(8, 8, 2, **options)), torch.randn(5, 2, 8)
    built = te.TransformerLayer(
        8, 8, 2, **options, **changes, layernorm_epsilon=0.5, zero_centered_gamma=True
    )
    built.load_state_dict(changed.state_dict())
    for name, value in changes.items():
        setattr(changed, name, value)
        assert getattr(built, name) == value
    for module in changed.modules():
        if hasattr(module, "layer_norm_weight"):
            module.eps, module.zero_centered_gamma = 0.5, True
    assert torch.equal(changed(x, encoder_output=x), built(x, encoder_output=x))


def test_a_padding_mask_may_have_only_batch_and_token_axes():
    x, hidden = torch.randn(3, 3, 2, 4), torch.arange(3) >= torch.tensor([[3], [1], [2]])
    y = te.DotProductAttention(2, 4, None, 0.0, "bshd", "padding")(x, x, x, hidden)
    expected = pad_sequence([attention(*[x[at, :n].double()] * 3) for at, n in enumerate([3, 1, 2])], True)
    assert relative_error(y, expected) < 1e-5


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_from_given_start_positions(layout, interleaved):
    angles = te.RotaryPositionEmbedding(8, 0.5, interleaved=interleaved)(12)
    lengths, starts = [3, 5], torch.tensor([7, 2], dtype=torch.int32)

    def formula(x):
        each = zip(x.split(lengths), starts, strict=True)
        return spread(
            torch.cat([rope(own, start, interleaved, 4) for own, start in each]), lengths, layout, 0
        )

    def ours(x):
        laid = spread(x, lengths, layout, 0)
        return apply_rotary_pos_emb(laid, angles, layout, starts, interleaved, True, offsets(lengths))

    matches(ours, formula, torch.randn(8, 2, 8))


@pytest.mark.parametrize(
    ("starts", "words"), [([1], "each of the 2"), ([0, -1], "0 or more"), ([0, 3], "at least 7")]
)
def test_start_positions_that_do_not_fit_raise(starts, words):
    with pytest.raises(octavo.OctavoError, match=words):
        apply_rotary_pos_emb(
            torch.ones(4, 2, 1, 8), te.RotaryPositionEmbedding(8)(6), "sbhd", torch.tensor(starts)
        )


def test_each_rank_takes_its_own_heads_default_slopes():
    core, x = te.DotProductAttention(6, 4, tp_size=2), torch.randn(5, 1, 3, 4)
    with pytest.raises(octavo.OctavoError, match="set_tensor_parallel_group"):
        core(x, x, x, **ALIBI)
    core.tp_group = SimpleNamespace(rank=lambda: 1)
    expected = attention(*[x[:, 0].double()] * 3, after=0, slopes=SIX_SLOPES[3:])
    assert relative_error(core(x, x, x, **ALIBI)[:, 0], expected) < 1e-5


def layer_matches(layer, call, formula, *inputs):
    """Compare the outputs, and the gradients of the inputs and of all parameters."""
    names, count = [name for name, _ in layer.named_parameters()], len(inputs)

    def ours(*own):
        bound = functools.partial(
            torch.func.functional_call, layer, dict(zip(names, own[count:], strict=True))
        )
        return call(lambda *args, **kwargs: bound(args, kwargs), *own[:count])

    tensors = [*inputs, *layer.parameters()]
    actual = outputs_and_gradients(ours, *tensors)
    expected = outputs_and_gradients(
        lambda *own: formula(dict(zip(names, own[count:], strict=True)), *own[:count]),
        *(own.double() for own in tensors),
    )
    for own, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(own.double(), exact, rtol=1e-4, atol=1e-4)


def build(**options):
    return shaken(te.TransformerLayer(16, 24, 4, 2, 1e-5, 0.0, 0.0, kv_channels=6, **options))


@pytest.mark.parametrize("layout", ["thd", "gaps", "bshd"])
def test_a_decoder_restarts_positions_in_each_sequence(layout):
    queries, keys, slopes = [4, 1, 3], [2, 5, 3], torch.rand(4)
    given = described(layout, queries, keys) | ALIBI | {"alibi_slopes": slopes}
    layer = build(
        layer_type="decoder",
        attn_input_format=given.pop("qkv_format"),
        self_attn_mask_type="padding_causal",
        enc_dec_attn_mask_type="padding",
        softcap=1.5,
    )
    real = spread(torch.ones(8, 1), queries, layout, 0)

    def ours(layer, x, memory):
        given.update(
            encoder_output=spread(memory, keys, layout, 9), rotary_pos_emb=te.RotaryPositionEmbedding(6)(5)
        )
        return layer(spread(x, queries, layout, 9), **given) * real

    def formula(w, x, memory):
        each = zip(x.split(queries), memory.split(keys), strict=True)
        outputs = [block(w, own, 6, memory=source, cap=1.5, slopes=slopes) for own, source in each]
        return spread(torch.cat(outputs), queries, layout, 0)

    layer_matches(layer, ours, formula, torch.randn(8, 16), torch.randn(10, 16))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("kind", ["L2Normalization", "RMSNorm", "LayerNorm"])
def test_qk_norms(kind, first):
    layer = build(qk_norm_type=kind, qk_norm_eps=0.1, qk_norm_before_rope=first, rotary_pos_interleaved=True)
    angles = te.RotaryPositionEmbedding(6, interleaved=True)(5)

    def formula(w, x):
        def norm(x, side):
            if kind == "L2Normalization":
                return x / (x.square().sum(-1, keepdim=True) + 0.1).sqrt()
            gain = w[f"self_attention.{side}_norm.weight"]
            if kind == "RMSNorm":
                return F.rms_norm(x, (6,), gain, 0.1)
            return F.layer_norm(x, (6,), gain, w[f"self_attention.{side}_norm.bias"], 0.1)

        def prepare(x, side):
            return rope(norm(x, side), 0, True) if first else norm(rope(x, 0, True), side)

        return block(w, x, 6, prepare)

    layer_matches(
        layer, lambda own, x: own(x[:, None], rotary_pos_emb=angles)[:, 0], formula, torch.randn(5, 16)
    )


def test_every_linear_layer_gets_its_arguments():
    options = {"activation": "clamped_swiglu", "activation_params": {"limit": 0.25}}
    layer = build(layer_type="decoder", fuse_qkv_params=True, fuse_wgrad_accumulation=True, **options)
    linears, flags = [own for own in layer.modules() if hasattr(own, "weight_names")], []
    weights = [getattr(own, name) for own in linears for name in own.weight_names]
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    for own in linears:
        own.register_forward_pre_hook(lambda _, args, kwargs: flags.append(kwargs), with_kwargs=True)
    x = torch.randn(3, 2, 16)
    layer(x, encoder_output=x, is_first_microbatch=True).square().sum().backward()
    assert flags == [{"is_first_microbatch": True}] * 6
    assert [bool(weight.main_grad.any()) for weight in weights] == [True] * 7
    alone = te.LayerNormMLP(16, 24, **options)
    alone.load_state_dict(layer.layernorm_mlp.state_dict())
    assert torch.equal(alone(x), layer.layernorm_mlp(x))


def test_drop_path_drops_each_sublayer_for_whole_samples():
    layer, x = build(drop_path_rate=0.25, attn_input_format="bshd"), torch.randn(3, 16)
    w = {name: own.double() for name, own in layer.state_dict().items()}

    def formula(w, x, kept):
        return block(w, x, 6, lambda x, _: x, kept=kept)

    choices = [(0, 0), (0, 4 / 3), (4 / 3, 0), (4 / 3, 4 / 3)]
    outcomes = torch.stack([formula(w, x.double(), kept) for kept in choices])
    torch.manual_seed(0)
    errors, chosen = (layer(x.expand(400, 3, 16))[:, None] - outcomes).abs().amax((2, 3)).min(1)
    assert errors.max() < 1e-4
    assert (chosen.bincount() / 400).tolist() == pytest.approx([1 / 16, 3 / 16, 3 / 16, 9 / 16], abs=0.06)
    torch.manual_seed(0)
    layer_matches(
        layer,
        lambda own, x: own(x.expand(400, 3, 16))[:12],
        lambda w, x: torch.stack([formula(w, x, choices[at]) for at in chosen[:12]]),
        x,
    )
    assert relative_error(layer.eval()(x[None])[0], formula(w, x.double(), (1, 1))) < 1e-5


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_draws_from_the_tracker_and_is_recomputed_alike(sequence_parallel):
    @contextlib.contextmanager
    def fork():
        with torch.random.fork_rng([]):
            torch.manual_seed(5)
            yield

    options = {
        "get_rng_state_tracker": lambda: SimpleNamespace(fork=fork),
        "sequence_parallel": sequence_parallel,
    }
    core, x = te.DotProductAttention(2, 4, None, 0.5, **options), torch.randn(6, 1, 2, 4)

    def run(seed, core, **options):
        torch.manual_seed(seed)
        return outputs_and_gradients(lambda x: core(x, x, x, **options), x)

    expected = run(1 if sequence_parallel else 5, te.DotProductAttention(2, 4, None, 0.5))
    torch.testing.assert_close(run(1, core, checkpoint_core_attention=True), expected)


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, ALIBI])
def test_packed_fp8_attention_is_near_but_not_exact(options):
    core = te.DotProductAttention(6, 16, attn_mask_type="padding_causal")
    meaning = {"cap": options.get("softcap", 0), "slopes": SIX_SLOPES if options is ALIBI else None}
    x = torch.randn(22, 6, 16)
    with te.autocast(recipe=te.recipe.DelayedScaling(fp8_dpa=True)):
        actual = outputs_and_gradients(
            lambda x: core(x, x, x, **described("thd", QUERIES, QUERIES), **options), x
        )
    expected = outputs_and_gradients(
        lambda x: torch.cat([attention(*[own] * 3, after=0, **meaning) for own in x.split(QUERIES)]),
        x.double(),
    )
    assert 1e-3 < max(map(relative_error, actual, expected)) < 0.1


PACKED = {"attn_mask_type": "padding", **described("thd", [2, 3], [2, 3])}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"attn_mask_type": "causal"}, "padding mask type"),
        ({"cu_seqlens_kv": None}, "for queries and for keys"),
        ({"cu_seqlens_q": offsets([2, 4])}, "at most the 5 tokens"),
        ({"cu_seqlens_q": torch.tensor([0, 4, 3])}, "must rise"),
        ({"cu_seqlens_q_padded": offsets([1, 4])}, "fit its span"),
        ({"cu_seqlens_q": offsets([5])}, "1 sequences"),
        ({"pad_between_seqs": True}, "needs cu_seqlens_q_padded"),
        ({"softcap": -1.0}, "softcap"),
        ({"alibi_slopes": torch.ones(2)}, "with 'alibi'"),
        (ALIBI | {"alibi_slopes": torch.ones(3)}, "for 2 heads"),
        (ALIBI | {"alibi_slopes": torch.ones(3, 2)}, "2 sequences"),
        ({"core_attention_bias": torch.ones(1)}, "no core_attention_bias"),
        ({"kv_layer": torch.ones(5, 2, 2, 4)}, "twice"),
        ({"qkv_format": "bshd"}, "must end in"),
        ({"thd_attention_policies": [{}]}, "does not support"),
    ],
)
def test_calls_that_do_not_fit_raise(options, words):
    with pytest.raises(octavo.OctavoError, match=words):
        te.DotProductAttention(2, 4)(*torch.ones(3, 5, 2, 4), **PACKED | options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (described("sbhd", [4, 5], [4, 4]), "at most the 4 tokens"),
        (described("sbhd", [4], [4]), "3 entries"),
        ({"attention_mask": torch.zeros(2, 1, 3, 4, dtype=torch.bool)}, "'arbitrary'"),
    ],
)
def test_padding_that_does_not_fit_raises(options, words):
    with pytest.raises(octavo.OctavoError, match=words):
        te.DotProductAttention(2, 4, attn_mask_type="padding")(*torch.ones(3, 4, 2, 2, 4), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp_size": 2}, "set_parallel_mode=True"),
        ({"tp_size": 4, "set_parallel_mode": True}, "multiple of tp_size"),
        ({"fuse_wgrad_accumulation": True}, "fuse_qkv_params"),
        ({"qk_norm_type": "L2"}, "L2Normalization"),
        ({"drop_path_rate": 2}, "probability"),
    ],
)
def test_layers_that_cannot_work_are_not_built(options, words):
    with pytest.raises(octavo.OctavoError, match=words):
        build(**options)
