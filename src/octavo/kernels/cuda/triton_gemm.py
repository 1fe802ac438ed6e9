"""Launches the Triton GEMMs."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.recipe import Product
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.gemm_plan import Gemm, GemmKernel, GemmProblem
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.layout import PROMOTED_BLOCK, WHOLE, GemmOperand
from octavo.kernels.cuda.matmul_kernels import Factor, micro_matmul_kernel, scaled_matmul_kernel
from octavo.kernels.runtime.registry import Kernel

LONGEST_INT32_SUM = 2**31 // 127**2


class Config(NamedTuple):
    rows: int
    cols: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.cols}, {self.warps} warps, {self.stages} stages"


def promotes(product: Product, arch: int) -> bool:
    """Block scales need it, and so do FP8 sums before Blackwell, which tensor cores keep in fewer bits."""
    casts = [cast for cast in (product.lhs, product.rhs) if cast]
    if any(cast.block not in WHOLE for cast in casts):
        return True
    return casts[0].format != "int8" and arch < gpu.BLACKWELL and not product.fast_accumulate


def configs(promote: bool, arch: int) -> list[Config]:
    """Promotion keeps two sums in registers. Ada and sm_120 have 99 KiB of shared memory, the others 227."""
    if arch not in (gpu.HOPPER, gpu.BLACKWELL) or (promote and arch == gpu.BLACKWELL):
        return (
            [Config(64, 128, 8, 3), Config(64, 64, 4, 4)]
            if promote
            else [Config(128, 128, 8, 3), Config(64, 128, 4, 3)]
        )
    if promote:
        return [Config(128, 128, 8, 4), Config(64, 128, 4, 4)]
    return [Config(128, 256, 8, 3), Config(128, 128, 8, 4), Config(64, 128, 4, 4)]


def scaled_kernels(product: Product, arch: int) -> dict[str, Kernel]:
    promote = promotes(product, arch)
    return {
        str(config): GemmKernel(functools.partial(_scaled, config, promote))
        for config in configs(promote, arch)
    }


def bf16_kernels(plain: torch.dtype, arch: int) -> dict[str, Kernel]:
    return {
        str(config): GemmKernel(functools.partial(_scaled, config, False), plain)
        for config in configs(False, arch)
    }


def micro_configs(arch: int) -> list[Config]:
    if arch == gpu.BLACKWELL:
        return [Config(128, 128, 4, 4), Config(128, 128, 8, 3)]
    return [Config(128, 128, 8, 2)]


def micro_kernels(arch: int) -> dict[str, Kernel]:
    return {str(config): GemmKernel(functools.partial(_micro, config)) for config in micro_configs(arch)}


def _factor(operand: GemmOperand) -> Factor:
    return Factor(operand.typed, None if operand.layout.outer_scaled else operand.scales, operand.outer_scale)


def _plan(kernel: object, config: Config, problem: GemmProblem, *constants: object) -> Gemm:
    a_layout, b_layout, m, n, k, _, dtype, device = problem
    options = {"num_warps": config.warps, "num_stages": config.stages}
    launch = launcher(kernel, device, a_layout, b_layout, *constants, **options)
    tiles = ceil_div(m, config.rows) * ceil_div(n, config.cols)

    def gemm(a: GemmOperand, b: GemmOperand, bias: Tensor | None) -> Tensor:
        out = torch.empty((m, n), dtype=dtype, device=device)
        launch(tiles, _factor(a), _factor(b), out, None if bias is None else bias.contiguous(), m, n, k)
        return out

    return gemm


def _scaled(config: Config, promote: bool, problem: GemmProblem) -> Gemm:
    if problem.a.gemm_dtype == torch.int8 and problem.k > LONGEST_INT32_SUM and not promote:
        promote, config = True, configs(True, gpu.architecture(problem.device))[0]
    step = PROMOTED_BLOCK // problem.a.gemm_dtype.itemsize
    return _plan(scaled_matmul_kernel, config, problem, promote, config.rows, config.cols, step)


def _micro(config: Config, problem: GemmProblem) -> Gemm:
    formats = (
        "e4m3" if layout.content == "e4m3" else layout.cast.format for layout in (problem.a, problem.b)
    )
    return _plan(micro_matmul_kernel, config, problem, *formats)
