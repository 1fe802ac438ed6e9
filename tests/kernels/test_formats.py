"""Single elements against ml_dtypes."""

import numpy as np
import pytest
import torch

import octavo
from octavo import Cast
from tests.support.cases import FORMATS
from tests.support.oracle import BITS, LARGEST, ML_DTYPES, unpacked

pytestmark = pytest.mark.usefixtures("each_backend")


def representable(name):
    values = np.arange(2 ** BITS[name], dtype=np.uint8).view(ML_DTYPES[name]).astype(np.float32)
    return np.unique(values[np.isfinite(values)])


def assert_codes_match(x, name, device):
    quantized = octavo.quantize(x.view(1, -1).to(device), Cast(name, scale="none"))
    expected = np.clip(x.float().numpy(), -LARGEST[name], LARGEST[name]).astype(ML_DTYPES[name])
    np.testing.assert_array_equal(unpacked(quantized.codes, name, len(x))[0], expected.view(np.uint8))
    np.testing.assert_array_equal(quantized.dequantize()[0].cpu().numpy(), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_finite_16_bit_input(name, dtype, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_codes_match(x[x.isfinite()], name, device)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_tie_and_its_neighbours(name, device):
    values = representable(name)
    ties = (values[1:] + values[:-1]) / 2
    beside = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
    assert_codes_match(torch.from_numpy(np.concatenate([ties, *beside, values])), name, device)


def test_int8_is_symmetric_with_ties_to_even(device):
    x = torch.arange(-600, 601) / 4
    codes = octavo.quantize(x.to(device), Cast("int8", scale="none")).codes
    assert codes.dtype == torch.int8
    assert codes.tolist() == [max(-127, min(127, round(value))) for value in x.tolist()]


@pytest.mark.parametrize("name", FORMATS)
def test_finite_values_beyond_the_range_saturate(name, device):
    x = torch.tensor([LARGEST[name] * 1.1, 1e9, 3.4e38, -3.4e38], device=device)
    values = octavo.quantize(x, Cast(name, scale="none")).dequantize()
    assert values.tolist() == [LARGEST[name]] * 3 + [-LARGEST[name]]


def test_fp4_packs_the_even_index_low(device):
    x = torch.tensor([0.5, -6.0, 1.0], device=device)
    assert octavo.quantize(x, Cast("e2m1", scale="none")).codes.tolist() == [0xF1, 0x02]


def test_fp6_packs_four_codes_little_endian_in_three_bytes(device):
    x = torch.tensor([0.125, 0.25, 0.375, -7.5, 0.125], device=device)
    word = 1 | 2 << 6 | 3 << 12 | 63 << 18
    assert (
        bytes(octavo.quantize(x, Cast("e2m3", scale="none")).codes.tolist())
        == word.to_bytes(3, "little") + b"\1\0\0"
    )


@pytest.mark.parametrize("name", FORMATS)
def test_stochastic_rounding_is_unbiased_between_the_two_neighbours(name, device):
    grid = np.arange(-127.0, 128) if name == "int8" else representable(name)
    middle = len(grid) // 2
    picks = [0, middle - 1, middle, middle + 2, len(grid) - 2]
    low, high = (
        torch.tensor(grid[picks], dtype=torch.float32)[:, None],
        torch.tensor(grid[np.add(picks, 1)]).float()[:, None],
    )
    x = (low + (high - low) * 0.3).expand(-1, 2**14)
    values = (
        octavo.quantize(x.to(device), Cast(name, scale="none", rounding="stochastic"), seed=1)
        .dequantize()
        .cpu()
    )
    assert ((values == low) | (values == high)).all()
    went_up = (values == high).float()
    assert (went_up.mean(1) - 0.3).abs().max() < 0.015  # four standard errors
    assert (
        torch.corrcoef(torch.stack([went_up[0, 1:], went_up[0, :-1], went_up[1, 1:]])).triu(1).abs().max()
        < 0.04
    )


def test_stochastic_rounding_follows_its_seed(device):
    x, cast = torch.randn(8, 64, device=device), Cast("e2m1", rounding="stochastic")
    first, again, other = (octavo.quantize(x, cast, seed=seed).codes for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert not torch.equal(octavo.quantize(x, cast).codes, octavo.quantize(x, cast).codes)
