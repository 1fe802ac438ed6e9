"""The bodies of the fused ops on the meta device, at a large model's sizes."""

import functools
import itertools
import os

import pytest
import torch

import octavo
from octavo.core.operand_plan import plan_for
from octavo.kernels.common.operands import CastRequest, CastState, Quantized, empty_codes, empty_scales
from octavo.nn.fused import half_block
from octavo.nn.fused.layer_shapes import Options
from octavo.nn.fused.norm import NormKind
from octavo.ops import activation, attention, cross_entropy, library, norm, packed_grouped, rotary, softmax
from octavo.ops.packed import packed_linear, rounded_input
from octavo.ops.packed_codes import plan_input_gradient
from octavo.ops.quantize import plan_cast
from octavo.serving.formats import FORMATS
from tests.support.cases import QUANTISED
from tests.support.launches import empty, scales_and_amax

BF16 = torch.bfloat16
# The arguments of `layer_step`. 8,191 tokens need masks.
LAYERS = {
    89: [("fp8-delayed", 8191, False, False), ("fp8-rowwise", 8192, True, False)],
    90: [("fp8-delayed", 8192), ("fp8", 8192), ("fp8-block", 8192)],
    100: [("mxfp8", 8192), ("nvfp4", 8191)],
    120: [("fp8-delayed", 8191), ("fp8-delayed", 8192, False)],
}
EVERY_LAYER = [
    (recipe, tokens, steady, merged)
    for recipe in QUANTISED
    for tokens, merged in itertools.product((8192, 8191), (True, False))
    for steady in (True, False)[: 1 + ("delayed" in recipe)]
]


def _consumer(recipe):
    if recipe is None:
        return None, None, None, None, BF16, False, True
    text = octavo.recipe(recipe).to_json()
    return *scales_and_amax(plan_for(text)), None, text, BF16, True, False


def norm_step(centred=False, width=4096):
    x, w, options = empty(4096, width), empty(width), (1e-5, centred, False, BF16, False, "cuda")
    _, moments, *_ = norm._forward(x, x, w, w if centred else None, *options, *_consumer(None))
    norm._backward(x, x, x, moments, w, *options, BF16, BF16 if centred else None)


def activation_step(recipe, function="silu", gated=True, tokens=4096):
    x, bias = empty(tokens, 14336), None if gated else empty(14336)
    up, options = x if gated else None, (function, gated, recipe is not None, "cuda")
    codes, scales, *_ = activation._forward(x, up, bias, *options, *_consumer(recipe))
    activation._backward(x, *((codes, scales, None) if recipe else (x, up, bias)), *options, False)


def layer_step(recipe, tokens=8192, steady=True, merged=True):
    """A layer of Llama 3 8B as two half-blocks, with q in the place of attention's output."""
    sizes = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), *[(4096, 14336)] * 2, (14336, 4096)]
    layers = [octavo.nn.Linear(*size, False, "meta", BF16, recipe=recipe) for size in sizes]
    for scaling in [layer._scaling for layer in layers if steady and layer._scaling.slots]:
        scaling.note_filled_slots([1.0] * len(scaling.slots))
    layers[3]._scaling.keeps_codes = False
    x, gain, table = (
        empty(1, tokens, 4096).requires_grad_(),
        empty(4096).requires_grad_(),
        empty(1, tokens, 128),
    )
    options = Options((NormKind((4096,), 1e-5, False),) * 2, "swiglu", (True,) * 3, (merged,) * 2, 128)
    _through_half_blocks(x, (table, table), (gain, None) * 2, layers, options)


def gpt_layer_step(recipe):
    """`octavo.te`'s default layer: LayerNorm, biases, one weight for q, k and v, no gate, and dropout."""
    sizes = [(4096, 3 * 4096), (4096, 4096), (4096, 16384), (16384, 4096)]
    layers = [octavo.nn.Linear(*size, True, "meta", BF16, recipe=recipe) for size in sizes]
    for scaling in [layer._scaling for layer in layers if layer._scaling.slots]:
        scaling.note_filled_slots([1.0] * len(scaling.slots))
    x, gain = empty(1, 8192, 4096).requires_grad_(), empty(4096).requires_grad_()
    shape = 128, ((0,), (1,), (2,), (3,)), (4096,) * 3, 0.1, True
    options = Options((NormKind((4096,), 1e-5, True),) * 2, "gelu_tanh", (True,) * 3, (False,) * 2, *shape)
    _through_half_blocks(x, (empty(1, 8192, 128, dtype=torch.float32),) * 2, (gain,) * 4, layers, options)


def _through_half_blocks(x, tables, norms, layers, options):
    with pytest.MonkeyPatch.context() as patch:  # meta tensors would take the registered ops
        patch.setattr(half_block, "are_plain", lambda *_: True)
        patch.setattr(library, "runs_directly", lambda *_: True)
        patch.setattr(torch, "is_autocast_enabled", lambda _: False)
        step = half_block.layer_step(x, tables, norms, layers, options)
        x, q, _, _ = step.before(x, *tables)
        step.after(q, x).backward(empty(*x.shape))


def softmax_step(keys, mask_dtype):
    x, mask = empty(2, 8, 128, keys), mask_dtype and empty(2, 1, 128, keys, dtype=mask_dtype)
    softmax._backward(x, softmax._forward(x, mask, 0.1, True, BF16, "cuda"), 0.1, True, BF16, "cuda")


def head_loss_step():
    tensors = empty(64, 64), empty(128256, 64), None, empty(64, dtype=torch.int64)
    cross_entropy._head_loss(*tensors, None, None, None, -100, 0.1, BF16, [True] * 3, "cuda")


def attention_step(width, masked):
    q, k = empty(2, 8, 1024, width), empty(2, 2, 1024, width)
    rotary._rope(q.transpose(1, 2), empty(1, 1024, width), empty(1, 1024, width), False, "cuda")
    parts = [
        part
        for x, by_row in ((q, True), (k, True), (k, False))
        for part in attention._cast(x, by_row, "cuda")
    ]
    attention._forward(
        parts, empty(2, 1, 1024, 1024, dtype=torch.bool) if masked else None, 0.1, True, BF16, "cuda"
    )


def packed_step(name, tokens):
    cast = FORMATS[name].weights
    plan, shape = plan_for(octavo.Recipe(octavo.Product(None, cast)).to_json()), (8192, 28672)
    parts = empty_codes(cast, shape, "meta"), *empty_scales(cast, shape, 1, "meta")
    packed_linear("cuda", empty(tokens, shape[1]), Quantized(*parts, cast, shape, 1), None, None, plan)


def packed_experts_step(name, tokens):
    """The gate and up projections of 128 experts."""
    cast, shape = FORMATS[name].weights, (768, 2048)
    parts = empty_codes(cast, shape, "meta"), *empty_scales(cast, shape, 1, "meta")
    stack = [own if own is None else own.new_empty((128, 2, *own.shape)) for own in parts]
    routing = empty(128, dtype=torch.int64) if tokens > 8 else None, empty(tokens, dtype=torch.int64)
    recipe = octavo.Recipe(octavo.Product(None, cast)).to_json()
    packed_grouped._forward(empty(tokens, shape[1]), *routing, *stack, None, recipe, "cuda")


def packed_experts_scenarios(names):
    for name, tokens in itertools.product(names, (8, 64, 512, 32768)):
        yield f"{tokens} through {name}", functools.partial(packed_experts_step, name, tokens)


def row_rounding_step(name):
    rounded_input("cuda", empty(1, 14336), FORMATS[name].activations, None)


def frozen_step(name, shape):
    """The input's gradient through a packed weight whose input is cast."""
    chosen = FORMATS[name]
    plan, cast = (
        plan_for(octavo.Recipe(octavo.Product(chosen.activations, chosen.weights)).to_json()),
        chosen.weights,
    )
    weight = Quantized(
        empty_codes(cast, shape, "meta"), *empty_scales(cast, shape, 1, "meta"), cast, shape, 1
    )
    y = packed_linear("cuda", empty(4095, shape[1]), weight, None, None, plan)
    plan_input_gradient("cuda", plan, len(y), shape, BF16, y.device)(y, weight)


def stack_step():
    """Merged weights that no tile divides."""
    request = CastRequest((plan_for(octavo.recipe("fp8").to_json()).w_for_input,), BF16, BF16)
    weights = empty(4000, 4096), empty(1008, 4096)
    plan_cast("cuda", request, (4000, 1008), 4096, weights[0].device, BF16)(weights, CastState())


def layer_scenarios(arch):
    for recipe, *variant in (
        EVERY_LAYER if os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION") else LAYERS[arch]
    ):
        yield f"{recipe} layer {variant}", functools.partial(layer_step, recipe, *variant)
    if arch == 90 or os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION"):
        yield "GPT layer", functools.partial(gpt_layer_step, "mxfp8" if arch == 100 else "fp8-delayed")
    yield "stack", stack_step


def fused_scenarios(arch):
    """By default activations and formats take turns among the architectures."""
    turn, everything = (89, 90, 100, 120).index(arch), os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION")
    yield "norm", norm_step
    yield "swiglu", functools.partial(activation_step, None)
    yield "long norm", functools.partial(norm_step, True, 65536)
    for function in ("gelu", "gelu_tanh", "relu", "srelu")[
        slice(None) if everything else slice(turn, turn + 1)
    ]:
        yield function, functools.partial(activation_step, None, function, False)
    yield "softmax", functools.partial(softmax_step, 2048, torch.bool)
    yield "long softmax", functools.partial(softmax_step, 65536, BF16)
    for name in list(FORMATS)[slice(None) if everything else slice(turn, None, 4)]:
        for tokens in (1, 8):
            yield f"{tokens} through {name}", functools.partial(packed_step, name, tokens)
    yield "fp8 base", functools.partial(frozen_step, "fp8", (28672, 4096))
    if everything or arch != 90:
        yield "int8 base", functools.partial(frozen_step, "int8", (4096, 14336))
    yield "one token's cast", functools.partial(row_rounding_step, ("int8", "fp8")[turn % 2])
    yield "head loss", head_loss_step
    for width, masked in ((128, False), (64, True), (64, False), (256, True))[: 4 if everything else 2]:
        yield "attention", functools.partial(attention_step, width, masked)
