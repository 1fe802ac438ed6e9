"""The GEMMs that suit this CPU."""

import functools

import torch

from octavo.core.recipe import Product
from octavo.kernels.common import precision
from octavo.kernels.cpu import tiled_gemm
from octavo.kernels.cpu.dense import matmul
from octavo.kernels.runtime.registry import Kernel


def _in_bf16(product: Product, plain: torch.dtype | None) -> bool:
    return precision.has_bf16_instructions() and precision.gemm_fits_bf16(product, plain)


def kernels(
    product: Product, plain: torch.dtype, dtype: torch.dtype, device: torch.device
) -> dict[str, Kernel]:
    in_bf16: dict[str, Kernel] = (
        {"bf16": functools.partial(matmul, "bf16")} if _in_bf16(product, plain) else {}
    )
    blas: dict[str, Kernel] = {"float32": functools.partial(matmul, "ieee")}
    if tiled_gemm.standing() is None or not (
        product.lhs or product.rhs
    ):  # a baseline keeps PyTorch's own sums
        return in_bf16 | blas
    tiled: dict[str, Kernel] = {"numba": tiled_gemm.tiled_matmul}
    return in_bf16 | (tiled | blas if tiled_gemm.standing() == "first" else blas | tiled)


def describe(product: Product, dtype: torch.dtype | None, device: torch.device) -> tuple[bool, str]:
    if _in_bf16(product, dtype):
        return False, "BF16 instructions on the rounded values"
    if precision.has_bf16_instructions():
        return False, "float32 products, as the values do not fit BF16"
    return False, "float32 products, as this CPU has no BF16 instructions"
