"""Grouped GEMMs: the plain GEMM of each group's rows, without their padding."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.grouped import GroupedOperand, Task, Window
from octavo.kernels.common.operands import Dense
from octavo.kernels.cpu import matmul
from octavo.kernels.cpu.dense import as_dense
from octavo.kernels.runtime.registry import Kernel


def kernels(step: str, *subject: Any) -> dict[str, Kernel]:
    """Padding and scaling are copies and products by a row, which PyTorch does at memory speed."""
    return _matmul_kernels(*subject) if step == "matmul" else {}


def _matmul_kernels(task: Task, device: torch.device) -> dict[str, Kernel]:
    plain = matmul.kernels(task.specs[0].product, task.plain, task.dtype, device)
    return {name: functools.partial(_matmul, kernel) for name, kernel in plain.items()}


def _matmul(kernel: Kernel, task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> Tensor:
    a, b = as_dense(lhs.matrix), as_dense(rhs.matrix)
    result = torch.empty(task.result_shape, dtype=task.dtype, device=a.device)
    if task.product == "grad_weight":
        result.index_fill_(0, (task.groups.sizes == 0).nonzero().view(-1), 0)
    for group, target, left, right in task.pieces():
        parts = _part(a, left, lhs.scales, group), _part(b, right, rhs.scales, group)
        result[target] = kernel(*parts, task.specs[0].product, None, torch.float32)
    return result


def _part(whole: Dense, window: Window, group_scales: Tensor | None, group: int) -> Dense:
    scale = whole.scale if group_scales is None else group_scales[group]
    if scale is not None and scale.numel() > 1:
        scale = scale.view(-1)[window[0]]
    return replace(whole, values=whole.values[window if whole.axis == 1 else window[::-1]], scale=scale)
