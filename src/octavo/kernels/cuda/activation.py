"""Triton: bias and activation. With a layer to feed, the cast's kernel computes it, tile by tile."""

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import (
    Activated,
    Activation,
    ConsumerCast,
    empty_gradients,
    empty_saved_inputs,
    halves,
)
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda.elements import Tensor, decode
from octavo.kernels.cuda.launch import launch
from octavo.kernels.cuda.prologues import SAVED_BLOCK, activation_input, source_tile, value_and_slope
from octavo.kernels.cuda.quantize import fused_cast
from octavo.kernels.cuda.rows import prologue_for
from octavo.kernels.cuda.scales import scale_values
from octavo.kernels.cuda.tiles import tile_corner

_ROWS, _COLS = 4, 512
_OPTIONS = {"ROWS": _ROWS, "COLS": _COLS, "num_warps": 4, "maxnreg": 128}


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def activation_kernel(
    source: tl.tuple,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    PROLOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), tiles_across, ROWS, COLS)
    source_tile(source, (top, left, rows, cols), ROWS, COLS, PROLOGUE, True)


@triton.jit
def _kept(
    kept: tl.tuple, row: Tensor, col: Tensor, size: tl.tuple, PART: tl.constexpr, PROLOGUE: tl.constexpr
) -> Tensor:
    first, second, bias, pitch = kept
    rows, cols = size
    E4M3: tl.constexpr = PROLOGUE.e4m3
    if first.dtype.element_ty == tl.uint8:
        inside, saved_row = (row < rows) & (col < cols), PART * rows + row
        stored = tl.load(second + saved_row * tl.cdiv(cols, SAVED_BLOCK) + col // SAVED_BLOCK, inside, 0)
        values = decode(tl.load(first + saved_row * cols + col, inside, 0), E4M3) * scale_values(
            stored, PROLOGUE
        )
    else:
        values = activation_input(second if PART else first, bias, pitch, row, col, size, PART)
    return values


@triton.jit(do_not_specialize=["rows", "tiles_across"])
def activation_backward_kernel(
    g: Tensor,
    kept: tl.tuple,
    grads: tl.tuple,
    rows: Tensor,
    cols: Tensor,
    tiles_across: Tensor,
    PROLOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    top, left = tile_corner(tl.program_id(0), tiles_across, ROWS, COLS)
    row, col = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
    inside, place = (row < rows) & (col < cols), row * kept[3] + col
    incoming = tl.load(g + row * cols + col, inside, 0.0).to(tl.float32)
    value, slope = value_and_slope(_kept(kept, row, col, (rows, cols), 0, PROLOGUE), PROLOGUE)
    if PROLOGUE.gated:
        slope *= _kept(kept, row, col, (rows, cols), 1, PROLOGUE)
        tl.store(grads[1] + place, (incoming * value).to(PROLOGUE.dtype), inside)
    tl.store(grads[0] + place, (incoming * slope).to(PROLOGUE.dtype), inside)


def forward(
    x: torch.Tensor,
    up: torch.Tensor | None,
    bias: torch.Tensor | None,
    how: Activation,
    consumer: ConsumerCast | None,
) -> Activated:
    gate, up = halves(x, up, how.gated)
    (rows, cols), prologue = gate.shape, prologue_for(how.function, x.dtype, x.device, gated=how.gated)
    cast = None if consumer is None else fused_cast(consumer, x.device)
    y = None if consumer and cast and not consumer.real else x.new_empty((rows, cols))
    codes, scales = empty_saved_inputs(gate, how.gated) if how.compact else (None, None)
    source, across = (y, gate, up, bias, x.shape[1], codes, scales), ceil_div(cols, _COLS)
    if cast:
        return Activated(y, codes, scales, cast(gate, source, prologue))
    programs = ceil_div(rows, _ROWS) * across
    launch(activation_kernel, programs, x.device, source, rows, cols, across, prologue, **_OPTIONS)
    return Activated(y, codes, scales)


def backward(
    g: torch.Tensor,
    first: torch.Tensor,
    second: torch.Tensor | None,
    bias: torch.Tensor | None,
    how: Activation,
    packed: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    (rows, cols), grads = g.shape, empty_gradients(g, how.gated, packed)
    kept = (first, second, None) if how.compact else (*halves(first, second, how.gated), bias)
    prologue, across = prologue_for(how.function, g.dtype, g.device, gated=how.gated), ceil_div(cols, _COLS)
    arguments = (g, (*kept, grads[0].shape[1]), halves(*grads, how.gated), rows, cols, across, prologue)
    launch(activation_backward_kernel, ceil_div(rows, _ROWS) * across, g.device, *arguments, **_OPTIONS)
    return grads
