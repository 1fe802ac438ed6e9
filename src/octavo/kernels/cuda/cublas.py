"""The GEMMs that PyTorch reaches in cuBLAS and cuBLASLt: [m, k] · [n, k]ᵀ, with float32 sums.

cuBLASLt's low-precision GEMMs want both operands with k last, which is why casts write a transposed copy.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from octavo.core.recipe import Product
from octavo.kernels.common.operands import Dense
from octavo.kernels.common.precision import float32_matmul, float32_partial_sums
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.dequantize import readable
from octavo.kernels.cuda.gemm_plan import Gemm, GemmKernel, GemmProblem
from octavo.kernels.cuda.layout import GemmOperand, Route, emulation_dtype, route_for
from octavo.kernels.runtime.registry import Kernel

Scheme = Callable[[GemmProblem], Gemm]
_HALVES = (torch.bfloat16, torch.float16)


def _by_tensor(problem: GemmProblem) -> Gemm:
    """FP8 with one scale for each operand, on Ada and later."""
    a_type, b_type, dtype = problem.a.gemm_dtype, problem.b.gemm_dtype, problem.dtype
    fast = problem.product.fast_accumulate
    return lambda a, b, bias: torch._scaled_mm(
        a.data.view(a_type), b.data.view(b_type).mT, a.scales, b.scales, bias, None, dtype, fast
    )


def _by_row(problem: GemmProblem) -> Gemm:
    """FP8 with a scale for each row of each operand, on Ada and later."""
    a_type, b_type, dtype = problem.a.gemm_dtype, problem.b.gemm_dtype, problem.dtype
    fast = problem.product.fast_accumulate
    return lambda a, b, bias: torch._scaled_mm(
        a.data.view(a_type), b.data.view(b_type).mT, a.scales, b.scales.view(1, -1), bias, None, dtype, fast
    )


def _by_128(problem: GemmProblem) -> Gemm:
    """FP8 with DeepSeek's 1×128 and 128×128 blocks, on Hopper."""
    kinds, e4m3, dtype = functional.ScalingType, torch.float8_e4m3fn, problem.dtype
    a_kind, b_kind = (
        kinds.BlockWise1x128 if layout.rows_per_scale == 1 else kinds.BlockWise128x128
        for layout in (problem.a, problem.b)
    )

    def gemm(a: GemmOperand, b: GemmOperand, bias: Tensor | None) -> Tensor:
        codes = a.data.view(e4m3), b.data.view(e4m3).mT
        return functional.scaled_mm(
            *codes, a.scales.mT, a_kind, b.scales.mT, b_kind, bias=bias, output_dtype=dtype
        )

    return gemm


def _mxfp8(problem: GemmProblem) -> Gemm:
    """MXFP8 with swizzled E8M0 scales, on Blackwell."""
    a_type, b_type, e8m0 = problem.a.gemm_dtype, problem.b.gemm_dtype, torch.float8_e8m0fnu

    def gemm(a: GemmOperand, b: GemmOperand, bias: Tensor | None) -> Tensor:
        codes = a.data.view(a_type), b.data.view(b_type).mT
        scales = a.scales.view(e8m0), b.scales.view(e8m0)
        return torch._scaled_mm(*codes, *scales, bias, None, problem.dtype, False)

    return gemm


def _nvfp4(problem: GemmProblem) -> Gemm:
    """NVFP4 with swizzled E4M3 block scales and a tensor scale, on Blackwell."""
    kinds = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
    swizzles = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE]

    def gemm(a: GemmOperand, b: GemmOperand, bias: Tensor | None) -> Tensor:
        codes = a.data.view(torch.float4_e2m1fn_x2), b.data.view(torch.float4_e2m1fn_x2).mT
        a_scales, b_scales = [a.scales, a.tensor_scale], [b.scales, b.tensor_scale]
        return functional.scaled_mm(
            *codes, a_scales, kinds, b_scales, kinds, swizzles, swizzles, bias, problem.dtype
        )

    return gemm


def _scheme(product: Product, dtype: torch.dtype, arch: int) -> Scheme | None:
    """Return the cuBLASLt GEMM for these casts, or None if it has none and Triton must do the work."""
    lhs, rhs = product.lhs, product.rhs
    assert lhs is not None
    assert rhs is not None
    formats, blocks = (lhs.format, rhs.format), (lhs.block, rhs.block)
    if dtype == torch.float64 or "int8" in formats or formats == ("e5m2", "e5m2"):
        return None
    if route_for(product, arch) is Route.BLOCK_SCALED:
        return _nvfp4 if lhs.scale == "e4m3" else None if formats == ("e2m1", "e2m1") else _mxfp8
    if blocks == (None, None):
        return _by_tensor
    if blocks == ((1, -1), (1, -1)):
        return _by_row if dtype == torch.bfloat16 and rhs.format == "e4m3" else None
    has_blocks = formats == ("e4m3", "e4m3") and arch == gpu.HOPPER and gpu.cuda_version() >= (12, 9)
    return _by_128 if has_blocks and (1, 128) in blocks and set(blocks) <= {(1, 128), (128, 128)} else None


def scaled_kernels(product: Product, dtype: torch.dtype, arch: int) -> dict[str, Kernel]:
    scheme = _scheme(product, dtype, arch)
    return {} if scheme is None else {"cuBLASLt": GemmKernel(functools.partial(_plan, scheme))}


def _plan(scheme: Scheme, problem: GemmProblem) -> Gemm:
    """Wrap a scheme with what cuBLASLt leaves to its caller: some biases, and removing the padding."""
    gemm, (a, b, m, n, k, _, dtype, _) = scheme(problem), problem
    rows, cols = a.padded(m, k)[0], b.padded(n, k)[0]
    # cuBLASLt adds only a 16-bit bias, to a result of the same type.
    adds_bias, padded = dtype in _HALVES and cols == n, (rows, cols) != (m, n)

    def run(lhs: GemmOperand, rhs: GemmOperand, bias: Tensor | None) -> Tensor:
        inner_bias = _aligned(bias.to(dtype)) if bias is not None and adds_bias else None
        result = gemm(lhs, rhs, inner_bias)
        if padded:
            result = _trimmed(result, m, n)
        return result if bias is None or adds_bias else result.add_(bias)

    return run


def _aligned(vector: Tensor) -> Tensor:
    """Return a 16-byte aligned vector. A parameter that is a slice of a flat buffer can start anywhere."""
    return vector if vector.is_contiguous() and vector.data_ptr() % 16 == 0 else vector.clone()


def _trimmed(result: Tensor, m: int, n: int) -> Tensor:
    """Remove the padding, without making a view. Dropping only rows copies nothing."""
    if result.shape[1] != n:
        return result[:m, :n].clone(memory_format=torch.contiguous_format)
    return result if len(result) == m else result.resize_(m, n)


def dense_gemm(
    plain: torch.dtype,
    lhs: GemmOperand | Dense,
    rhs: GemmOperand | Dense,
    product: Product,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Multiply unquantised or emulated operands with cuBLAS, and apply their outer scales in float32."""
    operands = [
        readable(operand, product, plain) if isinstance(operand, GemmOperand) else operand
        for operand in (lhs, rhs)
    ]
    common = (
        emulation_dtype(product, plain, gpu.architecture(lhs.device)) if product.lhs or product.rhs else plain
    )
    a, b = (_summed_axis_last(operand).to(common) for operand in operands)
    a_scale, b_scale = (
        operand.outer_scale if isinstance(operand, GemmOperand) else None for operand in operands
    )
    unscaled = a_scale is None and b_scale is None
    if common == torch.float32:
        result = float32_matmul(a, b.T)
    elif common == dtype and unscaled:
        out = a.new_empty((len(a), len(b)))  # autocast leaves `out=` calls alone
        with float32_partial_sums(dtype):
            return torch.mm(a, b.T, out=out) if bias is None else torch.addmm(bias.to(dtype), a, b.T, out=out)
    else:
        with torch.autocast(a.device.type if a.is_cuda else "cpu", enabled=False):
            result = torch.mm(a, b.T, out_dtype=torch.float32)
    if a_scale is not None:
        result *= a_scale.view(-1, 1)[: len(a)]
    if b_scale is not None:
        result *= b_scale.view(-1)[: len(b)]
    return (result if bias is None else result.add_(bias)).to(dtype)


def _summed_axis_last(operand: GemmOperand | Dense) -> Tensor:
    if isinstance(operand, GemmOperand):
        return operand.data[: operand.shape[0], : operand.shape[1]]
    return operand.values if operand.axis == 1 else operand.values.T
