"""The bodies of the convolution's and the grouped layer's ops, on the meta device."""

import torch

import octavo
from octavo.core.operand_plan import plan_for
from octavo.ops import convolution, grouped
from tests.support.launches import empty, scales_and_amax

DTYPE = torch.bfloat16


def _shared(recipe):
    """The state, the recipe and the back end; and whether the input's codes are kept."""
    text = octavo.recipe(recipe).to_json()
    plan = plan_for(text)
    rng = empty(2, dtype=torch.int64) if plan.random_backward else None
    return (*scales_and_amax(plan), rng, text, "cuda"), plan.x_for_weight.cast is not None


def convolution_step(recipe, size=3, batch=32, side=56, stride=1):
    shared, keep = _shared(recipe)
    x, w = empty(batch, side, side, 128).permute(0, 3, 1, 2), empty(128, 128, size, size)
    form = ([size, size, stride, stride, 1, 1, 1, 1, 1], stride == 1)
    y, *kept = convolution._forward(x, w, empty(128), *shared, *form, DTYPE, keep)
    convolution._backward(y, w, kept if keep else [x], *shared, *form, x.shape, *[DTYPE] * 3, True)


def strided_step(recipe):
    """Its results are not channels-last."""
    convolution_step(recipe, stride=2)


def video_step(recipe, size=3, batch=2, side=24, transposed=False):
    shared, keep = _shared(recipe)
    x, w = empty(batch, side, side, side, 128).movedim(-1, 1), empty(128, 128, size, size, size)
    form = ([*[size] * 3, *[1 + transposed] * 3, *[1] * 6, 1, *[1] * 3 * transposed], True)
    y, *kept = convolution._forward(x, w, empty(128), *shared, *form, DTYPE, keep)
    convolution._backward(y, w, kept if keep else [x], *shared, *form, x.shape, *[DTYPE] * 3, True)


def upsampling_step(recipe, *sizes):
    video_step(recipe, *sizes, transposed=True)


def grouped_step(recipe, groups=8, rows=4096):
    shared, keep = _shared(recipe)
    x, w, sizes = empty(rows, 2048), empty(groups, 1024, 2048), empty(groups, dtype=torch.int64)
    y, *kept = grouped._forward(x, w, sizes, *shared, DTYPE, keep)
    grouped._backward(y, w, kept if keep else [x], sizes, *shared, 2048, DTYPE, DTYPE, True)
