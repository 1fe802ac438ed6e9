"""Triton kernels for y = f(x + bias) and y = f(gate + bias) · (up + bias), and for their gradients.

All matrices are [rows, cols], where cols is the width of y. The arithmetic is float32, and each result is
rounded once to the output's type. The work is bound by memory. So if a GEMM follows, the cast's kernel runs
these functions as its prologue, and neither y nor its gradient has to reach memory unquantised.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.common import fused
from octavo.kernels.common.fused import FusedProblem, FusedResult, empty_gradients, halves
from octavo.kernels.common.operands import CastState, ceil_div
from octavo.kernels.cuda.elements import (
    Tensor,
    decode_e4m3,
    load_inside,
    magnitude_bits,
    round_to,
    sigmoid,
    store_inside,
    store_rows,
)
from octavo.kernels.cuda.launch import Launcher, launcher, masked_or_not
from octavo.kernels.cuda.output_spec import Tile
from octavo.kernels.cuda.prologues import Prologue, prologue_for, read_tile, source_tiles
from octavo.kernels.cuda.quantize import fused_cast
from octavo.kernels.cuda.scales import block_scales, scale_values
from octavo.kernels.cuda.tiles import tile_corner
from octavo.kernels.runtime.torch_internals import allocator

SAVED_BLOCK = tl.constexpr(fused.SAVED_BLOCK)
_SLOPE, _CUBIC = tl.constexpr(fused.GELU_TANH_SLOPE), tl.constexpr(fused.GELU_TANH_CUBIC)
# With no transpose to make, long rows give the widest runs of memory.
_TILE = Tile(4, 512, 4)


@triton.jit
def value_and_derivative(x: Tensor, PROLOGUE: tl.constexpr) -> tuple[Tensor, Tensor]:
    """Return f(x) and f'(x). The compiler drops whichever is unused."""
    if PROLOGUE.function == "relu":
        value, derivative = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif PROLOGUE.function == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, derivative = positive * positive, 2 * positive
    elif PROLOGUE.function == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, derivative = x * cdf, cdf + x * tl.exp(x * x * -0.5) * 0.3989422804014327
    elif PROLOGUE.function == "gelu_tanh":
        # Constants go on the right, as Triton 3.9's interpreter takes `constant * tensor` for a constant.
        cdf = sigmoid(x * _SLOPE * (1 + x * _CUBIC * x))
        value, derivative = x * cdf, cdf + x * cdf * (1 - cdf) * ((1 + x * (3 * _CUBIC) * x) * _SLOPE)
    else:
        cdf = sigmoid(x)
        value, derivative = x * cdf, tl.fma(x * cdf, 1 - cdf, cdf)
    return value, derivative


@triton.jit
def _activation_input(
    x: Tensor, bias: Tensor, pitch: Tensor, at: tl.tuple, PART: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
    """Load a tile of the gate (part 0) or of `up` (part 1) in float32, and add its part of the bias."""
    _, col, _, cols = at
    values = read_tile(x, pitch, at, ALIGNED)
    if bias is not None:
        values += load_inside(bias + PART * cols + col, col < cols, ALIGNED).to(tl.float32)
    return values


@triton.jit
def _save(
    tile: Tensor,
    saved: tl.tuple,
    place: tl.tuple,
    PART: tl.constexpr,
    PROLOGUE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Store a tile of an input for backward, as E4M3 codes with an E8M0 scale for each 64 of a row."""
    top, left, rows, cols = place
    codes, scales = saved
    ROWS: tl.constexpr = tile.shape[0]
    BLOCKS: tl.constexpr = tile.shape[1] // SAVED_BLOCK
    E4M3: tl.constexpr = PROLOGUE.e4m3
    blocks = tile.reshape(ROWS, BLOCKS, SAVED_BLOCK)
    multiplier, stored = block_scales(tl.max(magnitude_bits(blocks), 2), 1.0, PROLOGUE)
    rounded, _ = round_to((blocks * multiplier[:, :, None]).reshape(tile.shape), None, E4M3, PROLOGUE.arch)
    # The codes of `up` lie below those of the gate.
    row, height = PART * rows + top + tl.arange(0, ROWS)[:, None], (PART + 1) * rows
    store_rows(codes, rounded, row, left, height, cols, ALIGNED)
    store_rows(scales, stored, row, left // SAVED_BLOCK, height, tl.cdiv(cols, SAVED_BLOCK), ALIGNED)


@triton.jit
def _activated(
    source: tl.tuple, tile: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr, WRITE: tl.constexpr
) -> tl.tuple:
    """The forward prologue: f(gate + bias) · (up + bias), or f(x + bias).

    With `WRITE` it also saves its inputs, while they are in registers anyway.
    """
    place, at = tile
    _, gate, up, bias, pitch, codes, scales = source
    x = _activation_input(gate, bias, pitch, at, 0, ALIGNED)
    if WRITE and codes is not None:
        _save(x, (codes, scales), place, 0, PROLOGUE, ALIGNED)
    y, _ = value_and_derivative(x, PROLOGUE)
    if PROLOGUE.gated:
        x = _activation_input(up, bias, pitch, at, 1, ALIGNED)
        if WRITE and codes is not None:
            _save(x, (codes, scales), place, 1, PROLOGUE, ALIGNED)
        y *= x
    return (y,)


@triton.jit
def _saved_input(
    source: tl.tuple,
    left: Tensor,
    at: tl.tuple,
    PART: tl.constexpr,
    PROLOGUE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Tensor:
    """Load a tile of a saved input. `first` and `second` are its codes and scales, or else the inputs."""
    _, first, second, bias, pitch = source
    row, col, rows, cols = at
    if first.dtype.element_ty == tl.uint8:
        BLOCKS: tl.constexpr = col.shape[1] // SAVED_BLOCK
        saved_row, blocks = PART * rows + row, tl.cdiv(cols, SAVED_BLOCK)
        block = left // SAVED_BLOCK + tl.arange(0, BLOCKS)[None, :]
        stored = load_inside(second + saved_row * blocks + block, (row < rows) & (block < blocks), ALIGNED)
        codes = load_inside(first + saved_row * cols + col, (row < rows) & (col < cols), ALIGNED)
        values = decode_e4m3(codes, PROLOGUE).reshape(row.shape[0], BLOCKS, SAVED_BLOCK)
        values = (values * scale_values(stored, PROLOGUE)[:, :, None]).reshape(codes.shape)
    else:
        values = _activation_input(second if PART else first, bias, pitch, at, PART, ALIGNED)
    return values


@triton.jit
def _activation_gradients(
    source: tl.tuple, tile: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr, WRITE: tl.constexpr
) -> tl.tuple:
    """The backward prologue: g · f'(x), or else g · up · f'(gate) and g · f(gate).

    The two gradients of a gated activation share one read and one exponential.
    """
    left, at = tile[0][1], tile[1]
    grad_y = read_tile(source[0], at[3], at, ALIGNED)
    value, derivative = value_and_derivative(_saved_input(source, left, at, 0, PROLOGUE, ALIGNED), PROLOGUE)
    if PROLOGUE.gated:
        tiles = grad_y * (derivative * _saved_input(source, left, at, 1, PROLOGUE, ALIGNED)), grad_y * value
    else:
        tiles = (grad_y * derivative,)  # type: ignore[assignment]
    return tiles


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def activation_kernel(
    source: tl.tuple,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    PROLOGUE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write y when no cast follows. A program computes one tile."""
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
    """Write the inputs' gradients when no cast follows. They have the row pitch of the inputs."""
    top, left = tile_corner(tl.program_id(0), tiles_across, TILE.rows, TILE.cols)
    tiles = source_tiles(source, (top, left, rows, cols), PROLOGUE, TILE, False)
    row, col = top + tl.arange(0, tiles[0].shape[0])[:, None], left + tl.arange(0, tiles[0].shape[1])[None, :]
    for part in tl.static_range(len(tiles)):
        values, inside = tiles[part].to(PROLOGUE.dtype), (row < rows) & (col < cols)
        store_inside(grads[part] + row * source[4] + col, values, inside, TILE.aligned)


class _Plan:
    """The cast that runs the prologue, if there is one, and the launch for when there is none."""

    def __init__(self, problem: FusedProblem, kernel: Any, prologue: Prologue) -> None:
        def make(aligned: bool) -> Launcher:
            tile = dataclasses.replace(_TILE, aligned=aligned)
            # Contracting multiplies and adds would round differently here than in the cast's kernel.
            options = {"num_warps": tile.warps, "maxnreg": 128, "enable_fp_fusion": False}
            return launcher(kernel, problem.device, prologue, tile, **options)

        (rows, cols), self._problem = problem.shape, problem
        self._cast = fused_cast(problem.request, problem.shape, problem.device, prologue)
        self._sizes = rows, cols, ceil_div(cols, _TILE.cols)
        self._programs, columns_fit = ceil_div(rows, _TILE.rows) * self._sizes[2], cols % _TILE.cols == 0
        self._launch = masked_or_not(make, columns_fit and rows % _TILE.rows == 0, columns_fit)


class Forward(_Plan):
    def __init__(self, problem: FusedProblem) -> None:
        kind, dtype = problem.options, problem.dtypes[0]
        assert dtype is not None
        options = {"function": kind.function, "gated": kind.gated}
        prologue = prologue_for("activation", dtype, problem.device, _activated, **options)
        super().__init__(problem, activation_kernel, prologue)
        rows, cols = problem.shape
        self._new_codes, self._new_scales = [
            allocator((1 + kind.gated, rows, width), torch.uint8, problem.device)
            for width in (cols, ceil_div(cols, fused.SAVED_BLOCK))
        ]

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        (x, up, bias), (shape, _, _, kind, _, materialize), cast = tensors, self._problem, self._cast
        y = x.new_empty(shape) if materialize or cast is None else None
        codes, scales = (self._new_codes(), self._new_scales()) if kind.save_fp8 else (None, None)
        source = (y, *halves(x, up, kind.gated), bias, x.shape[1], codes, scales)
        if cast is not None:
            return FusedResult((y,), (codes, scales), [cast(source, states[0])])
        self._launch(self._programs, source, *self._sizes)
        return FusedResult((y,), (codes, scales))


class Backward(_Plan):
    def __init__(self, problem: FusedProblem) -> None:
        (kind, packed), dtype = problem.options, problem.dtypes[0]
        assert dtype is not None
        options = {"function": kind.function, "gated": kind.gated, "packed": packed}
        prologue = prologue_for(
            "activation_gradient", dtype, problem.device, _activation_gradients, **options
        )
        super().__init__(problem, activation_backward_kernel, prologue)
        self._pitch = problem.shape[1] * (1 + packed)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        (g, first, second, bias), (kind, packed) = tensors, self._problem.options
        if not kind.save_fp8:
            first, second = halves(first, second, kind.gated)
        source, cast = (g, first, second, bias, self._pitch), self._cast
        if cast is not None and not self._problem.materialize:
            return FusedResult(
                (), (), [cast(source, states[0])] if len(states) == 1 else cast.cast_pair(source, states)
            )
        grad, grad_up = empty_gradients(g, kind.gated, packed)
        self._launch(self._programs, source, halves(grad, grad_up, kind.gated), *self._sizes)
        return FusedResult((grad,) if grad_up is None else (grad, grad_up))
