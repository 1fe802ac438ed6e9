"""Launches a grouped layer's ops: one launch each, however many groups there are."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.plan import OperandSpec, codes_spec
from octavo.kernels.common.grouped import GroupedOperand, Groups, Task
from octavo.kernels.common.operands import Dense, ceil_div, round_up
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.dequantize import readable
from octavo.kernels.cuda.grouped_kernels import (
    GroupedFactor,
    grouped_matmul_kernel,
    pad_groups_kernel,
    scale_groups_kernel,
)
from octavo.kernels.cuda.launch import launch
from octavo.kernels.cuda.layout import PROMOTED_BLOCK, GemmOperand, Layout, Route, emulation_dtype, route_for
from octavo.kernels.cuda.output_spec import output_spec
from octavo.kernels.cuda.triton_gemm import LONGEST_INT32_SUM, Config, configs, micro_configs, promotes
from octavo.kernels.runtime.registry import Kernel

_ROWS, _COLS = 32, 128  # of the kernels that only copy or scale


def kernels(step: str, *subject: Any) -> dict[str, Kernel]:
    if step == "matmul":
        return _matmul_kernels(*subject)
    if step == "pad":
        return {"triton": _pad}
    # NVFP4's rule needs the whole tensor's amax first, which is left to plain PyTorch.
    return {} if subject[0].scale == "e4m3" else {"triton": _scale}


def _pad(x: Tensor, groups: Groups) -> Tensor:
    cols = x.shape[1]
    out = x.new_empty((groups.height, cols))
    arguments = (x, out, groups.sizes, len(groups.sizes), cols, groups.multiple, _ROWS, _COLS)
    launch(pad_groups_kernel, len(out) // _ROWS * ceil_div(cols, _COLS), x.device, *arguments)
    return out


def _scale(x: Tensor, groups: Groups, cast: Cast) -> tuple[Tensor, Tensor]:
    count, (height, cols) = len(groups.sizes), x.shape
    out, scales = (x.new_empty((rows, cols), dtype=torch.float32) for rows in (height, count))
    side = output_spec(codes_spec(cast, 1), Layout(cast), gpu.architecture(x.device))
    arguments = (x, out, scales, groups.sizes, count, height, cols, side, groups.multiple, _ROWS, _COLS)
    programs = count * ceil_div(cols, _COLS)
    launch(scale_groups_kernel, programs, x.device, *arguments, num_warps=8, enable_fp_fusion=False)
    return out, scales


@dataclass(frozen=True)
class _How:
    """What the GEMM is compiled for."""

    product: str
    multiple: int
    rows: int
    cols: int
    step: int
    promote: bool
    precision: str | None
    a_layout: Layout | None
    b_layout: Layout | None
    formats: tuple[str, ...] | None  # for the block-scaled instructions


def _promotes(task: Task, arch: int) -> bool:
    product = task.specs[0].product
    if route_for(product, arch) is not Route.SCALED:
        return False
    # A group's number of rows is not known here, and could overflow an int32 sum.
    unbounded = task.product == "grad_weight" and product.lhs is not None and product.lhs.format == "int8"
    return unbounded or promotes(product, arch)


def _wide_dtype(task: Task, arch: int) -> torch.dtype:
    product = task.specs[0].product
    return emulation_dtype(product, task.plain, arch) if product.lhs or product.rhs else task.plain


def _matmul_kernels(task: Task, device: torch.device) -> dict[str, Kernel]:
    arch = gpu.architecture(device)
    route = route_for(task.specs[0].product, arch)
    if route is Route.MICRO:
        offered = micro_configs(arch)
    elif route is not Route.SCALED and _wide_dtype(task, arch) == torch.float32:
        offered = [Config(64, 64, 8, 2)]
    else:  # a wider tile could span two groups' weights
        offered = [config for config in configs(_promotes(task, arch), arch) if config.cols <= 128]
    return {str(config): functools.partial(_matmul, config) for config in offered}


def _factor(
    operand: GroupedOperand, spec: OperandSpec, task: Task, arch: int
) -> tuple[GroupedFactor, Layout | None]:
    matrix = operand.matrix
    if isinstance(matrix, Dense):
        values = matrix.values.to(_wide_dtype(task, arch))
        values = values if matrix.axis == 1 else values.T
        return GroupedFactor(values, None, None, None, None, *values.shape, *values.stride()), None
    assert isinstance(matrix, GemmOperand)
    matrix = readable(matrix, spec.product, task.plain)
    layout, outer = matrix.layout, matrix.outer_scale
    by_row = layout.outer_scaled and layout.cast.block is not None
    blocks = None if layout.outer_scaled else matrix.scales
    scales = (blocks, None if by_row else outer, outer if by_row else None, operand.scales)
    return GroupedFactor(matrix.typed, *scales, *matrix.shape, *matrix.data.stride()), layout


def _matmul(config: Config, task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> Tensor:
    device, product = lhs.matrix.device, task.specs[0].product
    arch = gpu.architecture(device)
    (a, a_layout), (b, b_layout) = (
        _factor(lhs, task.specs[0], task, arch),
        _factor(rhs, task.specs[1], task, arch),
    )
    # Cast operands are padded with zeros, and a depth that is a multiple of 16 keeps the loads wide.
    depth = round_up(a.summed, 16) if a_layout and b_layout else a.summed
    promote = _promotes(task, arch)
    if a.data.dtype == torch.int8 and depth > LONGEST_INT32_SUM and not promote:
        promote, config = True, configs(True, arch)[0]
    formats = None
    if a_layout and b_layout and route_for(product, arch) is Route.MICRO:
        formats = tuple(
            "e4m3" if side.content == "e4m3" else side.cast.format for side in (a_layout, b_layout)
        )
    precision = "ieee" if a.data.dtype == torch.float32 else None
    tile = (config.rows, config.cols, PROMOTED_BLOCK // a.data.element_size())
    how = _How(task.product, task.groups.multiple, *tile, promote, precision, a_layout, b_layout, formats)
    out = torch.empty(task.result_shape, dtype=task.dtype, device=device)
    count, n = len(task.groups.sizes), out.shape[-1]
    programs = ceil_div(a.rows, config.rows) * ceil_div(n, config.cols)
    launch(
        grouped_matmul_kernel,
        programs * count if task.product == "grad_weight" else programs,
        device,
        *(a, b, out, task.groups.sizes, count, n, depth, task.pitch, how),
        num_warps=config.warps,
        num_stages=config.stages,
        maxnreg=255,  # given no limit, ptxas spills a little to fit more programs
    )
    return out
