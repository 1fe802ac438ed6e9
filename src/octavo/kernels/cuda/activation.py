"""Triton: bias and activation, both ways. With a GEMM to follow, the cast's kernel computes each tile.

A problem's width is that of the activation's output.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.common import fused
from octavo.kernels.common.fused import Fused, Problem, empty_gradients, halves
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
_TILE = Tile(4, 512, 4)


@triton.jit
def value_and_slope(x: Tensor, PROLOGUE: tl.constexpr) -> tuple[Tensor, Tensor]:
    if PROLOGUE.function == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif PROLOGUE.function == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif PROLOGUE.function == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * share, share + x * tl.exp(x * x * -0.5) * 0.3989422804014327
    elif PROLOGUE.function == "gelu_tanh":
        share = sigmoid(_SLOPE * x * (1 + _CUBIC * x * x))
        value, slope = x * share, share + x * share * (1 - share) * (_SLOPE * (1 + 3 * _CUBIC * x * x))
    else:
        share = sigmoid(x)
        value, slope = x * share, tl.fma(x * share, 1 - share, share)
    return value, slope


@triton.jit
def _activation_input(
    x: Tensor, bias: Tensor, pitch: Tensor, at: tl.tuple, PART: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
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
    top, left, rows, cols = place
    codes, scales = saved
    ROWS: tl.constexpr = tile.shape[0]
    BLOCKS: tl.constexpr = tile.shape[1] // SAVED_BLOCK
    E4M3: tl.constexpr = PROLOGUE.e4m3
    blocks = tile.reshape(ROWS, BLOCKS, SAVED_BLOCK)
    multiplier, stored = block_scales(tl.max(magnitude_bits(blocks), 2), 1.0, PROLOGUE)
    rounded, _ = round_to((blocks * multiplier[:, :, None]).reshape(tile.shape), None, E4M3, PROLOGUE.arch)
    row, height = PART * rows + top + tl.arange(0, ROWS)[:, None], (PART + 1) * rows
    store_rows(codes, rounded, row, left, height, cols, ALIGNED)
    store_rows(scales, stored, row, left // SAVED_BLOCK, height, tl.cdiv(cols, SAVED_BLOCK), ALIGNED)


@triton.jit
def _activated(
    source: tl.tuple, tile: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr, WRITE: tl.constexpr
) -> tl.tuple:
    """f(gate + bias) · (up + bias), or f(x + bias)."""
    place, at = tile
    _, gate, up, bias, pitch, codes, scales = source
    x = _activation_input(gate, bias, pitch, at, 0, ALIGNED)
    if WRITE and codes is not None:
        _save(x, (codes, scales), place, 0, PROLOGUE, ALIGNED)
    y, _ = value_and_slope(x, PROLOGUE)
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
    """`first` and `second` are the saved codes and their scales, or else the inputs themselves."""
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
    """g · f'(x); or g · up · f'(gate) and g · f(gate), which share one read and one exponential."""
    left, at = tile[0][1], tile[1]
    incoming = read_tile(source[0], at[3], at, ALIGNED)
    value, slope = value_and_slope(_saved_input(source, left, at, 0, PROLOGUE, ALIGNED), PROLOGUE)
    if PROLOGUE.gated:
        tiles = incoming * (slope * _saved_input(source, left, at, 1, PROLOGUE, ALIGNED)), incoming * value
    else:
        tiles = (incoming * slope,)  # type: ignore[assignment]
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
        options = {"function": how.function, "gated": how.gated}
        prologue = prologue_for("activation", dtype, problem.device, _activated, **options)
        super().__init__(problem, activation_kernel, prologue)
        rows, cols = problem.shape
        self._new_codes, self._new_scales = [
            allocator((1 + how.gated, rows, width), torch.uint8, problem.device)
            for width in (cols, ceil_div(cols, fused.SAVED_BLOCK))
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
        prologue = prologue_for(
            "activation_gradient", dtype, problem.device, _activation_gradients, **options
        )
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
