"""Scale rules, blocks and the public `quantize`, against outside oracles."""

import dataclasses

import numpy as np
import pytest
import torch

import octavo
from octavo import Cast
from tests.support.cases import CASTS, cast_id
from tests.support.checks import assert_same_quantized, relative_error
from tests.support.oracle import BITS, ML_DTYPES, fake_quantized, unpacked

pytestmark = pytest.mark.usefixtures("each_backend")
NEAREST = [cast for cast in CASTS if not cast.stochastic]
SCALED = [cast for cast in CASTS if cast.scale != "none"]


def varied(rows, cols):
    return (
        torch.randn(rows, cols)
        * 2.0 ** torch.randint(-6, 7, (rows, 1))
        * 2.0 ** torch.randint(-2, 3, (cols,))
    )


@pytest.mark.parametrize("cast", NEAREST, ids=cast_id)
def test_values_follow_the_documented_rule(cast, device):
    x = varied(150, 170)
    values = octavo.quantize(x.to(device), cast).dequantize().cpu()
    torch.testing.assert_close(values, fake_quantized(x, cast).float(), rtol=2**-23, atol=0)


@pytest.mark.parametrize("name", [*ML_DTYPES])
def test_floor_rule_equals_gfloat(name, device):
    gfloat = pytest.importorskip("gfloat")
    from gfloat import formats

    block_format = getattr(formats, f"format_info_mxfp{BITS[name]}_{name}")
    x = varied(24, 32)
    expected = np.stack(
        [gfloat.quantize_block(block_format, row, gfloat.compute_scale_amax) for row in x.double().numpy()]
    )
    values = octavo.quantize(x.to(device), Cast(name, (1, 32), "e8m0-floor")).dequantize()
    np.testing.assert_array_equal(values.cpu().numpy(), expected)


@pytest.mark.parametrize(("scale", "mode"), [("e8m0-floor", "FLOOR"), ("e8m0", "RCEIL")])
@pytest.mark.parametrize("name", [*ML_DTYPES])
def test_mx_blocks_equal_torchao(name, scale, mode, device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    element = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e2m1": torch.float4_e2m1fn_x2}
    x = varied(64, 128)
    x[0] = 0
    x[1:9, 0] = float(np.float32(octavo.Cast(name).element.largest)) * 2.0 ** torch.arange(8, 16)
    scales, codes = mx.to_mx(x, element.get(name, f"fp6_{name}"), 32, mx.ScaleCalculationMode[mode])
    ours = octavo.quantize(x.to(device), Cast(name, (1, 32), scale))
    assert torch.equal(ours.scales.cpu(), scales.view(torch.uint8))
    theirs = unpacked(codes, name, 128) if name == "e2m1" else codes.view(torch.uint8).numpy()
    np.testing.assert_array_equal(unpacked(ours.codes, name, 128), theirs)


def test_float32_scale_is_correctly_rounded(device):
    amax = torch.rand(4000, 1) + 0.5
    scales = octavo.quantize(amax.to(device), Cast("e4m3", (1, -1))).scales
    assert torch.equal(scales.cpu(), (1 / (448 / amax.double()).float().double()).float())


@pytest.mark.parametrize("cast", CASTS, ids=cast_id)
def test_all_zero_block_gives_zeros(cast, device):
    x = torch.zeros(130, 140, device=device)
    assert not octavo.quantize(x, cast).dequantize().any()
    x[-1, -1] = 1
    assert torch.equal(octavo.quantize(x, cast).dequantize() != 0, x != 0)


@pytest.mark.parametrize("magnitude", [1e-38, 1e-18, 3e38])
@pytest.mark.parametrize("cast", SCALED, ids=cast_id)
def test_extreme_magnitudes_keep_scale_and_inverse_finite(cast, magnitude, device):
    x = torch.linspace(-1, 1, 33 * 35, device=device).view(33, 35) * magnitude
    quantized = octavo.quantize(x, cast)
    for scales in (quantized.scales, quantized.tensor_scale):
        if scales is not None and scales.dtype == torch.float32:
            assert scales.isfinite().all()
            assert (1 / scales.double()).max() < 2.0**128.01
    values = quantized.dequantize()
    assert values.isfinite().all()
    if magnitude == 1e-38 and (cast.stochastic or cast.scale == "e4m3"):
        # No float32 scale lifts these to the format's range, so few codes are used. Zeros would be off by 1.
        assert relative_error(values, x) < (0.7 if cast.scale == "e4m3" else 0.45)
    elif cast.stochastic:
        assert relative_error(values, x) < 0.2
    else:
        largest = torch.finfo(torch.float32).max
        assert relative_error(values, fake_quantized(x, cast).clamp(-largest, largest)) < 1e-7


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize(
    "cast", [*SCALED, Cast("e4m3", scale="none"), Cast("e5m2", scale="none")], ids=cast_id
)
def test_non_finite_value_never_turns_finite(cast, value, device):
    x = torch.randn(33, 35, device=device)
    x[17, 34] = value
    assert octavo.quantize(x, cast).dequantize()[17, 34].isnan()


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "int8", "mxfp8", "mxfp6", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 33), (3, 0), (2, 3, 33), (2, 1, 3, 35)])
def test_any_shape(name, shape, device):
    x = torch.randn(shape, device=device)
    quantized = octavo.quantize(x, name)
    values = quantized.dequantize()
    assert (quantized.shape, values.shape, values.dtype) == (shape, shape, torch.float32)
    if x.numel():
        expected = fake_quantized(x.reshape(-1, *shape[-1:] or (1,)), quantized.cast).reshape(shape)
        torch.testing.assert_close(values.cpu(), expected.float(), rtol=2**-23, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["e4m3", "nvfp4"])
def test_strides_and_dtype_change_no_code(name, dtype, device):
    base = torch.randn(40, 66, device=device).to(dtype)
    for x in (base.T, base[3:, 1::2], base[0].expand(5, 66), base[1:]):
        assert_same_quantized(octavo.quantize(x, name), octavo.quantize(x.float().contiguous(), name))


@pytest.mark.parametrize(
    ("name", "nbytes"),
    [("e4m3", 4096 + 4), ("mxfp8", 4096 + 128), ("mxfp6", 3072 + 128), ("nvfp4", 2048 + 256 + 4)],
)
def test_codes_are_really_packed(name, nbytes, device):
    assert octavo.quantize(torch.randn(64, 64, device=device), name).nbytes == nbytes


@pytest.mark.parametrize(
    "given", [torch.arange(4), torch.ones(4, dtype=torch.bool), torch.ones(4).double(), [1.0]]
)
def test_other_types_are_refused(given):
    with pytest.raises(octavo.OctavoError, match="float32, bfloat16 or float16"):
        octavo.quantize(given, "e4m3")


def test_parts_that_do_not_fit_are_refused(device):
    quantized = octavo.quantize(torch.randn(4, 64, device=device), "mxfp8")
    with pytest.raises(octavo.OctavoError, match="need 256 codes"):
        dataclasses.replace(quantized, codes=quantized.codes[:2]).dequantize()


def test_a_tensor_without_memory_of_its_own_is_refused():
    with torch._subclasses.FakeTensorMode(), pytest.raises(octavo.OctavoError, match="only a wrapper"):
        octavo.quantize(torch.randn(64, 64), "mxfp8")
    with pytest.raises(octavo.OctavoError, match="only a wrapper"):
        torch.vmap(lambda row: octavo.quantize(row, "mxfp8").codes)(torch.randn(2, 32))


def test_a_lazily_negated_tensor_keeps_its_sign(device):
    assert (
        octavo.quantize(torch.tensor([1 + 2j], device=device).conj().imag, "mxfp8").dequantize().item() == -2
    )
