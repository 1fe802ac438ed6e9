"""Finds a fused op's kernel, and checks it against `reference` before its first use."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import op_module
from octavo.kernels.runtime.registry import Entry, Kernel

Check = Callable[[Kernel, Kernel, tuple[Any, ...]], None]

CHECK_ROWS = 19
_WIDEST_CHECK = 8192  # wider rows all take the kernels' one long path
_KERNEL_NAMES = {"cpu": "numba", "cuda": "triton"}


def _function(backend: str, op: str, direction: str) -> Kernel:
    return getattr(op_module(backend, op), direction)


def run(
    name: tuple[str, str], backend: str, main: Tensor, variant: Hashable, check: Check, *arguments: Any
) -> Any:
    """`name` is the op's file and function. `variant` and `main`'s dtype and width settle the kernel.

    `check` gets the kernel, its reference, and the arguments to model a small self-check on.
    """
    if backend == "reference" or main.dtype == torch.float64 or main.numel() == 0:
        return _function("reference", *name)(*arguments)
    device, width = main.device, check_width(main.shape[-1])
    dtypes = tuple([item.dtype if isinstance(item, Tensor) else item is None for item in arguments])

    def describe() -> Entry:
        fallback, kernels = _function("reference", *name), {_KERNEL_NAMES[backend]: _function(backend, *name)}
        types = "/".join(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype is not False)
        text = f"{backend}, {types.replace('True', '-')}, rows like {width}, {variant}"
        return Entry(
            " ".join(name),
            text,
            "any size",
            device,
            kernels,
            fallback,
            lambda kernel: _check(check, kernel, fallback, arguments),
            False,
        )

    return registry.run((name, backend, device, width, dtypes, variant), describe, *arguments)


def _check(check: Check, kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    with torch.no_grad(), torch._C._DisableAutocast():
        check(kernel, fallback, arguments)


def check_width(width: int) -> int:
    """A width in the same power of two and as well aligned, which so takes the same path through a kernel."""
    bound, alignment = min(1 << (width - 1).bit_length(), 2 * _WIDEST_CHECK), math.gcd(width, 32)
    return width if width <= 64 else bound - alignment % 32


def noise(like: Tensor | None, *shape: int, salt: int = 0) -> Any:
    """Repeatable values with the dtype and device of `like`, which leave the user's generator alone."""
    if like is None:
        return None
    generator = torch.Generator("cpu").manual_seed(salt)
    values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
    return (values > -0.5 if like.dtype == torch.bool else values * 2).to(like.device, like.dtype)


def require_alike(actual: Tensor | None, expected: Tensor | None, *, outliers: float = 0.0) -> None:
    """Equal to rounding, but for a share of `outliers`: sums in another order can tip a code."""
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


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
