"""Launches a grouped layer's ops: one launch each, however many groups there are."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec, codes_spec
from octavo.kernels.common.grouped import GroupedOperand, Groups, Task
from octavo.kernels.common.operands import Dense, ceil_div, round_up
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.dequantize import widened, widening
from octavo.kernels.cuda.grouped_kernels import (
    GroupedFactor,
    grouped_matmul_kernel,
    pad_groups_kernel,
    scale_groups_kernel,
)
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.layout import PROMOTED_BLOCK, GemmOperand, Layout, Route, emulation_dtype, route_for
from octavo.kernels.cuda.output_spec import output_spec
from octavo.kernels.cuda.triton_gemm import LONGEST_INT32_SUM, Config, configs, micro_configs, promotes
from octavo.kernels.runtime.registry import Kernel

_ROWS, _COLS = 32, 128  # of the kernels that only copy or scale


@dataclass(frozen=True)
class _Kernel:
    plan: Callable[..., Kernel]  # from one call's arguments, of which it keeps only shapes and types

    def __call__(self, *arguments: Any) -> Any:
        return self.plan(*arguments)(*arguments)


def kernels(step: str, *subject: Any) -> dict[str, Kernel]:
    if step == "matmul":
        return _matmul_kernels(*subject)
    if step == "pad":
        return {"triton": _Kernel(_plan_padding)}
    # NVFP4's rule needs the whole tensor's amax first, which is left to plain PyTorch.
    return {} if subject[0].scale == "e4m3" else {"triton": _Kernel(_plan_scaling)}


def _plan_padding(x: Tensor, groups: Groups) -> Kernel:
    count, height, cols = len(groups.sizes), groups.height, x.shape[1]
    launch = launcher(pad_groups_kernel, x.device, groups.multiple, _ROWS, _COLS)
    programs = height // _ROWS * ceil_div(cols, _COLS)

    def pad(x: Tensor, groups: Groups) -> Tensor:
        launch(programs, x, out := x.new_empty((height, cols)), groups.sizes, count, cols)
        return out

    return pad


def _plan_scaling(x: Tensor, groups: Groups, cast: Cast) -> Kernel:
    count, (height, cols) = len(groups.sizes), x.shape
    spec = output_spec(codes_spec(cast, 1), Layout(cast), gpu.architecture(x.device))
    constants, programs = (spec, groups.multiple, _ROWS, _COLS), count * ceil_div(cols, _COLS)
    launch = launcher(scale_groups_kernel, x.device, *constants, num_warps=8, enable_fp_fusion=False)

    def scale(x: Tensor, groups: Groups, _: Cast) -> tuple[Tensor, Tensor]:
        out = x.new_empty((height, cols), dtype=torch.float32)
        scales = x.new_empty((count, cols), dtype=torch.float32)
        launch(programs, x, out, scales, groups.sizes, count, height, cols)
        return out, scales

    return scale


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
    return {str(config): _Kernel(functools.partial(_plan_matmul, config)) for config in offered}


class _Reader:
    """Gives an operand as the GEMM's kernel takes it."""

    def __init__(self, operand: GroupedOperand, spec: OperandSpec, task: Task, arch: int) -> None:
        matrix, self.layout = operand.matrix, None
        if isinstance(matrix, Dense):
            self.dtype = _wide_dtype(task, arch)
            self.rows, self.summed = matrix.values.shape[:: 1 if matrix.axis == 1 else -1]
            return
        assert isinstance(matrix, GemmOperand)
        self._wider = widening(matrix.layout, spec.product, task.plain, matrix.device)
        self.layout = layout = self._wider or matrix.layout
        self.dtype, (self.rows, self.summed) = layout.gemm_dtype, matrix.shape
        self._outer_scaled, self._by_row = layout.outer_scaled, layout.cast.block is not None

    def __call__(self, operand: GroupedOperand) -> GroupedFactor:
        matrix: Any = operand.matrix
        scales: tuple[Tensor | None, ...] = (None,) * 4
        if self.layout is None:
            data = matrix.values.to(self.dtype)
            data = data if matrix.axis == 1 else data.T
        else:
            data, own, whole, _, _ = widened(matrix, self._wider) if self._wider else matrix
            data, scales = data.view(self.dtype), (own, whole, None, operand.scales)
            if self._outer_scaled:
                scales = (None, *((None, own) if self._by_row else (own, None)), operand.scales)
        return GroupedFactor._make((data, *scales, self.rows, self.summed, *data.stride()))


def _plan_matmul(config: Config, task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> Kernel:
    device, product = lhs.matrix.device, task.specs[0].product
    arch = gpu.architecture(device)
    a, b = _Reader(lhs, task.specs[0], task, arch), _Reader(rhs, task.specs[1], task, arch)
    a_layout, b_layout = a.layout, b.layout
    # Cast operands are padded with zeros, and a depth that is a multiple of 16 keeps the loads wide.
    depth = round_up(a.summed, 16) if a_layout and b_layout else a.summed
    promote = _promotes(task, arch)
    if a.dtype == torch.int8 and depth > LONGEST_INT32_SUM and not promote:
        promote, config = True, configs(True, arch)[0]
    formats = None
    if a_layout and b_layout and route_for(product, arch) is Route.MICRO:
        formats = tuple(
            "e4m3" if side.content == "e4m3" else side.cast.format for side in (a_layout, b_layout)
        )
    precision = "ieee" if a.dtype == torch.float32 else None
    tile = (config.rows, config.cols, PROMOTED_BLOCK // a.dtype.itemsize)
    how = _How(task.product, task.groups.multiple, *tile, promote, precision, a_layout, b_layout, formats)
    # Given no limit on registers, ptxas spills a little to fit more programs.
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": 255}
    launch, shape = launcher(grouped_matmul_kernel, device, how, **options), task.result_shape
    count, n = len(task.groups.sizes), shape[-1]
    tiles = ceil_div(a.rows, config.rows) * ceil_div(n, config.cols)
    programs = tiles * count if task.product == "grad_weight" else tiles

    def matmul(task: Task, lhs: GroupedOperand, rhs: GroupedOperand) -> Tensor:
        out = torch.empty(shape, dtype=task.dtype, device=device)
        launch(programs, a(lhs), b(rhs), out, task.groups.sizes, count, n, depth, task.pitch)
        return out

    return matmul
