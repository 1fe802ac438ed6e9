"""Triton: where a cast's tile comes from. It is read, or a fused op computes it on the spot."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from octavo.core.formats import E4M3, Format
from octavo.kernels.common import fused
from octavo.kernels.cuda.elements import Tensor, magnitude_bits, round_to, store_rows
from octavo.kernels.cuda.scales import block_scales
from octavo.kernels.cuda.tiles import load_tile

SAVED_BLOCK = tl.constexpr(fused.SAVED_BLOCK)
_SLOPE, _CUBIC = tl.constexpr(fused.GELU_TANH_SLOPE), tl.constexpr(fused.GELU_TANH_CUBIC)


@dataclass(frozen=True, eq=False)
class Prologue:
    """What a fused kernel is compiled for. The last three describe saved activations to `block_scales`."""

    function: str  # an activation, or "norm"
    dtype: Any  # what the output is rounded to
    arch: int
    gated: bool = False
    centred: bool = False
    zero_centred: bool = False
    rule: str = fused.SAVED_CAST.scale
    element: Format = E4M3
    e4m3: Format = E4M3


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
        share = tl.sigmoid(_SLOPE * x * (1 + _CUBIC * x * x))
        value, slope = x * share, share + x * share * (1 - share) * (_SLOPE * (1 + 3 * _CUBIC * x * x))
    else:
        share = tl.sigmoid(x)
        value, slope = x * share, share + x * share * (1 - share)
    return value, slope


@triton.jit
def activation_input(
    x: Tensor, bias: Tensor, pitch: Tensor, row: Tensor, col: Tensor, size: tl.tuple, PART: tl.constexpr
) -> Tensor:
    rows, cols = size
    values = tl.load(x + row * pitch + col, (row < rows) & (col < cols), 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + PART * cols + col, col < cols, 0.0).to(tl.float32)
    return values


@triton.jit
def _save(tile: Tensor, saved: tl.tuple, place: tl.tuple, PART: tl.constexpr, PROLOGUE: tl.constexpr) -> None:
    top, left, rows, cols = place
    codes, scales = saved
    ROWS: tl.constexpr = tile.shape[0]
    BLOCKS: tl.constexpr = tile.shape[1] // SAVED_BLOCK
    E4M3: tl.constexpr = PROLOGUE.e4m3
    blocks = tile.reshape(ROWS, BLOCKS, SAVED_BLOCK)
    multiplier, stored = block_scales(tl.max(magnitude_bits(blocks), 2), 1.0, PROLOGUE)
    rounded, _ = round_to((blocks * multiplier[:, :, None]).reshape(tile.shape), None, E4M3, PROLOGUE.arch)
    row, height = PART * rows + top + tl.arange(0, ROWS)[:, None], (PART + 1) * rows
    store_rows(codes, rounded, row, left, height, cols)
    store_rows(scales, stored, row, left // SAVED_BLOCK, height, tl.cdiv(cols, SAVED_BLOCK))


@triton.jit
def _activated(
    source: tl.tuple, place: tl.tuple, row: Tensor, col: Tensor, PROLOGUE: tl.constexpr, WRITE: tl.constexpr
) -> Tensor:
    _, gate, up, bias, pitch, codes, scales = source
    _, _, rows, cols = place
    x = activation_input(gate, bias, pitch, row, col, (rows, cols), 0)
    if WRITE and codes is not None:
        _save(x, (codes, scales), place, 0, PROLOGUE)
    y, _ = value_and_slope(x, PROLOGUE)
    if PROLOGUE.gated:
        x = activation_input(up, bias, pitch, row, col, (rows, cols), 1)
        if WRITE and codes is not None:
            _save(x, (codes, scales), place, 1, PROLOGUE)
        y *= x
    return y


@triton.jit
def gain_of(weight: Tensor, col: Tensor, cols: Tensor, PROLOGUE: tl.constexpr) -> Tensor:
    gain = 1.0
    if weight is not None:
        gain = tl.load(weight + col, col < cols, 0.0).to(tl.float32)
        if PROLOGUE.zero_centred:
            gain += 1.0
    return gain


@triton.jit
def affine(
    unit: Tensor, weight: Tensor, bias: Tensor, col: Tensor, cols: Tensor, PROLOGUE: tl.constexpr
) -> Tensor:
    gain = gain_of(weight, col, cols, PROLOGUE)
    # Spelled out, so that a norm rounds alike with the compiler's own contraction on or off.
    return (
        unit * gain
        if bias is None
        else tl.fma(unit, gain, tl.load(bias + col, col < cols, 0.0).to(tl.float32))
    )


@triton.jit
def _normed(source: tl.tuple, place: tl.tuple, row: Tensor, col: Tensor, PROLOGUE: tl.constexpr) -> Tensor:
    _, x, moments, weight, bias = source
    _, _, rows, cols = place
    values = tl.load(x + row * cols + col, (row < rows) & (col < cols), 0.0).to(tl.float32)
    if PROLOGUE.centred:
        values = values - tl.load(moments + row * 3, row < rows) - tl.load(moments + row * 3 + 1, row < rows)
    return affine(values * tl.load(moments + row * 3 + 2, row < rows), weight, bias, col, cols, PROLOGUE)


@triton.jit
def source_tile(
    source: Tensor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PROLOGUE: tl.constexpr,
    WRITE: tl.constexpr = False,
) -> Tensor:
    """With a prologue, `source` is its output and then its arguments. With `WRITE` it stores what it owes."""
    top, left, rows, cols = place
    if PROLOGUE is None:
        tile = load_tile(source, top, left, rows, cols, ROWS, COLS)
    else:
        row, col = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :]
        if PROLOGUE.function == "norm":
            y = _normed(source, place, row, col, PROLOGUE)
        else:
            y = _activated(source, place, row, col, PROLOGUE, WRITE)
        y = y.to(PROLOGUE.dtype)
        if WRITE and source[0] is not None:
            store_rows(source[0], y, row, left, rows, cols)
        tile = tl.where((row < rows) & (col < cols), y.to(tl.float32), 0.0)
    return tile
