"""Triton: bias and activation, both ways. With a GEMM to follow, the cast's kernel computes each tile.

A problem's width is that of the activation's output.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import SAVED_BLOCK, Fused, Problem, empty_gradients, halves
from octavo.kernels.common.operands import CastState, ceil_div
from octavo.kernels.cuda.buffers import allocator
from octavo.kernels.cuda.elements import Tensor, store_inside
from octavo.kernels.cuda.launch import Launcher, launcher, masked_or_not
from octavo.kernels.cuda.output_spec import Tile
from octavo.kernels.cuda.prologues import Prologue, prologue_for, source_tiles
from octavo.kernels.cuda.quantize import fused_cast
from octavo.kernels.cuda.tiles import tile_corner

_TILE = Tile(4, 512, 4)


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def activation_kernel(
    source: tl.tuple,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    PROLOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), tiles_across, TILE.rows, TILE.cols)
    source_tiles(source, (top, left, rows, cols), PROLOGUE, TILE, True)


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def activation_backward_kernel(
    source: tl.tuple,
    grads: tl.tuple,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    PROLOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The gradients have the pitch of the inputs."""
    top, left = tile_corner(tl.program_id(0), tiles_across, TILE.rows, TILE.cols)
    tiles = source_tiles(source, (top, left, rows, cols), PROLOGUE, TILE, False)
    row, col = top + tl.arange(0, tiles[0].shape[0])[:, None], left + tl.arange(0, tiles[0].shape[1])[None, :]
    for part in tl.static_range(len(tiles)):
        values, inside = tiles[part].to(PROLOGUE.dtype), (row < rows) & (col < cols)
        store_inside(grads[part] + row * source[4] + col, values, inside, TILE.aligned)


class _Plan:
    def __init__(self, problem: Problem, kernel: Any, prologue: Prologue) -> None:
        def make(aligned: bool) -> Launcher:
            tile = dataclasses.replace(_TILE, aligned=aligned)
            options = {"num_warps": tile.warps, "maxnreg": 128, "enable_fp_fusion": False}
            return launcher(kernel, problem.device, prologue, tile, **options)

        (rows, cols), self._problem = problem.shape, problem
        self._cast = fused_cast(problem.request, problem.shape, problem.device, prologue)
        self._sizes = rows, cols, ceil_div(cols, _TILE.cols)
        self._programs, columns_fit = ceil_div(rows, _TILE.rows) * self._sizes[2], cols % _TILE.cols == 0
        self._launch = masked_or_not(make, columns_fit and rows % _TILE.rows == 0, columns_fit)


class Forward(_Plan):
    def __init__(self, problem: Problem) -> None:
        how, dtype = problem.options, problem.dtypes[0]
        assert dtype is not None
        prologue = prologue_for("activation", dtype, problem.device, function=how.function, gated=how.gated)
        super().__init__(problem, activation_kernel, prologue)
        rows, cols = problem.shape
        self._new_codes, self._new_scales = [
            allocator((1 + how.gated, rows, width), torch.uint8, problem.device)
            for width in (cols, ceil_div(cols, SAVED_BLOCK))
        ]

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        (x, up, bias), (shape, _, _, how, _, real), cast = tensors, self._problem, self._cast
        y = x.new_empty(shape) if real or cast is None else None
        codes, scales = (self._new_codes(), self._new_scales()) if how.compact else (None, None)
        source = (y, *halves(x, up, how.gated), bias, x.shape[1], codes, scales)
        if cast is not None:
            return Fused((y,), (codes, scales), [cast(source, states[0])])
        self._launch(self._programs, source, *self._sizes)
        return Fused((y,), (codes, scales))


class Backward(_Plan):
    def __init__(self, problem: Problem) -> None:
        (how, packed), dtype = problem.options, problem.dtypes[0]
        assert dtype is not None
        options = {"function": how.function, "gated": how.gated, "packed": packed}
        prologue = prologue_for("activation_gradient", dtype, problem.device, **options)
        super().__init__(problem, activation_backward_kernel, prologue)
        self._pitch = problem.shape[1] * (1 + packed)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> Fused:
        (g, first, second, bias), (how, packed) = tensors, self._problem.options
        if not how.compact:
            first, second = halves(first, second, how.gated)
        source, cast = (g, first, second, bias, self._pitch), self._cast
        if cast is not None and not self._problem.real:
            return Fused(
                (), (), [cast(source, states[0])] if len(states) == 1 else cast.of_two(source, states)
            )
        grad, grad_up = empty_gradients(g, how.gated, packed)
        self._launch(self._programs, source, halves(grad, grad_up, how.gated), *self._sizes)
        return Fused((grad,) if grad_up is None else (grad, grad_up))
