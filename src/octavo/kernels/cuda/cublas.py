"""The GEMMs that PyTorch reaches in cuBLAS and cuBLASLt."""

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
from octavo.kernels.cuda.layout import GemmOperand, Route, emulation_dtype, route_for
from octavo.kernels.runtime.registry import Kernel

Scheme = Callable[[GemmOperand, GemmOperand, Tensor | None, torch.dtype, bool], Tensor]
_HALVES = (torch.bfloat16, torch.float16)


def _by_tensor(a: GemmOperand, b: GemmOperand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    assert a.scales is not None
    assert b.scales is not None
    return torch._scaled_mm(a.typed, b.typed.T, a.scales, b.scales, bias, None, dtype, fast)


def _by_row(a: GemmOperand, b: GemmOperand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    assert a.scales is not None
    assert b.scales is not None
    return torch._scaled_mm(a.typed, b.typed.T, a.scales, b.scales.view(1, -1), bias, None, dtype, fast)


def _by_128(a: GemmOperand, b: GemmOperand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    assert a.scales is not None
    assert b.scales is not None
    kinds = functional.ScalingType
    a_kind, b_kind = (
        kinds.BlockWise1x128 if side.layout.rows_per_scale == 1 else kinds.BlockWise128x128 for side in (a, b)
    )
    return functional.scaled_mm(
        a.typed, b.typed.T, a.scales.T, a_kind, b.scales.T, b_kind, bias=bias, output_dtype=dtype
    )


def _mxfp8(a: GemmOperand, b: GemmOperand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    a_scales, b_scales = (
        side.scales.view(torch.float8_e8m0fnu) for side in (a, b) if side.scales is not None
    )
    return torch._scaled_mm(a.typed, b.typed.T, a_scales, b_scales, bias, None, dtype, False)


def _nvfp4(a: GemmOperand, b: GemmOperand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    kinds = [functional.ScalingType.BlockWise1x16, functional.ScalingType.TensorWise]
    swizzles = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE]
    a_codes, b_codes = (side.data.view(torch.float4_e2m1fn_x2) for side in (a, b))
    a_scales, b_scales = ([part for part in side.parts[1:] if part is not None] for side in (a, b))
    return functional.scaled_mm(
        a_codes, b_codes.T, a_scales, kinds, b_scales, kinds, swizzles, swizzles, bias, dtype
    )


def _scheme(product: Product, dtype: torch.dtype, arch: int) -> Scheme | None:
    lhs, rhs = product.lhs, product.rhs
    assert lhs is not None
    assert rhs is not None
    formats, blocks = (lhs.format, rhs.format), (lhs.block, rhs.block)
    if dtype == torch.float64 or "int8" in formats or formats == ("e5m2", "e5m2"):
        return None
    if route_for(product, arch) is Route.MICRO:
        return _nvfp4 if lhs.scale == "e4m3" else None if formats == ("e2m1", "e2m1") else _mxfp8
    if blocks == (None, None):
        return _by_tensor
    if blocks == ((1, -1), (1, -1)):
        return _by_row if dtype == torch.bfloat16 and rhs.format == "e4m3" else None
    has_blocks = formats == ("e4m3", "e4m3") and arch == gpu.HOPPER and gpu.cuda_version() >= (12, 9)
    return _by_128 if has_blocks and (1, 128) in blocks and set(blocks) <= {(1, 128), (128, 128)} else None


def scaled_kernels(product: Product, dtype: torch.dtype, arch: int) -> dict[str, Kernel]:
    scheme = _scheme(product, dtype, arch)
    return {} if scheme is None else {"cuBLASLt": functools.partial(_scaled, scheme)}


def _scaled(
    scheme: Scheme,
    lhs: GemmOperand,
    rhs: GemmOperand,
    product: Product,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    a, b = readable(lhs, product, None), readable(rhs, product, None)
    m, n = a.shape[0], b.shape[0]
    # cuBLASLt adds only a 16-bit bias, to a result of the same type.
    inner_bias = (
        _aligned(bias.to(dtype)) if bias is not None and dtype in _HALVES and n == len(b.data) else None
    )
    result = _trimmed(scheme(a, b, inner_bias, dtype, product.fast_accumulate), m, n)
    return result.add_(bias) if bias is not None and inner_bias is None else result


def _aligned(vector: Tensor) -> Tensor:
    """A parameter that is a slice of a flat buffer can start anywhere."""
    return vector if vector.is_contiguous() and vector.data_ptr() % 16 == 0 else vector.clone()


def _trimmed(result: Tensor, m: int, n: int) -> Tensor:
    """Without the padding, and not as a view. Dropping rows copies nothing."""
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
    """Unquantised operands and emulated ones, with float32 sums."""
    sides = [readable(side, product, plain) if isinstance(side, GemmOperand) else side for side in (lhs, rhs)]
    common = (
        emulation_dtype(product, plain, gpu.architecture(lhs.device)) if product.lhs or product.rhs else plain
    )
    a, b = (_summed_axis_last(side).to(common) for side in sides)
    a_scale, b_scale = (side.outer_scale if isinstance(side, GemmOperand) else None for side in sides)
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


def _summed_axis_last(side: GemmOperand | Dense) -> Tensor:
    if isinstance(side, GemmOperand):
        return side.data[: side.shape[0], : side.shape[1]]
    return side.values if side.axis == 1 else side.values.T
