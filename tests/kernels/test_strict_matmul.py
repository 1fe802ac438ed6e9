"""The simulation of CUDA's GEMMs: its values, and one minimal violation of each rule."""

import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.functional import SwizzleType

from tests.support.strict_matmul import (
    BF16,
    BY_16,
    BY_32,
    BY_128,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    FP16,
    FP32,
    ROW,
    SCHEMES,
    TENSOR,
    TILE,
    StrictMatmul,
)

SWIZZLED, PLAIN = SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE
BLOCKS = ["1x128,1x128", "1x128,128x128", "128x128,1x128"]
SCHEMES_BY_ARCH = {
    80: [],
    89: ["tensor", "row"],
    90: ["tensor", "row", *BLOCKS],
    100: ["tensor", "row", "mxfp8", "nvfp4", "mxfp4"],
    120: ["tensor", "row", "mxfp8", "nvfp4"],
}


def matmul_for(scheme):
    return StrictMatmul(90 if scheme in SCHEMES_BY_ARCH[90] else 100)


def make_codes(rows, k, dtype):
    if dtype != FP4:
        codes = torch.randn(rows, k).to(dtype)
        return codes, codes.double()
    nibbles = torch.randint(16, (rows, k), dtype=torch.uint8)
    values = nibbles.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    return (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view(FP4), torch.from_numpy(values)


def make_scale(recipe, operand, rows, k):
    """A scale tensor as CUDA wants it, and the factor of each element."""
    height = {TENSOR: rows + 1, TILE: 128}.get(recipe, 1)
    width = {TENSOR: k + 1, ROW: k + 1, BY_16: 16, BY_32: 32}.get(recipe, 128)
    down, across = max(1, -(-rows // height)), max(1, -(-k // width))
    grid = (2 ** (4 * torch.rand(down, across) - 2)).to({BY_16: E4M3, BY_32: E8M0}.get(recipe, FP32))
    factors = grid.double()[torch.arange(rows)[:, None] // height, torch.arange(k) // width]
    quads = -(-across // 4)
    if recipe in (BY_16, BY_32):
        r, c = torch.arange(down)[:, None], torch.arange(across)
        offset = 512 * (r // 128 * quads + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
        flat = torch.zeros(512 * quads * -(-down // 128), dtype=torch.uint8)
        flat[offset] = grid.view(torch.uint8)
        return flat.view(grid.dtype), factors
    if recipe == TILE:
        return functional.pad(grid, (0, 4 * quads - across), value=torch.nan).t(), factors
    if recipe == BY_128:
        return grid.t().contiguous().t(), factors
    return grid if operand == "a" else grid.t(), factors


def make_call(scheme, m=16, k=256, n=32, dtypes=None):
    """The keywords of a valid `scaled_mm`, and its exact result."""
    call, values = {}, []
    dtypes = dtypes or [FP4 if "fp4" in scheme else E4M3] * 2
    for operand, rows, recipes, dtype in zip("ab", (m, n), SCHEMES[scheme][:2], dtypes, strict=True):
        codes, value = make_codes(rows, k, dtype)
        call[f"mat_{operand}"] = codes if operand == "a" else codes.t()
        call[f"scale_recipe_{operand}"], call[f"scale_{operand}"] = recipes, []
        for recipe in recipes:
            scale, factors = make_scale(recipe, operand, rows, k)
            call[f"scale_{operand}"].append(scale)
            value = value * factors
        if recipes[0] in (BY_16, BY_32):
            call[f"swizzle_{operand}"] = [SWIZZLED, PLAIN][: len(recipes)]
        values.append(value)
    return call, values[0] @ values[1].t()


def as_v1(call):
    """The same call as the arguments of `torch._scaled_mm`."""
    operands = call["mat_a"], call["mat_b"], call["scale_a"][0], call["scale_b"][0]
    return [
        *operands,
        call.get("bias"),
        None,
        call.get("output_dtype", BF16),
        call.get("use_fast_accum", False),
    ]


def on_meta(x):
    if isinstance(x, list):
        return [on_meta(item) for item in x]
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return x


def moved(x, offset=0, stride=None):
    """Zeros like `x`, at another offset or with other strides."""
    pool = torch.zeros(1 << 16, dtype=torch.uint8).view(x.dtype)
    return pool.as_strided(x.shape, stride or x.stride(), offset)


def assert_rounded(result, exact, dtype):
    torch.testing.assert_close(result, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-9)


def refuses(rule):
    return pytest.raises(RuntimeError, match=f"^{rule}: ")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("m", "k", "n"), [(4, 32, 16), (132, 672, 272), (256, 512, 128)])
def test_values(scheme, m, k, n):
    call, exact = make_call(scheme, m, k, n)
    strict = matmul_for(scheme)
    assert_rounded(strict.scaled_mm(**call), exact, BF16)
    assert strict.calls == [scheme]
    if scheme != "mxfp4":
        assert_rounded(strict.scaled_mm(**call, output_dtype=FP32), exact, FP32)
        bias = torch.randn(n, dtype=FP16)
        assert_rounded(strict.scaled_mm(**call, bias=bias, output_dtype=FP16), exact + bias, FP16)


@pytest.mark.parametrize("scheme", ["tensor", "row", "mxfp8"])
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)])
@pytest.mark.parametrize("m", [1, 131])
def test_v1_values(scheme, dtypes, m):
    call, exact = make_call(scheme, m, 176, 48, dtypes)
    bias = torch.randn(48, dtype=BF16)
    arguments = as_v1({**call, "bias": bias, "use_fast_accum": True})
    strict = matmul_for(scheme)
    assert_rounded(strict.scaled_mm_v1(*arguments), exact + bias, BF16)
    assert strict.calls == [scheme]
    assert torch._scaled_mm(*on_meta(arguments)).shape == exact.shape


@pytest.mark.parametrize("scheme", SCHEMES)
def test_meta_device_agrees(scheme):
    # The meta kernel is narrower than CUDA's: it wants whole 128-wide blocks, and it counts MXFP4's
    # scales from K in bytes, which is right only up to K = 128.
    call, _ = make_call(scheme, 256, 128 if scheme == "mxfp4" else 640, 384)
    result = matmul_for(scheme).scaled_mm(**call)
    meta = functional.scaled_mm(**{name: on_meta(value) for name, value in call.items()})
    assert (meta.shape, meta.dtype, meta.stride()) == (result.shape, result.dtype, result.stride())


def test_padded_rows_are_accepted():
    call, exact = make_call("row")
    call["mat_a"] = moved(call["mat_a"], 16, (272, 1)).copy_(call["mat_a"])
    assert_rounded(StrictMatmul(89).scaled_mm(**call), exact, BF16)


def test_the_default_v1_output_is_saturated_fp8():
    a, one = torch.full((16, 16), 8.0).to(E4M3), torch.ones(())
    result = StrictMatmul(90).scaled_mm_v1(a, a.t(), one, one)
    assert result.dtype == E4M3
    assert (result.float() == 448).all()


@pytest.mark.parametrize(("m", "k"), [(0, 16), (4, 0)])
def test_empty_gemms_ignore_the_bias(m, k):
    call, exact = make_call("tensor", m, k)
    assert_rounded(StrictMatmul(90).scaled_mm(**call, bias=torch.ones(32, dtype=BF16)), exact, BF16)


def test_signature():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(StrictMatmul(90).scaled_mm) == parameters(functional.scaled_mm)


@pytest.mark.parametrize("arch", SCHEMES_BY_ARCH)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_architectures(arch, scheme):
    call, exact = make_call(scheme)
    if scheme in SCHEMES_BY_ARCH[arch]:
        assert_rounded(StrictMatmul(arch).scaled_mm(**call), exact, BF16)
    else:
        with refuses("architecture"):
            StrictMatmul(arch).scaled_mm(**call)


@pytest.mark.parametrize(
    ("scheme", "arch", "old", "new"),
    [(BLOCKS[1], 90, (12, 8), (12, 9)), ("mxfp8", 100, (12, 6), (12, 8)), ("tensor", 120, (12, 6), (12, 8))],
)
def test_cuda_versions(scheme, arch, old, new):
    call, _ = make_call(scheme)
    StrictMatmul(arch, new).scaled_mm(**call)
    with refuses("cuda-version"):
        StrictMatmul(arch, old).scaled_mm(**call)


@pytest.mark.parametrize(("arch", "cuda"), [(89, (13, 0)), (90, (12, 8)), (100, (13, 0)), (120, (12, 8))])
def test_cutlass_row_wise_kernel(arch, cuda):
    strict, (call, _) = StrictMatmul(arch, cuda), make_call("row", dtypes=(E5M2, E4M3))
    strict.scaled_mm(**call, bias=torch.ones(32, dtype=FP16), output_dtype=FP16)
    for dtype in (FP16, FP32):
        with refuses("output-dtype"):
            strict.scaled_mm(**call, output_dtype=dtype)
    with refuses("operand-dtype"):
        strict.scaled_mm(**make_call("row", dtypes=(E4M3, E5M2))[0])


# Rule, scheme, and changes: to make_call's arguments, or to a keyword (a value, or a function of the old).
VIOLATIONS = [
    ("operand-dtype", "tensor", {"dtypes": (BF16, E4M3)}),
    ("operand-dtype", "tensor", {"dtypes": (E4M3, torch.float8_e4m3fnuz)}),
    ("operand-dtype", BLOCKS[0], {"dtypes": (E5M2, E4M3)}),
    ("operand-dtype", "mxfp4", {"dtypes": (FP4, E4M3)}),
    ("two-e5m2", "tensor", {"dtypes": (E5M2, E5M2)}),
    ("shape", "tensor", {"mat_a": lambda a: a[None]}),
    ("shape", "tensor", {"mat_a": lambda a: a[:, :128]}),
    ("divisibility", "tensor", {"k": 24}),
    ("divisibility", "row", {"n": 24}),
    ("divisibility", "nvfp4", {"k": 48}),
    ("divisibility", BLOCKS[1], {"m": 6}),
    ("layout", "tensor", {"mat_a": lambda a: moved(a, stride=(1, 16))}),
    ("layout", "mxfp8", {"mat_b": lambda b: b.contiguous()}),
    ("leading-dimension", "tensor", {"mat_a": lambda a: moved(a, stride=(264, 1))}),
    ("leading-dimension", "row", {"mat_b": lambda b: moved(b, stride=(1, 0))}),
    ("leading-dimension", "mxfp4", {"mat_a": lambda a: moved(a, stride=(144, 1))}),
    ("alignment", "tensor", {"mat_a": lambda a: moved(a, 8)}),
    ("alignment", "nvfp4", {"mat_b": lambda b: moved(b, 8)}),
    ("alignment", "tensor", {"scale_b": lambda s: [moved(s[0], 1)]}),
    ("alignment", "mxfp8", {"scale_a": lambda s: [moved(s[0], 8)]}),
    ("alignment", "tensor", {"bias": torch.ones(33, dtype=BF16)[1:]}),
    ("recipe", BLOCKS[1], {"scale_recipe_a": TILE}),
    ("recipe", "row", {"scale_recipe_a": TENSOR}),
    ("recipe", "nvfp4", {"scale_a": lambda s: s[:1]}),
    ("swizzle", "mxfp8", {"swizzle_a": None}),
    ("swizzle", "mxfp4", {"swizzle_b": PLAIN}),
    ("swizzle", "nvfp4", {"swizzle_a": SWIZZLED}),
    ("swizzle", BLOCKS[0], {"swizzle_a": SWIZZLED}),
    ("contraction-dim", BLOCKS[0], {"contraction_dim": (0, 1)}),
    ("scale-dtype", "tensor", {"scale_a": lambda s: [s[0].double()]}),
    ("scale-dtype", "mxfp8", {"scale_b": lambda s: [s[0].view(torch.uint8)]}),
    ("scale-dtype", "nvfp4", {"scale_b": lambda s: [s[0], s[1].bfloat16()]}),
    ("scale-shape", "tensor", {"scale_a": [torch.ones(2)]}),
    ("scale-shape", "row", {"scale_b": [torch.ones(32, 1)]}),
    ("scale-shape", BLOCKS[0], {"scale_b": lambda s: [s[0].t()]}),
    ("scale-shape", BLOCKS[1], {"scale_b": lambda s: [s[0][:2]]}),
    ("scale-shape", "mxfp8", {"scale_a": lambda s: [s[0][:128]]}),
    ("scale-stride", "row", {"scale_a": [torch.ones(1, 1).expand(16, 1)]}),
    ("scale-stride", BLOCKS[0], {"scale_a": lambda s: [s[0].contiguous()]}),
    ("scale-stride", BLOCKS[1], {"n": 256, "scale_b": lambda s: [s[0].contiguous()]}),
    ("scale-stride", "mxfp8", {"scale_a": lambda s: [moved(s[0], stride=(2,))]}),
    ("scale-padding", "mxfp8", {"scale_a": lambda s: [torch.ones(s[0].shape).to(E8M0)]}),
    ("scale-padding", "nvfp4", {"m": 128, "k": 32, "scale_a": lambda s: [torch.ones(512).to(E4M3), s[1]]}),
    ("fast-accum", BLOCKS[2], {"use_fast_accum": True}),
    ("fast-accum", "nvfp4", {"use_fast_accum": True}),
    ("output-dtype", "tensor", {"output_dtype": torch.float64}),
    ("output-dtype", "tensor", {"output_dtype": E5M2}),
    ("output-dtype", "row", {"output_dtype": None}),
    ("output-dtype", "mxfp4", {"output_dtype": FP16}),
    ("bias", "tensor", {"bias": torch.ones(32, dtype=BF16), "output_dtype": FP32}),
    ("bias", "mxfp4", {"bias": torch.ones(32, dtype=BF16)}),
    ("bias-dtype", "tensor", {"bias": torch.ones(32)}),
    ("bias-dtype", "row", {"bias": torch.ones(32, dtype=FP16)}),
    ("bias-shape", "tensor", {"bias": torch.ones(16, dtype=BF16)}),
    ("bias-shape", "tensor", {"bias": torch.ones(64, dtype=BF16)[::2]}),
]


@pytest.mark.parametrize(("rule", "scheme", "changes"), VIOLATIONS)
def test_violations(rule, scheme, changes):
    sizes = {name: value for name, value in changes.items() if name in ("m", "k", "n", "dtypes")}
    call, _ = make_call(scheme, **sizes)
    for name in changes.keys() - sizes.keys():
        call[name] = changes[name](call[name]) if callable(changes[name]) else changes[name]
    strict = matmul_for(scheme)
    with refuses(rule):
        strict.scaled_mm(**call)
    # The old function names no recipes or swizzles, and reads two scales as row-wise.
    if scheme in ("tensor", "row", "mxfp8") and rule not in ("recipe", "swizzle"):
        with refuses(rule):
            strict.scaled_mm_v1(*as_v1(call))
    assert strict.calls == []


def test_only_v1_takes_e5m2_in_mxfp8():
    call, _ = make_call("mxfp8", dtypes=(E5M2, E4M3))
    StrictMatmul(100).scaled_mm_v1(*as_v1(call))
    with refuses("operand-dtype"):
        StrictMatmul(100).scaled_mm(**call)


def test_v1_refuses_a_result_scale():
    with refuses("scale-result"):
        StrictMatmul(90).scaled_mm_v1(*as_v1(make_call("tensor")[0])[:4], scale_result=torch.ones(()))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("wide", [False, True])
def test_plain_gemms(dtype, wide):
    strict, out_dtype = StrictMatmul(80), FP32 if wide else dtype
    a, b = torch.randn(7, 5).to(dtype).t(), torch.randn(7, 3).to(dtype)
    exact, out = a.double() @ b.double(), torch.empty(5, 3, dtype=out_dtype)
    assert strict.mm(a, b, out_dtype=out_dtype, out=out) is out
    assert_rounded(out, exact, out_dtype)
    assert torch.mm(*on_meta([a, b]), out_dtype=out_dtype).dtype == out_dtype
    for bias in (torch.randn(3).to(dtype), torch.randn(5, 3).to(out_dtype)):
        result = strict.addmm(bias, a, b, out_dtype=out_dtype, beta=2, alpha=0.5)
        assert_rounded(result, 0.5 * exact + 2 * bias.double(), out_dtype)
    assert_rounded(strict.addmm(bias * torch.nan, a, b, out_dtype, beta=0), exact, out_dtype)
    assert strict.calls == ["mm", "addmm", "addmm", "addmm"]


def test_plain_violations():
    strict, a = StrictMatmul(80), torch.ones(4, 4, dtype=BF16)
    with refuses("operand-dtype"):
        strict.mm(a, a.half(), FP32)
    with refuses("shape"):
        strict.mm(a, a[:3], FP32)
    with refuses("output-dtype"):
        strict.mm(a, a, FP16)
    with refuses("output-dtype"):
        strict.mm(a, a, FP32, out=a.clone())
    with refuses("bias-dtype"):
        strict.addmm(torch.ones(4), a, a, BF16)
    with refuses("bias-shape"):
        strict.addmm(torch.ones(3), a, a, FP32)


def test_patched_in_it_passes_other_calls_on(monkeypatch):
    strict, a, out = StrictMatmul(80), torch.ones(4, 4), torch.empty(4, 4)
    monkeypatch.setattr(torch, "mm", strict.mm)
    monkeypatch.setattr(torch, "addmm", strict.addmm)
    assert (torch.mm(a, a) == 4).all()
    assert torch.addmm(a, a, a, beta=2, out=out) is out
    assert (out == 6).all()
    assert strict.calls == []
