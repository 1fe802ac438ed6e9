"""The ops. Each finds its kernel among those that a back end offers."""

import functools
import math

import torch
from torch import Tensor

from octavo.core.plan import Use
from octavo.kernels import probes, reference, selection
from octavo.kernels.dispatch import load_backend
from octavo.kernels.operands import CastRequest, CastResult, CastState, Operand, Quantized
from octavo.kernels.selection import Site


def cast(backend: str, x: Tensor, request: CastRequest, state: CastState) -> CastResult:
    """The contiguous matrix `x` for each use, in the form that the back end multiplies fastest."""
    if x.numel() == 0 or not request.uses:
        return load_backend(backend).cast_twin(x, request, state)
    device, size, width = x.device, _size_class(*x.shape), probes.probe_width(x.shape[1])

    def describe() -> Site:
        ops = load_backend(backend)
        uses = " and ".join(f"{use} for {use.product}" for use in request.uses)
        variant = f"{backend}, {_names(*request[1:])}, aligned to {width - 128}, {uses}"
        check = functools.partial(probes.check_cast, ops, request, width, device)
        return Site(
            "cast",
            variant,
            _size_name(size),
            device,
            ops.cast_kernels(request, device),
            ops.cast_twin,
            check,
            True,
        )

    return selection.run((backend, request, device, size, width), describe, x, request, state)


def matmul(
    backend: str,
    operands: tuple[Operand, Operand],
    uses: tuple[Use, Use],
    bias: Tensor | None,
    plain: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    """Sum two operands along their axes, in float32: [the first's other axis, the second's other axis]."""
    lhs, rhs = operands
    arguments = (lhs, rhs, uses[0].product, bias, dtype)
    extents = (lhs.shape[1 - lhs.axis], rhs.shape[1 - rhs.axis], lhs.shape[lhs.axis])
    if 0 in extents:
        zeros = torch.zeros(extents[:2], dtype=dtype, device=lhs.device)
        return zeros if bias is None else zeros.add_(bias)
    device, size, dtypes = (
        lhs.device,
        _size_class(*extents),
        (plain, dtype, None if bias is None else bias.dtype),
    )

    width = probes.probe_width(math.gcd(extents[1], 16))

    def describe() -> Site:
        ops, product = load_backend(backend), uses[0].product
        sides = f"{uses[0]} by {uses[1]}{', fast' * product.fast_accumulate}"
        variant = f"{backend}, {_names(*dtypes)}, aligned to {width - 128}, {sides}"
        kernels = ops.product_kernels(product, plain, dtype, device)
        check = functools.partial(probes.check_product, ops, uses, dtypes, width, device)
        return Site("product", variant, _size_name(size), device, kernels, ops.product_twin, check, False)

    return selection.run((backend, uses, dtypes, device, size, width), describe, *arguments)


def dequantize(backend: str, matrix: Quantized) -> Tensor:
    if 0 in matrix.shape:
        return reference.dequantize(matrix)
    device, width = matrix.device, probes.probe_width(matrix.shape[1])

    def describe() -> Site:
        variant = f"{backend}, aligned to {width - 128}, {matrix.cast} along {matrix.axis}"
        check = functools.partial(probes.check_dequantize, matrix.cast, matrix.axis, width, device)
        kernels = load_backend(backend).dequantize_kernels(device)
        return Site("dequantize", variant, "any size", device, kernels, reference.dequantize, check, True)

    return selection.run((backend, matrix.cast, matrix.axis, device, width), describe, matrix)


def _size_class(*extents: int) -> tuple[int, ...]:
    """Sizes up to the same power of two share a choice, so a changing token count needs no new one."""
    return tuple([(extent - 1).bit_length() for extent in extents])


def _size_name(size_class: tuple[int, ...]) -> str:
    return "up to " + "x".join(str(2**bits) for bits in size_class)


def _names(*dtypes: object) -> str:
    return "/".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
