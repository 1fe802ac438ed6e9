"""Grouped GEMMs on a CPU: one plain GEMM for each group's rows, without their padding."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.grouped import GroupedGemm, GroupedOperand, Window
from octavo.kernels.common.operands import Dense
from octavo.kernels.cpu import matmul
from octavo.kernels.cpu.dense import as_dense
from octavo.kernels.runtime.registry import Kernel


def kernels(step: str, *subject: Any) -> dict[str, Kernel]:
    """Only the GEMM has kernels. PyTorch already pads and scales the groups at the speed of memory."""
    return _matmul_kernels(*subject) if step == "matmul" else {}


def _matmul_kernels(gemm: GroupedGemm, device: torch.device) -> dict[str, Kernel]:
    plain = matmul.kernels(gemm.specs[0].product, gemm.plain, gemm.dtype, device)
    return {name: functools.partial(_matmul, kernel) for name, kernel in plain.items()}


def _matmul(kernel: Kernel, gemm: GroupedGemm, lhs: GroupedOperand, rhs: GroupedOperand) -> Tensor:
    a, b = as_dense(lhs.matrix), as_dense(rhs.matrix)
    result = torch.empty(gemm.result_shape, dtype=gemm.dtype, device=a.device)
    if gemm.role == "grad_weight":
        result.index_fill_(0, (gemm.groups.sizes == 0).nonzero().view(-1), 0)
    for group, target, left, right in gemm.pieces():
        parts = _part(a, left, lhs.scales, group), _part(b, right, rhs.scales, group)
        result[target] = kernel(*parts, gemm.specs[0].product, None, torch.float32)
    return result


def _part(whole: Dense, window: Window, group_scales: Tensor | None, group: int) -> Dense:
    scale = whole.scale if group_scales is None else group_scales[group]
    if scale is not None and scale.numel() > 1:
        scale = scale.view(-1)[window[0]]
    return replace(whole, values=whole.values[window if whole.axis == 1 else window[::-1]], scale=scale)
