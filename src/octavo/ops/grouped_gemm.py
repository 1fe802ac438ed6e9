"""The ops of a grouped layer. Each finds its kernel among those that a back end offers, and checks it.

A plan is made from one call's arguments, and serves all calls with the same shapes and types.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.kernels.common.grouped import GroupedOperand, Groups, Task
from octavo.kernels.common.operands import CastRequest, round_up
from octavo.kernels.reference import grouped as definition
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import kernels_of, load_backend
from octavo.kernels.runtime.registry import Entry, Kernel
from octavo.ops import self_check

_CHECK_SIZES = (130, 0, 7)


def _planned(key: Hashable, describe: Callable[[], Entry], *arguments: Any) -> Kernel:
    kernel: Any = registry.lookup(key, describe)
    return kernel.plan(*arguments) if hasattr(kernel, "plan") else kernel


def plan_padding(backend: str, x: Tensor, groups: Groups) -> Kernel:
    if groups.multiple == 1:
        return lambda x, _: x
    if x.numel() == 0:
        return lambda x, groups: x.new_zeros((groups.height, x.shape[1]))
    subject = (x.dtype, groups.multiple, _check_width(x.shape[1]))

    def describe() -> Entry:
        check, kernels = (
            functools.partial(_check_pad, *subject, x.device),
            kernels_of(backend, "grouped", "pad"),
        )
        variant = f"{backend}, {subject}"
        return Entry("pad groups", variant, "any size", x.device, kernels, definition.pad_groups, check, True)

    return _planned((plan_padding, backend, subject, x.device), describe, x, groups)


def plan_scaling(backend: str, padded: Tensor, groups: Groups, cast: Cast) -> Kernel:
    if padded.numel() == 0:
        shape = len(groups.sizes), padded.shape[1]
        return lambda padded, *_: (padded.float(), padded.new_ones(shape, dtype=torch.float32))
    device, subject = padded.device, (padded.dtype, groups.multiple, _check_width(padded.shape[1]))

    def describe() -> Entry:
        check = functools.partial(_check_scale, *subject, cast, device)
        kernels, variant = kernels_of(backend, "grouped", "scale", cast), f"{backend}, {subject}, {cast}"
        return Entry(
            "scale groups", variant, "any size", device, kernels, definition.scale_groups, check, True
        )

    return _planned((plan_scaling, backend, subject, cast, device), describe, padded, groups, cast)


def plan_matmul(backend: str, task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> Kernel:
    device = lhs.matrix.device
    if 0 in (task.groups.rows, task.out_features, task.in_features):
        return lambda task, *_: torch.zeros(task.result_shape, dtype=task.dtype, device=device)
    widths = (_check_width(task.out_features), _check_width(task.in_features))
    scaled = (lhs.scales is not None, rhs.scales is not None)
    subject = (task.product, task.rotated, task.plain, task.dtype, task.groups.multiple, widths, scaled)

    def describe() -> Entry:
        fallback = functools.partial(definition.matmul, load_backend(backend).values)
        check = functools.partial(_check_matmul, backend, task, widths, scaled, device)
        fast = ", fast" * task.specs[0].product.fast_accumulate
        variant = f"{backend}, {subject}, {task.specs[0]} by {task.specs[1]}{fast}"
        kernels = kernels_of(backend, "grouped", "matmul", task, device)
        return Entry("grouped product", variant, "any size", device, kernels, fallback, check, False)

    return _planned((plan_matmul, backend, task.specs, subject, device), describe, task, lhs, rhs)


def _check_width(width: int) -> int:
    return self_check.check_width(math.gcd(width, 16))


def _check_groups(multiple: int, device: torch.device) -> Groups:
    return Groups(torch.tensor(_CHECK_SIZES, device=device), sum(_CHECK_SIZES), multiple)


def _check_pad(dtype: torch.dtype, multiple: int, cols: int, device: torch.device, kernel: Kernel) -> None:
    groups = _check_groups(multiple, device)
    x = self_check.check_matrix(groups.rows, cols, dtype, device)
    expected = definition.pad_groups(x, groups)
    self_check.require_close("values", kernel(x, groups), expected, torch.zeros_like(expected))


def _check_scale(
    dtype: torch.dtype, multiple: int, cols: int, cast: Cast, device: torch.device, kernel: Kernel
) -> None:
    groups = _check_groups(multiple, device)
    x = self_check.check_matrix(groups.rows, cols, dtype, device)
    x[40, 70], x[-1, -1], x[:, 3] = math.nan, -math.inf, 0
    arguments = (definition.pad_groups(x, groups), groups, cast)
    for actual, expected in zip(kernel(*arguments), definition.scale_groups(*arguments), strict=True):
        self_check.require_close("scaled values or scales", actual, expected, torch.zeros_like(expected))


def _check_matmul(
    backend: str,
    task: Task,
    widths: tuple[int, int],
    scaled: tuple[bool, bool],
    device: torch.device,
    kernel: Kernel,
) -> None:
    ops, (outs, ins), groups = load_backend(backend), widths, _check_groups(task.groups.multiple, device)
    count, pitch = len(_CHECK_SIZES), round_up(outs, 128)
    task = task._replace(groups=groups, out_features=outs, in_features=ins, pitch=pitch)

    def matrix(rows: int, cols: int) -> Tensor:
        return self_check.check_matrix(rows, cols, torch.float32, device, spread=1)

    x, g = (definition.pad_groups(matrix(groups.rows, cols), groups) for cols in (ins, outs))
    w = torch.nn.functional.pad(matrix(count * outs, ins).view(count, outs, ins), (0, 0, 0, pitch - outs))
    sources = {"forward": (x, w.flatten(0, 1)), "grad_input": (g, w.flatten(0, 1)), "grad_weight": (g, x)}
    operands = []
    for source, spec, has_scales in zip(sources[task.product], task.specs, scaled, strict=True):
        request = CastRequest((spec,), torch.float32, task.plain)
        (operand,), _ = ops.reference_cast(source, request, self_check.check_state(0.0, device))
        scales = matrix(35, source.shape[1])[-count:].abs() if has_scales else None
        operands.append(GroupedOperand(operand, scales))
    exact = task._replace(dtype=torch.float32)
    expected = definition.matmul(ops.values, exact, *operands)
    size = definition.matmul(lambda operand: ops.values(operand).abs(), exact, *operands)
    # Tensor cores add 8-bit GEMMs with about 14 bits.
    allowed = size * 2**-9 + expected.abs() * torch.finfo(task.dtype).eps
    self_check.require_close("sums", kernel(task, *operands).float(), expected, allowed)
