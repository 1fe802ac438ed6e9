"""Casts, recipes and inputs that several test files go through."""

import torch
from hypothesis import strategies

import octavo
from octavo import Cast, Delayed, Product, Recipe

BASELINES = ("fp32", "bf16", "fp16")
QUANTISED = tuple(name for name in octavo.RECIPES if name not in BASELINES)
FORMATS = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "int8")

PRESET_CASTS = tuple(
    dict.fromkeys(
        cast
        for name in QUANTISED
        for product in octavo.recipe(name).products
        for cast in (product.lhs, product.rhs)
    )
)
ODD_CASTS = (
    Cast("e5m2", scale="none"),
    Cast("e3m2", scale="none", rounding="stochastic"),
    Cast("e2m1", scale="pow2"),
    Cast("e2m3", scale="e8m0"),
    Cast("int8", delayed=Delayed(margin=2)),
    Cast("int8", (1, 32), "e8m0-floor", "stochastic"),
    Cast("e4m3", (1, 32), "e8m0-floor"),
    Cast("e4m3", (1, 64), "float32"),
    Cast("e2m3", (1, -1), "e4m3"),
    Cast("e2m1", (1, 7), "float32"),
    Cast("e3m2", (3, 5), "pow2"),
)
CASTS = PRESET_CASTS + ODD_CASTS

COMPOSED = {
    "exact-weight-gradient": octavo.recipe("mxfp8", grad_weight=Product()),
    "weights-only": Recipe(
        Product(None, Cast("e2m1", (1, 16), "e4m3")), Product(None, Cast("int8", (1, -1)))
    ),
    "rotated-everywhere": Recipe(*[Product(Cast("int8"), Cast("e4m3", (1, 32), "e8m0"), rotate=True)] * 3),
    "e5m2-on-both-sides": Recipe(*[Product(Cast("e5m2"), Cast("e5m2", scale="none"))] * 3),
    "bf16-gradients": Recipe(
        Product(Cast(), Cast()), Product(None, Cast()), Product(None, Cast()), torch.bfloat16
    ),
}


def cast_id(cast):
    block = "x".join(map(str, cast.block)) if cast.block else "tensor"
    return "-".join(
        [cast.format, block, cast.scale, *["stochastic"] * cast.stochastic, *["delayed"] * bool(cast.delayed)]
    )


SPECIALS = (0.0, -0.0, float("nan"), float("inf"), float("-inf"), 3e38, -3.4e38, 1e-38, 1e-45, 448.0, -6.0)


@strategies.composite
def matrices(draw, dtypes=(torch.float32,), sides=(1, 2, 7, 16, 17, 32, 33, 127, 128, 256, 300)):
    """Any magnitude, rows and columns of differing size, runs of zeros, and a few special values."""
    rows, cols = draw(strategies.sampled_from(sides)), draw(strategies.sampled_from(sides))
    generator = torch.Generator().manual_seed(draw(strategies.integers(0, 2**16)))
    spread = draw(strategies.sampled_from((0, 3, 12)))
    x = torch.randn(rows, cols, generator=generator) * 10.0 ** draw(
        strategies.sampled_from((0, 0, -3, 4, -18, -39, 30))
    )
    for shape in ((rows, 1), (1, cols)):
        x *= 2.0 ** torch.randint(-spread, spread + 1, shape, generator=generator)
    if draw(strategies.booleans()):
        x[: rows // 2 + 1, : cols // 2 + 1] = 0
    for value in draw(strategies.lists(strategies.sampled_from(SPECIALS), max_size=2)):
        x.view(-1)[draw(strategies.integers(0, x.numel() - 1))] = value
    return x.to(draw(strategies.sampled_from(dtypes)))
