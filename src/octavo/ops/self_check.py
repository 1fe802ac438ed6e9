"""The inputs and comparisons with which ops check a kernel against its reference before its first use."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.operands import FILLED_SLOTS, CastRequest, CastState

_WIDEST_CHECK = 8192  # wider rows all take the kernels' one long path
ROWS = 131
ALIGNED_ROWS = 128  # a GPU has kernels of its own for whole tiles


def check_width(width: int) -> int:
    """Return a small width that is as well aligned as `width`, and so takes the same kernel path."""
    return 128 + math.gcd(width, 128)


def check_matrix(rows: int, cols: int, dtype: torch.dtype, device: torch.device, spread: int = 4) -> Tensor:
    """Return repeatable values whose rows and columns differ in scale, with a corner of zeros."""
    generator = torch.Generator("cpu").manual_seed(rows * cols)
    x = torch.randn(rows, cols, generator=generator, device="cpu", dtype=torch.float32)
    for shape in ((rows, 1), (1, cols)):
        x *= torch.randint(-spread, spread + 1, shape, generator=generator, device="cpu").float().exp2()
    x[:32, :32] = 0
    return x.to(device, dtype)


def check_state(known_scale: float, device: torch.device, steady: bool = False) -> CastState:
    """Return scaling state for a check. With `steady`, the host knows that the scales are set."""
    scales = torch.full((6,), known_scale, dtype=torch.float32, device=device)
    setattr(scales, FILLED_SLOTS, -1 if steady else 0)
    return CastState(scales, torch.zeros_like(scales), torch.tensor([11, 5], device=device), rank=1)


def histories(request: CastRequest, clipping_scale: float) -> list[tuple[float, bool]]:
    """Return the delayed scales to check a cast with, each with whether the host knows that it is set."""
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


def check_row_width(width: int) -> int:
    """Return a width in the same power of two and as well aligned, for kernels that hold a whole row."""
    bound, alignment = min(1 << (width - 1).bit_length(), 2 * _WIDEST_CHECK), math.gcd(width, 32)
    return width if width <= 64 else bound - alignment % 32


def random_like(like: Tensor | None, *shape: int, salt: int = 0) -> Any:
    """Return repeatable values with the type and device of `like`, leaving the user's generator alone."""
    if like is None:
        return None
    generator = torch.Generator("cpu").manual_seed(salt)
    values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    return (values > -0.5 if like.dtype == torch.bool else values * 2).to(like.device, like.dtype)


def require_alike(actual: Tensor | None, expected: Tensor | None, *, outliers: float = 0.0) -> None:
    """Raise unless the tensors agree to rounding.

    A share of `outliers` may differ, since a sum in another order can tip a value to the next code.
    """
    if actual is None or expected is None:
        if actual is not expected:
            raise AssertionError("an output is missing")
        return
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"an output is {actual.dtype} {tuple(actual.shape)}, unlike the reference's")
    step = max(1e-4, 2 * torch.finfo(actual.dtype).eps) if actual.is_floating_point() else 0.0
    actual, expected = actual.float(), expected.float()
    wrong = ~((actual - expected).abs() <= step * (expected.abs() + expected.abs().mean()))
    if wrong.sum() > math.ceil(outliers * wrong.numel()):
        raise AssertionError(f"{int(wrong.sum())} of {wrong.numel()} values differ from the reference")
