"""BF16 instructions at the ends of float32's range, imitated so that any CPU runs these tests."""

import pytest
import torch

import octavo
from octavo.kernels.common import precision
from octavo.kernels.cpu.bf16_range import sums_are_exact
from octavo.kernels.runtime import registry
from tests.support import layers
from tests.support.checks import relative_error

TINY = torch.finfo(torch.float32).tiny


@pytest.fixture
def in_bf16(monkeypatch):
    """For each GEMM, whether it ran under the switch."""
    switch, real_mm, seen = torch.backends.mkldnn.matmul, torch.mm, []

    def flushed(x):
        return x.where(~(x.abs() < TINY), 0)

    def mm(a, b, out):
        seen.append(switch.fp32_precision == "bf16")
        if not seen[-1]:
            return real_mm(a, b, out=out)
        a, b = (flushed(each.bfloat16().float()) for each in (a, b))
        return out.copy_(flushed(flushed(a[:, :, None] * b).sum(1)))

    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(precision, "has_bf16_instructions", lambda: True)
    registry.reset()
    yield seen
    registry.reset()


def passes(kind, recipe, x_size, w_size):
    torch.manual_seed(0)
    grouped = kind == "grouped"
    layer = octavo.nn.GroupedLinear(2, 64, 32, bias=False) if grouped else torch.nn.Linear(64, 32, bias=False)
    layer.weight.data.mul_(w_size)
    x = layers.batch(0, 80, 64).clamp(-1, 1) * x_size
    if kind == "packed":
        return [octavo.pack(layer, recipe)(x)]
    octavo.convert(layer, recipe)
    g = layers.batch(1, 80, 32) * 1e-3
    return layers.forward_backward(layer, x, g, (lambda x: layer(x, [50, 30])) if grouped else None)


@pytest.mark.parametrize(("x_size", "w_size"), [(1e-38, 1e30), (1e30, 1e-37), (1e-19, 1e-18), (3.4e38, 1e-3)])
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("linear", "mxfp8"),
        ("linear", "mxfp4"),
        ("linear", "fp8-block"),
        ("grouped", "mxfp8"),
        ("packed", "mxfp8"),
    ],
)
def test_the_ends_of_the_range_lose_nothing(kind, recipe, x_size, w_size, in_bf16):
    with octavo.backend("reference"):
        expected = passes(kind, recipe, x_size, w_size)
    for actual, wanted in zip(passes(kind, recipe, x_size, w_size), expected, strict=True):
        assert relative_error(actual.double(), wanted.double()) < 1e-3


@pytest.mark.parametrize("recipe", ["mxfp8", "fp8-block", "nvfp4", "fp8-delayed"])
def test_small_gradients_and_blocks_of_zeros_stay_in_bf16(recipe, in_bf16):
    layer, x = layers.layer(recipe), layers.batch(0)
    x[:5] = 0
    layers.forward_backward(layer, x, layers.batch(1, 24, 32) * 1e-15)
    assert in_bf16[-1]
    in_bf16.clear()  # of the self-checks
    layers.forward_backward(layer, x, layers.batch(1, 24, 32) * 1e-15)
    assert in_bf16 == [True] * 3


@pytest.mark.parametrize("place", [0, 4097, -1])
@pytest.mark.parametrize(("value", "exact"), [(1e-39, False), (-3.4e38, False), (0.0, True), (1e-30, True)])
def test_one_value_anywhere_decides(place, value, exact):
    a = torch.ones(67, 131)
    a.view(-1)[place] = value
    assert sums_are_exact(a.T, None, torch.ones(2, 2), None) == exact
