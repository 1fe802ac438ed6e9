"""A simulation of PyTorch's CUDA GEMMs that runs on CPU tensors and refuses what a GPU would.

A refusal is a RuntimeError that starts with the rule's name. Calls that CUDA accepts but gets wrong
without a word are refused too. Where PyTorch 2.11 and 2.13 differ, the stricter one decides.

Sources. The C++ of the two release commits was not to be had, so the rules come from:
- `ScaledBlas.cpp` at pytorch/pytorch 0174dfa, `ScaledBlasUtils.cpp` at 0183b45 and `RowwiseScaledMM.cu` at
  BakeLab/pytorch e6e623a, all newer than 2.13;
- undated copies of `RowwiseScaledMM.cu`, `CUDABlas.cpp`, `Blas.cpp` and MSLK's `f4f4bf16.cu`;
- the 2.11.0+cu130 and 2.13.0+cu130 wheels, which overrule the above: the error strings, row-wise kernel
  instantiations and row-wise dispatch in `libtorch_cuda.so`; and both releases' `cuBlasCommonArgs.h`,
  `_meta_registrations.py` and `nn/functional.py`;
- copies of the cuBLAS 13 manual, on narrow-precision types and on `cublasLtMatmul`.
None of it was checked on a GPU.

Stricter than CUDA on purpose: A is row-major and B column-major even on sm_100; tensor scales and the bias
are 16-byte aligned like everything else; and `torch._scaled_mm` takes neither FP4 nor 128-wide blocks.
"""

import torch
from torch.nn.functional import ScalingType, SwizzleType

E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TENSOR, ROW = ScalingType.TensorWise, ScalingType.RowWise
BY_16, BY_32 = ScalingType.BlockWise1x16, ScalingType.BlockWise1x32
BY_128, TILE = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128

# Name: recipes of A, recipes of B, operand dtypes, architectures, oldest CUDA.
SCHEMES = {
    "tensor": ([TENSOR], [TENSOR], (E4M3, E5M2), (89, 90, 100, 120), (12, 1)),
    "row": ([ROW], [ROW], (E4M3, E5M2), (89, 90, 100, 120), (12, 1)),
    "1x128,1x128": ([BY_128], [BY_128], (E4M3,), (90,), (12, 9)),
    "1x128,128x128": ([BY_128], [TILE], (E4M3,), (90,), (12, 9)),
    "128x128,1x128": ([TILE], [BY_128], (E4M3,), (90,), (12, 9)),
    "mxfp8": ([BY_32], [BY_32], (E4M3,), (100, 120), (12, 8)),
    "nvfp4": ([BY_16, TENSOR], [BY_16, TENSOR], (FP4,), (100, 120), (12, 8)),
    "mxfp4": ([BY_32], [BY_32], (FP4,), (100,), (12, 8)),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)

# Bound now, since tests replace the attributes of torch.
_real_mm, _real_addmm = torch.mm, torch.addmm


class StrictMatmul:
    """The GEMMs of one GPU. `calls` names each accepted call: a key of `SCHEMES`, "mm" or "addmm"."""

    def __init__(self, arch: int, cuda: tuple[int, int] = (12, 9)):
        if arch not in (80, 89, 90, 100, 120):
            raise ValueError(f"unknown architecture {arch}")
        self.arch, self.cuda = arch, tuple(cuda)
        self.calls: list[str] = []

    def scaled_mm_v1(
        self,
        input,
        mat2,
        scale_a,
        scale_b,
        bias=None,
        scale_result=None,
        out_dtype=None,
        use_fast_accum=False,
    ):
        """`torch._scaled_mm`, which infers the scheme from the scales."""
        _require(scale_result is None, "scale-result", "CUDA ignores it")
        _require(FP4 not in (input.dtype, mat2.dtype), "operand-dtype", "FP4 goes through scaled_mm")
        _require(input.dtype != E5M2 or mat2.dtype != E5M2, "two-e5m2", "one operand must be E4M3")
        if scale_a.dtype == E8M0:
            scheme = "mxfp8"
        else:
            scheme = "tensor" if scale_a.numel() == scale_b.numel() == 1 else "row"
        _require_dtypes(input, mat2, (E4M3, E5M2))
        out_dtype = out_dtype or input.dtype
        return self._scaled(scheme, input, mat2, [scale_a], [scale_b], bias, out_dtype, use_fast_accum)

    def scaled_mm(
        self,
        mat_a,
        mat_b,
        scale_a,
        scale_recipe_a,
        scale_b,
        scale_recipe_b,
        swizzle_a=None,
        swizzle_b=None,
        bias=None,
        output_dtype=torch.bfloat16,
        contraction_dim=(),
        use_fast_accum=False,
    ):
        """`torch.nn.functional.scaled_mm`."""
        recipes = _listed(scale_recipe_a), _listed(scale_recipe_b)
        scales = _listed(scale_a), _listed(scale_b)
        names = [name for name, entry in SCHEMES.items() if entry[:2] == recipes]
        _require(names, "recipe", f"no kernel for {recipes}")
        scheme = names[-1] if mat_a.dtype == FP4 else names[0]  # MXFP8 and MXFP4 share their recipes.
        _require_dtypes(mat_a, mat_b, SCHEMES[scheme][2])
        _require(mat_a.dtype != E5M2 or mat_b.dtype != E5M2, "two-e5m2", "one operand must be E4M3")
        _require(tuple(contraction_dim) in ((), (1, 0)), "contraction-dim", "the kernels ignore it")
        for recipe, scale, swizzle in zip(recipes, scales, map(_listed, (swizzle_a, swizzle_b)), strict=True):
            _require(len(scale) == len(recipe), "recipe", "give one scale for each recipe")
            if recipe[0] in (BY_16, BY_32):
                ok = len(swizzle) == len(recipe) and swizzle[0] == SwizzleType.SWIZZLE_32_4_4
                _require(ok, "swizzle", f"give one for each scale, SWIZZLE_32_4_4 first, not {swizzle}")
            else:
                _require(SwizzleType.SWIZZLE_32_4_4 not in swizzle, "swizzle", f"{scheme} ignores it")
        return self._scaled(scheme, mat_a, mat_b, *scales, bias, output_dtype or mat_a.dtype, use_fast_accum)

    def mm(self, input, mat2, out_dtype=None, *, out=None):
        """`torch.mm`."""
        if out_dtype is None:
            return _real_mm(input, mat2, out=out)
        return self._finish("mm", _plain_gemm(input, mat2, out_dtype, out), out_dtype, out)

    def addmm(self, input, mat1, mat2, out_dtype=None, *, beta=1, alpha=1, out=None):
        """`torch.addmm`."""
        if out_dtype is None:
            return _real_addmm(input, mat1, mat2, beta=beta, alpha=alpha, out=out)
        result = alpha * _plain_gemm(mat1, mat2, out_dtype, out)
        _require(input.dtype in (mat1.dtype, out_dtype), "bias-dtype", "match the operands or the output")
        sizes = zip(reversed(input.shape), reversed(result.shape), strict=False)
        ok = input.dim() <= 2 and all(size in (1, full) for size, full in sizes)
        _require(ok, "bias-shape", f"{input.shape} does not broadcast to {result.shape}")
        return self._finish("addmm", result + beta * input.double() if beta else result, out_dtype, out)

    def _scaled(self, scheme, a, b, scales_a, scales_b, bias, out_dtype, fast):
        recipes_a, recipes_b, _, archs, oldest = SCHEMES[scheme]
        _require(self.arch in archs, "architecture", f"sm_{self.arch} has no {scheme}")
        oldest = max(oldest, (12, 8)) if self.arch >= 100 else oldest
        _require(self.cuda >= oldest, "cuda-version", f"{scheme} on sm_{self.arch} needs CUDA {oldest}")
        _require_matrices(a, b)
        (m, k), n = a.shape, b.shape[1]
        _require(k % 16 == 0 and n % 16 == 0, "divisibility", f"K ({k} bytes) and N ({n}) go by 16")
        blocks = "128" in scheme
        _require(not blocks or m % 4 == 0, "divisibility", f"M ({m}) goes by 4 with 128-wide blocks")
        _require(not (fast and (blocks or a.dtype == FP4)), "fast-accum", f"{scheme} has none")
        self._check_output(scheme, a, b, bias, out_dtype)
        if bias is not None:
            _require(scheme != "mxfp4", "bias", "the MXFP4 kernel drops it")
            _require(out_dtype != FP32, "bias", "none with a float32 output")
            ok = bias.dtype == out_dtype if out_dtype in (BF16, FP16) else bias.dtype in (BF16, FP16)
            _require(ok, "bias-dtype", f"{bias.dtype} for a {out_dtype} output")
            _require(bias.shape == (n,) and bias.stride() == (1,), "bias-shape", f"give a contiguous [{n}]")
            _require_aligned(bias, "the bias")
        if 0 in (m, k, n):  # No kernel runs, so an empty sum gets no bias.
            return self._finish(scheme, torch.zeros(m, n), out_dtype)
        left = _operand(scheme, "A", a, recipes_a, scales_a)
        right = _operand(scheme, "B", b.t(), recipes_b, scales_b)
        result = _real_mm(left, right.t())
        return self._finish(scheme, result if bias is None else result + bias.double(), out_dtype)

    def _check_output(self, scheme, a, b, bias, out_dtype):
        allowed = [BF16, FP16, FP32]
        if scheme == "tensor":
            allowed += [E4M3, a.dtype, b.dtype]
        elif scheme == "mxfp4":
            allowed = [BF16]  # The kernel writes BF16 bits, whatever the output's dtype.
        elif scheme == "row" and not (self.arch == 90 and self.cuda >= (12, 9)):
            # PyTorch's CUTLASS kernel, not cuBLASLt. It writes BF16 bits unless the bias is FP16.
            allowed = [BF16] if bias is None else [BF16, FP16]
            _require(b.dtype == E4M3, "operand-dtype", "the CUTLASS row-wise kernel needs B in E4M3")
        _require(out_dtype in allowed, "output-dtype", f"{scheme} on sm_{self.arch} cannot give {out_dtype}")

    def _finish(self, name, result, dtype, out=None):
        self.calls.append(name)
        if dtype in (E4M3, E5M2):
            result = result.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)


def _require(condition, rule, detail):
    if not condition:
        raise RuntimeError(f"{rule}: {detail}")


def _require_aligned(x, what):
    _require(x.data_ptr() % 16 == 0, "alignment", f"{what} must start on a 16-byte boundary")


def _require_dtypes(a, b, allowed):
    _require(a.dtype in allowed and b.dtype in allowed, "operand-dtype", f"{a.dtype} by {b.dtype}")


def _require_matrices(a, b):
    _require(a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0], "shape", f"{a.shape} by {b.shape}")


def _listed(value):
    return [] if value is None else value if isinstance(value, list) else [value]


def _ceil_div(a, b):
    return -(-a // b)


def _plain_gemm(a, b, out_dtype, out):
    _require_matrices(a, b)
    _require_dtypes(a, b, {a.dtype} & {BF16, FP16, FP32, torch.float64})
    ok = out_dtype == a.dtype or (out_dtype == FP32 and a.dtype in (BF16, FP16))
    _require(ok, "output-dtype", f"{a.dtype} operands cannot give {out_dtype}")
    _require(out is None or out.dtype == out_dtype, "output-dtype", "out must have out_dtype")
    return _real_mm(a.double(), b.double())


def _operand(scheme, name, x, recipes, scales):
    """Check one operand, seen as [M or N, K], and return its scaled values in float64."""
    _require(x.stride(1) == 1, "layout", f"K must be the contiguous dimension of {name}")
    ok = x.stride(0) >= x.shape[1] and x.stride(0) % 16 == 0
    _require(ok, "leading-dimension", f"{name} has {x.stride(0)} bytes; give a multiple of 16, at least K")
    _require(scheme != "mxfp4" or x.is_contiguous(), "leading-dimension", f"MXFP4 needs a dense {name}")
    _require_aligned(x, name)
    _require_aligned(scales[0], f"the scales of {name}")  # PyTorch copies NVFP4's second level.
    if x.dtype == FP4:
        codes = x.view(torch.uint8).long()
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        values = torch.cat([E2M1, -E2M1])[codes]
    else:
        values = x.double()
    for recipe, scale in zip(recipes, scales, strict=True):
        values = values * _factors(name, recipe, scale, *values.shape)
    return values


def _factors(name, recipe, scale, rows, k):
    """Check one scale tensor and return float64 factors that broadcast to [rows, k]."""
    dtype = {BY_16: E4M3, BY_32: E8M0}.get(recipe, FP32)
    _require(scale.dtype == dtype, "scale-dtype", f"{name} needs {dtype}, not {scale.dtype}")
    if recipe == TENSOR:
        _require(scale.numel() == 1, "scale-shape", f"{name} needs one scale, not {scale.shape}")
        return scale.double().reshape(())
    if recipe in (BY_16, BY_32):
        width = 16 if recipe == BY_16 else 32
        return _unswizzle(name, scale, rows, _ceil_div(k, width)).repeat_interleave(width, 1)[:, :k]

    blocks = _ceil_div(k, 128)
    shape = {
        ROW: (rows, 1) if name == "A" else (1, rows),
        BY_128: (rows, blocks),
        TILE: (4 * _ceil_div(blocks, 4), _ceil_div(rows, 128)),
    }[recipe]
    _require(scale.shape == shape, "scale-shape", f"{name} needs {shape}, not {tuple(scale.shape)}")
    if recipe == ROW:
        ok = scale.stride(0 if name == "A" else 1) == 1
        _require(ok, "scale-stride", f"the scales of {name} must be adjacent, not {scale.stride()}")
        return scale.double().reshape(rows, 1)
    ok = scale.stride() == (1, shape[0]) or (shape[1] == 1 and scale.stride() == (1, 1))
    _require(ok, "scale-stride", f"{name} needs {(1, shape[0])}, not {scale.stride()}")
    by_row = scale.t().repeat_interleave(128, 0)[:rows] if recipe == TILE else scale
    return by_row.double().repeat_interleave(128, 1)[:, :k]


def _unswizzle(name, scale, rows, columns):
    down, across = _ceil_div(rows, 128), _ceil_div(columns, 4)
    count = 512 * down * across
    _require(scale.numel() == count, "scale-shape", f"{name} needs {count} scales, not {scale.numel()}")
    _require(scale.is_contiguous(), "scale-stride", f"the scales of {name} must be contiguous")
    tiles = scale.reshape(-1).view(torch.uint8).view(down, across, 32, 4, 4)
    codes = tiles.permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)
    ok = not (codes[rows:].any() or codes[:, columns:].any())
    _require(ok, "scale-padding", f"the padding of the scales of {name} must be zero bytes")
    return codes[:rows, :columns].view(scale.dtype).double().abs()  # cuBLASLt's E4M3 scales are unsigned.
