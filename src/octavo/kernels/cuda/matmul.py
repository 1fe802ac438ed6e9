"""Lists the GEMM kernels that suit a GPU: cuBLASLt's where it has one, and Triton's."""

import functools

import torch

from octavo.core.recipe import Product
from octavo.kernels.cuda import cublas, gpu, triton_gemm
from octavo.kernels.cuda.layout import WHOLE, Route, emulation_dtype, route_for
from octavo.kernels.runtime.registry import Kernel


def kernels(
    product: Product, plain: torch.dtype, dtype: torch.dtype, device: torch.device
) -> dict[str, Kernel]:
    arch = gpu.architecture(device)
    route = route_for(product, arch)
    if route is Route.SCALED:
        return cublas.scaled_kernels(product, dtype, arch) | triton_gemm.scaled_kernels(product, arch)
    if route is Route.BLOCK_SCALED:
        return cublas.scaled_kernels(product, dtype, arch) | triton_gemm.block_scaled_kernels(arch)
    dense: dict[str, Kernel] = {"cuBLAS": functools.partial(cublas.dense_gemm, plain)}
    if not (product.lhs and product.rhs and emulation_dtype(product, plain, arch) == torch.bfloat16):
        return dense
    # Scales that follow the GEMM cost cuBLAS further passes over the result, and Triton nothing.
    scaled_after = any(
        cast.scale == "e4m3" or (cast.block in WHOLE and cast.scale in ("float32", "pow2"))
        for cast in (product.lhs, product.rhs)
    )
    return triton_gemm.bf16_kernels(plain, arch) | dense if scaled_after else dense


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    arch = gpu.architecture(device)
    route = route_for(product, arch)
    if route is Route.PLAIN:
        return True, "cuBLAS, unquantised"
    if route is Route.BLOCK_SCALED:
        return True, "block-scaled tensor cores"
    if route is Route.SCALED:
        return (
            True,
            "INT8 tensor cores" if product.lhs and product.lhs.format == "int8" else "FP8 tensor cores",
        )
    wider = "BF16" if emulation_dtype(product, dtype, arch) == torch.bfloat16 else "float32"
    if not (product.lhs and product.rhs):
        return False, "unquantised GEMMs, as only one operand is cast"
    return False, f"{wider} GEMMs, as this GPU has no instruction for these casts"
