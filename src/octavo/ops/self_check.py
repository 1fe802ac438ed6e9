"""Checks of a kernel against its plain PyTorch reference, on small inputs that reach the edge cases."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec, codes_spec
from octavo.kernels import reference
from octavo.kernels.common.operands import FILLED_SLOTS, CastRequest, CastState, Quantized
from octavo.kernels.runtime.backends import Backend
from octavo.kernels.runtime.registry import Kernel

_ROWS = 131
ALIGNED_ROWS = 128  # a GPU has kernels of its own for whole tiles


def check_width(width: int) -> int:
    """A small width that is as well aligned as `width`, and so takes the same path through a kernel."""
    return 128 + math.gcd(width, 128)


def check_matrix(rows: int, cols: int, dtype: torch.dtype, device: torch.device, spread: int = 4) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(rows * cols)
    x = torch.randn(rows, cols, generator=generator, device="cpu", dtype=torch.float32)
    for shape in ((rows, 1), (1, cols)):
        x *= torch.randint(-spread, spread + 1, shape, generator=generator, device="cpu").float().exp2()
    x[:32, :32] = 0
    return x.to(device, dtype)


def check_state(known_scale: float, device: torch.device, steady: bool = False) -> CastState:
    scales = torch.full((6,), known_scale, dtype=torch.float32, device=device)
    setattr(scales, FILLED_SLOTS, -1 if steady else 0)
    return CastState(scales, torch.zeros_like(scales), torch.tensor([11, 5], device=device), rank=1)


def histories(request: CastRequest, clipping_scale: float) -> list[tuple[float, bool]]:
    """Each known scale to check a cast with, and whether the host knows that it is set."""
    delayed = any(spec.slot is not None for spec in request.specs)
    return [(0.0, False), (clipping_scale, False), (clipping_scale, True)][: 3 if delayed else 1]


def require_close(what: str, actual: Tensor, expected: Tensor, allowed: Tensor) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} have shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    agree = (
        ((actual - expected).abs() <= allowed) | (actual == expected) | (actual.isnan() & expected.isnan())
    )
    if not agree.all():
        raise AssertionError(f"{int((~agree).sum())} of {agree.numel()} {what} differ from the reference")


def check_cast(
    backend: Backend,
    request: CastRequest,
    cols: int,
    source: tuple[int, torch.dtype] | None,
    device: torch.device,
    kernel: Kernel,
) -> None:
    """`source` is the number of matrices that the kernel stacks, and their type."""
    parts, dtype = source or (1, request.source_dtype)
    clean = check_matrix(_ROWS, cols, dtype, device)
    broken = clean.clone()
    broken[40, 70], broken[-1, -1] = math.nan, -math.inf
    aligned = [clean[:ALIGNED_ROWS]] * hasattr(kernel, "plan")
    for given, (known_scale, steady) in itertools.product(
        (clean, broken, *aligned), histories(request, 23.0)
    ):
        state, expected_state = check_state(known_scale, device, steady), check_state(known_scale, device)
        stacked = tuple([part.clone() for part in given.tensor_split(parts)])
        operands, sums = kernel(stacked if parts > 1 else given, request, state)
        x = given.to(request.source_dtype)
        references, expected_sums = backend.reference_cast(x, request, expected_state)
        for operand, fallback in zip(operands, references, strict=True):
            expected = backend.values(fallback)
            # A scale may be applied in another order; a wrong code is off by far more.
            require_close("values", backend.values(operand), expected, expected.abs() * 1e-6)
        assert state.amax is not None
        assert expected_state.amax is not None
        require_close("recorded amaxes", state.amax, expected_state.amax, torch.zeros_like(state.amax))
        if expected_sums is not None:
            allowed = x.float().abs().sum(0) * max(1e-5, torch.finfo(sums.dtype).eps)
            require_close("column sums", sums.float(), expected_sums.float(), allowed)


def check_gemm(
    backend: Backend,
    specs: Sequence[OperandSpec],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None],
    cols: int,
    device: torch.device,
    kernel: Kernel,
) -> None:
    """`dtypes` are those of unquantised operands, of the result and of the bias."""
    plain, dtype, bias_dtype = dtypes
    operands = []
    for spec, rows in zip(specs, (_ROWS, cols), strict=True):
        x = check_matrix(*((rows, 400) if spec.axis == 1 else (400, rows)), torch.float32, device, spread=1)
        operands += backend.reference_cast(
            x, CastRequest((spec,), torch.float32, plain), check_state(0.0, device)
        )[0]
    bias = None if bias_dtype is None else check_matrix(33, cols, bias_dtype, device)[-1].clone()
    a, b = (backend.values(operand).cpu().double() for operand in operands)
    a, b = a[:_ROWS], b[:cols]
    addend = torch.zeros_like(b[:, 0]) if bias is None else bias.cpu().double()
    expected = a @ b.T + addend
    # Tensor cores add 8-bit GEMMs with about 14 bits.
    allowed = (a.abs() @ b.abs().T + addend.abs()) * 2**-9 + (expected.abs() + addend.abs()) * torch.finfo(
        dtype
    ).eps
    result = kernel(*operands, specs[0].product, bias, dtype)
    require_close("sums", result.cpu().double(), expected, allowed)


def check_dequantize(cast: Cast, axis: int, cols: int, device: torch.device, kernel: Kernel) -> None:
    matrix: Quantized = reference.quantize(
        check_matrix(_ROWS, cols, torch.float32, device), codes_spec(cast, axis), check_state(0.0, device)
    )
    expected = reference.dequantize(matrix)
    require_close("values", kernel(matrix), expected, torch.zeros_like(expected))
