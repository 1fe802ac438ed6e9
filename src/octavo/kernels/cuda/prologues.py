"""Triton: where a cast's tile comes from. It is read, or a fused op computes it in registers.

A computed tile is rounded to the op's output type before it is cast. So its codes are those of a plain cast
of the op's output, which never has to reach memory.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.core.formats import E4M3, Format
from octavo.kernels.common import fused
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.elements import (
    Tensor,
    decode_e4m3,
    load_inside,
    magnitude_bits,
    round_to,
    rounded_to,
    sigmoid,
    store_rows,
    widened,
)
from octavo.kernels.cuda.scales import block_scales, scale_values

SAVED_BLOCK = tl.constexpr(fused.SAVED_BLOCK)
_SLOPE, _CUBIC = tl.constexpr(fused.GELU_TANH_SLOPE), tl.constexpr(fused.GELU_TANH_CUBIC)
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass(frozen=True, eq=False)
class Prologue:
    """What a tile's source is compiled for. The last three describe saved activations to `block_scales`."""

    op: str  # "read", "stack", "norm", "activation", "activation_gradient" or "rope_gradient"
    dtype: Any  # what the tile is rounded to
    arch: int
    function: str = ""
    gated: bool = False
    packed: bool = False  # a gated activation's two gradients are the halves of one matrix
    centred: bool = False
    zero_centred: bool = False
    head_size: int = 0
    table_width: int = 0
    rule: str = fused.SAVED_CAST.scale
    element: Format = E4M3
    e4m3: Format = E4M3

    @property
    def tiles(self) -> int:
        return 2 if self.op == "activation_gradient" and self.gated else 1

    @property
    def targets(self) -> int:
        """The matrices that the tiles lie in. Triton cannot take `len` of a tuple that holds a None."""
        return 1 if self.packed else self.tiles


_prologue = functools.cache(Prologue)


def prologue_for(op: str, dtype: torch.dtype, device: torch.device, **options: Any) -> Prologue:
    return _prologue(op, _DTYPES[dtype], gpu.architecture(device), **options)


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
def _load(x: Tensor, pitch: Tensor, at: tl.tuple, ALIGNED: tl.constexpr) -> Tensor:
    row, col, rows, cols = at
    return load_inside(x + row * pitch + col, (row < rows) & (col < cols), ALIGNED)


@triton.jit
def _read(x: Tensor, pitch: Tensor, at: tl.tuple, ALIGNED: tl.constexpr) -> Tensor:
    return widened(_load(x, pitch, at, ALIGNED))


@triton.jit
def _stacked(source: tl.tuple, at: tl.tuple, ALIGNED: tl.constexpr) -> Tensor:
    """Matrices one under another, such as the weights of q, k and v. Each row picks its matrix."""
    matrices, tops = source
    row, _, _, cols = at
    origin = matrices[0] + row * 0
    for index in tl.static_range(len(tops)):
        origin = tl.where(
            row >= tops[index], matrices[index + 1] - tl.cast(tops[index], tl.int64) * cols, origin
        )
    return _load(origin, cols, at, ALIGNED).to(tl.float32)


@triton.jit
def _activation_input(
    x: Tensor, bias: Tensor, pitch: Tensor, at: tl.tuple, PART: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
    _, col, _, cols = at
    values = _read(x, pitch, at, ALIGNED)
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
    source: tl.tuple,
    place: tl.tuple,
    at: tl.tuple,
    PROLOGUE: tl.constexpr,
    ALIGNED: tl.constexpr,
    WRITE: tl.constexpr,
) -> Tensor:
    """f(gate + bias) · (up + bias), or f(x + bias)."""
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
    return y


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
    source: tl.tuple, left: Tensor, at: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """g · f'(x); or g · up · f'(gate) and g · f(gate), which share one read and one exponential."""
    incoming = _read(source[0], at[3], at, ALIGNED)
    value, slope = value_and_slope(_saved_input(source, left, at, 0, PROLOGUE, ALIGNED), PROLOGUE)
    if PROLOGUE.gated:
        tiles = incoming * (slope * _saved_input(source, left, at, 1, PROLOGUE, ALIGNED)), incoming * value
    else:
        tiles = (incoming * slope,)  # type: ignore[assignment]
    return tiles


@triton.jit
def _turned_back(
    tile: Tensor, row_starts: Tensor, tables: tl.tuple, at: tl.tuple, inside: Tensor, PROLOGUE: tl.constexpr
) -> Tensor:
    """g · cos ± (g · sin) of the partner, which lies half a head away."""
    HALF: tl.constexpr = PROLOGUE.head_size // 2
    WIDTH: tl.constexpr = PROLOGUE.table_width
    cos, sin, odd_period, _ = tables
    row, col = at[0].to(tl.uint32), at[1].to(tl.int32)
    low = col % (2 * HALF) < HALF
    # In this form Triton sees that neighbours have neighbouring partners, and loads them together.
    partner = col // (2 * HALF) * (2 * HALF) + (col + HALF) % (2 * HALF)
    angle = (row % (odd_period // 2).to(tl.uint32)).to(tl.int64) * WIDTH
    other = widened(tl.load(row_starts + partner, inside)) * widened(
        tl.load(sin + angle + (col + HALF) % WIDTH, inside)
    )
    return tl.fma(tile, widened(tl.load(cos + angle + col % WIDTH, inside)), other * tl.where(low, 1.0, -1.0))


@triton.jit
def _rope_gradient(
    source: tl.tuple, left: Tensor, at: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
    """Gradients side by side, such as those of q, k and v, with RoPE's transpose on the leftmost."""
    matrices, lefts, widths, tables = source
    row, col, rows, _ = at
    chooser = left if ALIGNED else col  # an aligned tile lies in one matrix
    origin, pitch = matrices[0] + chooser * 0, widths[0] + chooser * 0
    for index in tl.static_range(1, len(matrices)):
        origin = tl.where(chooser >= lefts[index - 1], matrices[index] - lefts[index - 1], origin)
        pitch = tl.where(chooser >= lefts[index - 1], widths[index], pitch)
    tile = _read(origin, pitch, at, ALIGNED)
    if tables is not None:
        rotated = chooser < tables[3]
        if not ALIGNED:
            turned = _turned_back(tile, origin + row * pitch, tables, at, rotated & (row < rows), PROLOGUE)
            tile = tl.where(rotated, turned, tile)
        elif rotated:
            tile = _turned_back(tile, origin + row * pitch, tables, at, None, PROLOGUE)
    return tile


@triton.jit
def gain_of(
    weight: Tensor, col: Tensor, cols: Tensor, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
    gain = 1.0
    if weight is not None:
        gain = load_inside(weight + col, col < cols, ALIGNED).to(tl.float32)
        if PROLOGUE.zero_centred:
            gain += 1.0
    return gain


@triton.jit
def affine(
    unit: Tensor,
    parameters: tl.tuple,
    col: Tensor,
    cols: Tensor,
    PROLOGUE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Tensor:
    weight, bias = parameters
    gain = gain_of(weight, col, cols, PROLOGUE, ALIGNED)
    # Spelled out, so that a norm rounds alike with the compiler's own contraction on or off.
    if bias is None:
        y = unit * gain
    else:
        y = tl.fma(unit, gain, load_inside(bias + col, col < cols, ALIGNED).to(tl.float32))
    return y


@triton.jit
def _normed(source: tl.tuple, at: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr) -> Tensor:
    _, x, moments, parameters = source
    row, col, rows, cols = at
    values, moments = _read(x, cols, at, ALIGNED), moments + row * 3
    if PROLOGUE.centred:
        values = values - load_inside(moments, row < rows, ALIGNED)
        values = values - load_inside(moments + 1, row < rows, ALIGNED)
    return affine(
        values * load_inside(moments + 2, row < rows, ALIGNED), parameters, col, cols, PROLOGUE, ALIGNED
    )


@triton.jit
def _as_output(
    y: Tensor, at: tl.tuple, DTYPE: tl.constexpr, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
    row, col, rows, cols = at
    rounded = rounded_to(y, DTYPE, PROLOGUE.arch)
    return rounded if ALIGNED else tl.where((row < rows) & (col < cols), rounded, 0.0)


@triton.jit
def source_tiles(
    source: Tensor,
    place: tl.tuple,
    PROLOGUE: tl.constexpr,
    TILE: tl.constexpr,
    WRITE: tl.constexpr,
    ROUND: tl.constexpr = True,
) -> tl.tuple:
    """One float32 tile, or a gated activation's two gradients. Zeros lie beyond the matrix.

    With `WRITE`, an activation also stores its output and what it saves, if `source` has room for them.
    """
    ALIGNED: tl.constexpr = TILE.aligned
    DTYPE: tl.constexpr = PROLOGUE.dtype if ROUND else tl.float32
    ROWS: tl.constexpr = TILE.rows
    COLS: tl.constexpr = TILE.cols
    top, left, rows, cols = place
    at = (top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :], rows, cols)
    if PROLOGUE.op == "read":
        # Triton's own widening lets it transpose the 16-bit values, which `ldmatrix` does in one go.
        tiles = (_load(source, cols, at, ALIGNED).to(tl.float32),)
        if source.dtype.element_ty != PROLOGUE.dtype:
            tiles = (_as_output(tiles[0], at, DTYPE, PROLOGUE, True),)
    elif PROLOGUE.op == "stack":
        tiles = (_stacked(source, at, ALIGNED),)
    elif PROLOGUE.op == "norm":
        tiles = (_as_output(_normed(source, at, PROLOGUE, ALIGNED), at, DTYPE, PROLOGUE, ALIGNED),)
    elif PROLOGUE.op == "rope_gradient":
        tiles = (
            _as_output(_rope_gradient(source, left, at, PROLOGUE, ALIGNED), at, DTYPE, PROLOGUE, ALIGNED),
        )
    elif PROLOGUE.op == "activation":
        tiles = (
            _as_output(_activated(source, place, at, PROLOGUE, ALIGNED, WRITE), at, DTYPE, PROLOGUE, ALIGNED),
        )
        if WRITE and source[0] is not None:
            store_rows(source[0], tiles[0].to(PROLOGUE.dtype), at[0], left, rows, cols, ALIGNED)
    else:
        wide = _activation_gradients(source, left, at, PROLOGUE, ALIGNED)
        tiles = (_as_output(wide[0], at, DTYPE, PROLOGUE, ALIGNED),)
        if PROLOGUE.gated:
            tiles = (tiles[0], _as_output(wide[1], at, DTYPE, PROLOGUE, ALIGNED))  # type: ignore[assignment]
    return tiles


@triton.jit
def place_of_tile(place: tl.tuple, PART: tl.constexpr, PROLOGUE: tl.constexpr) -> tl.tuple:
    """Where one of `source_tiles` lies in the matrix that is cast, and that matrix's size."""
    top, left, rows, cols = place
    return (top, left + PART * cols, rows, 2 * cols) if PROLOGUE.packed else place
