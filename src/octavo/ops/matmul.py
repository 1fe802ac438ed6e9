"""The GEMM of two cast operands."""

import functools
import math

import torch
from torch import Tensor

from octavo.core.plan import OperandSpec
from octavo.kernels.common.operands import Operand
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import kernels_of, load_backend
from octavo.kernels.runtime.registry import Entry, dtype_names, size_class, size_name
from octavo.ops import self_check


def matmul(
    backend: str,
    operands: tuple[Operand, Operand],
    specs: tuple[OperandSpec, OperandSpec],
    bias: Tensor | None,
    plain: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """Sum two operands along their axes, in float32: [the first's other axis, the second's other axis]."""
    lhs, rhs = operands
    arguments = (lhs, rhs, specs[0].product, bias, dtype)
    extents = (lhs.shape[1 - lhs.axis], rhs.shape[1 - rhs.axis], lhs.shape[lhs.axis])
    if 0 in extents:
        zeros = torch.zeros(extents[:2], dtype=dtype, device=lhs.device)
        return zeros if bias is None else zeros.add_(bias)
    device, size, dtypes = (
        lhs.device,
        size_class(*extents),
        (plain, dtype, None if bias is None else bias.dtype),
    )

    width = self_check.check_width(math.gcd(extents[1], 16))

    def describe() -> Entry:
        ops, product = load_backend(backend), specs[0].product
        sides = f"{specs[0]} by {specs[1]}{', fast' * product.fast_accumulate}"
        variant = f"{backend}, {dtype_names(*dtypes)}, aligned to {width - 128}, {sides}"
        kernels = kernels_of(backend, "matmul", product, plain, dtype, device)
        check = functools.partial(self_check.check_gemm, ops, specs, dtypes, width, device)
        return Entry("product", variant, size_name(size), device, kernels, ops.reference_gemm, check, False)

    return registry.run((backend, specs, dtypes, device, size, width), describe, *arguments)
