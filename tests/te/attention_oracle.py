"""Attention and a Transformer block for one sequence at a time, in plain float64 PyTorch."""

import itertools
import math

import torch
import torch.nn.functional as F


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def shaken(module):
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * 0.2
    return module


def attention(q, k, v, before=None, after=None, end=False, slopes=None, cap=0, early=0, late=0, sink=None):
    """All are [tokens, heads, width]. `end` aligns the last query with the last key."""
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    scores = (torch.einsum("shd,thd->hst", q, k) + early) / q.shape[2] ** 0.5
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + late
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - end * (len(k) - len(q))
    if slopes is not None:
        scores = scores - torch.as_tensor(slopes).double()[:, None, None] * ahead.abs()
    before, after = (math.inf if reach is None else reach for reach in (before, after))
    weights = scores.exp() * ((ahead >= -before) & (ahead <= after))
    total = weights.sum(-1, keepdim=True) + (0 if sink is None else sink.exp()[:, None, None])
    return torch.einsum("hst,thd->shd", weights / total.where(total > 0, 1), v).flatten(1)


def rope(x, start=0, interleaved=False, width=None):
    """Turn the first `width` features of [tokens, heads, width] as complex numbers."""
    width = width or x.shape[2]
    speeds = 10000 ** (-torch.arange(0, width, 2).double() / width)
    turns = torch.exp(1j * (start + torch.arange(len(x)))[:, None, None] * speeds)
    pairs = (x[..., :width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    z = torch.complex(*pairs) * turns
    return torch.cat(
        [torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(2), x[..., width:]], -1
    )


def block(w, x, width, prepare=lambda x, side: rope(x), memory=None, kept=(1, 1), **options):
    """A causal layer with its default norms, GELU and split parameters, named in `w`, on [tokens, hidden]."""

    def linear(x, name):
        return F.linear(x, w[name + "weight"], w[name + "bias"])

    def normed(x, name):
        return F.layer_norm(x, x.shape[1:], w[name + "layer_norm_weight"], w[name + "layer_norm_bias"])

    def attended(owner, first, x, second, source, **options):
        q, k, v = (
            linear(own, f"{owner}.{name}_").unflatten(1, (-1, width))
            for own, name in ((x, first + ".query"), (source, second + ".key"), (source, second + ".value"))
        )
        return linear(attention(prepare(q, "q"), prepare(k, "k"), v, **options), owner + ".proj.")

    h, qkv = normed(x, "self_attention.layernorm_qkv."), "layernorm_qkv"
    x = x + kept[0] * attended("self_attention", qkv, h, qkv, h, after=0, **options)
    if memory is not None:
        h = normed(x, "inter_attention.layernorm_query.")
        x = x + attended("inter_attention", "layernorm_query", h, "key_value", memory, end=True, **options)
    inner = F.gelu(linear(normed(x, "layernorm_mlp."), "layernorm_mlp.fc1_"), approximate="tanh")
    return x + kept[1] * linear(inner, "layernorm_mlp.fc2_")
