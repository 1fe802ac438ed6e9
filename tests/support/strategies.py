import torch
from hypothesis import strategies

SPECIALS = (0.0, -0.0, float("nan"), float("inf"), float("-inf"), 3e38, -3.4e38, 1e-38, 1e-45, 448.0, -6.0)


@strategies.composite
def matrices(draw, dtypes=(torch.float32,), sizes=(1, 2, 7, 16, 17, 32, 33, 127, 128, 256, 300)):
    """Any magnitude, rows and columns of differing size, runs of zeros, and a few special values."""
    rows, cols = draw(strategies.sampled_from(sizes)), draw(strategies.sampled_from(sizes))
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
