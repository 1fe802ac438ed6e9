"""A convolution's GEMM finds its kernel among those that a back end offers, and checks it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.convolution import OPERANDS, Geometry, Task
from octavo.kernels.common.operands import CastRequest, Operand
from octavo.kernels.reference import convolution as definition
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import kernels_of, load_backend, op_module
from octavo.kernels.runtime.registry import Entry, Kernel
from octavo.ops import self_check


def convolution_backend(name: str) -> Any:
    """The module with `adapted` and `describe`."""
    return op_module(name, "convolution")


def convolve(backend: str, task: Task, lhs: Operand, rhs: Operand, bias: Tensor | None) -> Tensor:
    device, geometry = lhs.device, task.geometry
    if 0 in geometry.x or 0 in geometry.g:
        zeros = task.empty_result(device).zero_()
        return zeros if bias is None else zeros.add_(bias[:, None, None])
    channels = tuple(
        [_check_channels(count // geometry.groups) for count in (geometry.x[1], geometry.out_channels)]
    )
    bias_dtype = None if bias is None else bias.dtype
    subject = (task.product, geometry.window, channels, *task[3:], bias_dtype)

    def describe() -> Entry:
        fallback = functools.partial(definition.convolve, load_backend(backend).values)
        sample = task._replace(geometry=_check_geometry(geometry, *channels))
        check = functools.partial(_check, backend, sample, bias_dtype, device)
        fast = ", fast" * task.specs[0].product.fast_accumulate
        variant = f"{backend}, {subject}, {task.specs[0]} by {task.specs[1]}{fast}"
        kernels = kernels_of(backend, "convolution", task, device)
        return Entry("convolution", variant, "any size", device, kernels, fallback, check, False)

    return registry.run((convolve, backend, task.specs, subject, device), describe, task, lhs, rhs, bias)


def _check_channels(count: int) -> int:
    """A small number that takes the same path through a kernel."""
    return count if count <= 32 else 64 + math.gcd(count, 16)


def _check_geometry(geometry: Geometry, in_channels: int, out_channels: int) -> Geometry:
    window, groups = geometry.window, min(geometry.groups, 2)
    height, width = (
        dilation * (size - 1) + stride * extra + 2
        for size, stride, _, dilation, extra in zip(*window, (3, 5), strict=True)
    )
    return Geometry((3, groups * in_channels, height, width), groups * out_channels, groups, window)


def _check(
    backend: str, task: Task, bias_dtype: torch.dtype | None, device: torch.device, kernel: Kernel
) -> None:
    ops, operands = load_backend(backend), []
    for name, spec in zip(OPERANDS[task.product], task.specs, strict=True):
        rows, cols = task.geometry.matrix_shape(name)
        # A self-check's first 32 columns start with zeros, which could be all of a small weight.
        matrix = self_check.check_matrix(rows, cols + 32, torch.float32, device, spread=1)[
            :, 32:
        ].contiguous()
        request = CastRequest((spec,), torch.float32, task.plain)
        operands += ops.reference_cast(matrix, request, self_check.check_state(0.0, device))[0]
    bias = None
    if bias_dtype is not None:
        bias = self_check.check_matrix(33, task.geometry.out_channels, bias_dtype, device)[-1].clone()
    a, b = (tensor.cpu() for tensor in definition.rounded_tensors(ops.values, task, *operands))
    addend = None if bias is None else bias.cpu()
    expected = definition.float32_convolution(task, a, b, addend)
    size = definition.float32_convolution(task, a.abs(), b.abs(), None if addend is None else addend.abs())
    # Tensor cores add 8-bit GEMMs with about 14 bits.
    allowed = size * 2**-9 + expected.abs() * torch.finfo(task.dtype).eps + torch.finfo(task.dtype).tiny
    self_check.require_close("sums", kernel(task, *operands, bias).cpu().float(), expected, allowed)
