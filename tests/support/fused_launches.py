"""The bodies of the fused ops on the meta device, at a large model's sizes."""

import functools
import importlib
import os

import torch

import octavo
from octavo.core.plan import plan_for
from octavo.kernels.common.operands import Quantized, empty_codes, empty_scales
from octavo.ops import activation, attention, cross_entropy, norm, rotary, softmax
from octavo.ops.packed import packed_linear
from octavo.serving.formats import FORMATS
from tests.support.cases import QUANTISED

# Loaded now, so that tracing finds their launches.
for _op in ("norm", "activation", "softmax", "rotary", "cross_entropy", "attention", "packed"):
    importlib.import_module(f"octavo.kernels.cuda.{_op}")

BF16 = torch.bfloat16


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def feed(recipe):
    if recipe is None:
        return None, None, None, None, BF16, False, True
    text = octavo.recipe(recipe).to_json()
    scales, amax = (empty(3, dtype=torch.float32) if plan_for(text).slots else None for _ in range(2))
    return scales, amax, None, text, BF16, True, False


def norm_step(recipe, centred=False, width=4096, tokens=4096):
    x, w, compact = empty(tokens, width), empty(width), recipe is not None
    options = (1e-5, centred, False, BF16, compact, "cuda")
    _, moments, saved, *_ = norm._forward(x, x, w, w if centred else None, *options, *feed(recipe))
    norm._backward(x, x, saved if compact else x, moments, w, *options)


def activation_step(recipe, function="silu", gated=True, tokens=4096):
    x, bias = empty(tokens, 14336), None if gated else empty(14336)
    up, options = x if gated else None, (function, gated, recipe is not None, "cuda")
    codes, scales, *_ = activation._forward(x, up, bias, *options, *feed(recipe))
    activation._backward(x, *((codes, scales, None) if recipe else (x, up, bias)), *options, False)


def softmax_step(keys, mask_dtype):
    x, mask = empty(2, 8, 128, keys), mask_dtype and empty(2, 1, 128, keys, dtype=mask_dtype)
    softmax._backward(x, softmax._forward(x, mask, 0.1, True, BF16, "cuda"), 0.1, True, BF16, "cuda")


def head_loss_step():
    target = empty(64, dtype=torch.int64)
    cross_entropy._head_loss(
        empty(64, 64), empty(128256, 64), None, target, -100, 0.1, BF16, [True] * 3, "cuda"
    )


def attention_step(width, masked):
    q, k = empty(2, 8, 1024, width), empty(2, 2, 1024, width)
    rotary._turn(q.transpose(1, 2), empty(1, 1024, width), empty(1, 1024, width), False, "cuda")
    parts = [
        part
        for x, by_row in ((q, True), (k, True), (k, False))
        for part in attention._cast(x, by_row, "cuda")
    ]
    attention._attend(
        parts, empty(2, 1, 1024, 1024, dtype=torch.bool) if masked else None, 0.1, True, BF16, "cuda"
    )


def packed_step(name, tokens):
    cast = FORMATS[name].weights
    plan, shape = plan_for(octavo.Recipe(octavo.Product(None, cast)).to_json()), (8192, 28672)
    parts = empty_codes(cast, shape, "meta"), *empty_scales(cast, shape, 1, "meta")
    packed_linear("cuda", empty(tokens, shape[1]), Quantized(*parts, cast, shape, 1), None, None, plan)


def fused_scenarios(arch):
    """By default the recipes take turns among the architectures."""
    turn, everything = (89, 90, 100, 120).index(arch), os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION")
    for recipe in (None, *(QUANTISED if everything else QUANTISED[(turn + 1) % 4 :: 4])):
        yield f"norm into {recipe}", functools.partial(norm_step, recipe)
        yield f"swiglu into {recipe}", functools.partial(activation_step, recipe)
    yield "long norm", functools.partial(norm_step, None, True, 65536)
    for function in ("gelu", "gelu_tanh", "relu", "srelu")[
        slice(None) if everything else slice(turn, turn + 1)
    ]:
        yield function, functools.partial(activation_step, None, function, False)
    yield "softmax", functools.partial(softmax_step, 2048, torch.bool)
    yield "long softmax", functools.partial(softmax_step, 65536, BF16)
    for name in list(FORMATS)[slice(None) if everything else slice(turn, None, 4)]:
        for tokens in (1, 8):
            yield f"{tokens} through {name}", functools.partial(packed_step, name, tokens)
    yield "head loss", head_loss_step
    for width, masked in ((128, False), (64, True), (64, False), (256, True))[: 4 if everything else 2]:
        yield "attention", functools.partial(attention_step, width, masked)
