"""Triton kernels for RoPE on [tokens, heads · head_size]. Entries i and i + head_size/2 are a pair (a, b).

    (a, b) → (a · cos − b · sin, b · cos + a · sin)

The arithmetic is float32 with one fused multiply-add, rounded once to the input's type. The gradient is the
transpose. If a GEMM follows it, the cast's kernel computes it as its prologue, so it never reaches memory. A
problem's width is the sum of the widths of its matrices.
"""

import itertools
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.common.fused import FusedProblem, FusedResult
from octavo.kernels.common.operands import CastState, ceil_div
from octavo.kernels.cuda.elements import (
    Tensor,
    load_inside,
    store_inside,
    widened,
)
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.prologues import prologue_for, read_tile
from octavo.kernels.cuda.quantize import fused_cast


@triton.jit(do_not_specialize=["table_rows"])
def rotary_kernel(
    x: Tensor,
    y: Tensor,
    tables: tl.tuple,
    table_rows: Tensor,
    pitch: Tensor,
    ALL_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEADS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A program takes `HEADS` heads of one token. It loads both halves first, so y may be x."""
    ALIGNED: tl.constexpr = ALL_HEADS % HEADS == 0 and COLS == HALF
    GROUPS: tl.constexpr = (ALL_HEADS + HEADS - 1) // HEADS
    token, col = tl.program_id(0) // GROUPS, tl.arange(0, COLS)[None, :]
    head = tl.program_id(0) % GROUPS * HEADS + tl.arange(0, HEADS)[:, None]
    place, inside = token.to(tl.int64) * pitch + (head * (2 * HALF) + col), (head < ALL_HEADS) & (col < HALF)
    first = load_inside(x + place, inside, ALIGNED).to(tl.float32)
    second = load_inside(x + place + HALF, inside, ALIGNED).to(tl.float32)
    low = (token % table_rows).to(tl.int64) * TABLE_WIDTH + col
    high = low + (TABLE_WIDTH - HALF)
    cos, sin = tables
    sin_low = load_inside(sin + low, col < HALF, ALIGNED).to(tl.float32) * -1.0
    sin_high = load_inside(sin + high, col < HALF, ALIGNED).to(tl.float32)
    if TRANSPOSED:
        sin_low, sin_high = sin_high, sin_low
    # Spelled out, so that the cast's kernel rounds the gradient alike.
    result = tl.fma(first, load_inside(cos + low, col < HALF, ALIGNED).to(tl.float32), second * sin_low)
    store_inside(y + place, result.to(y.dtype.element_ty), inside, ALIGNED)
    result = tl.fma(second, load_inside(cos + high, col < HALF, ALIGNED).to(tl.float32), first * sin_high)
    store_inside(y + place + HALF, result.to(y.dtype.element_ty), inside, ALIGNED)


@triton.jit
def _inverse_rope(
    tile: Tensor, row_starts: Tensor, tables: tl.tuple, at: tl.tuple, inside: Tensor, PROLOGUE: tl.constexpr
) -> Tensor:
    """Return RoPE's transpose of a tile: g · cos ± g · sin of the partner, which lies half a head away."""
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
    source: tl.tuple, tile: tl.tuple, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr, WRITE: tl.constexpr
) -> tl.tuple:
    """The backward prologue: gradients side by side, such as q's, k's and v's, with RoPE undone.

    Only the leftmost get RoPE. Each column picks its own matrix's address, so they are never copied together.
    """
    left, at = tile[0][1], tile[1]
    matrices, lefts, widths, tables = source
    row, col, rows, _ = at
    selector = left if ALIGNED else col  # an aligned tile lies in one matrix
    origin, pitch = matrices[0] + selector * 0, widths[0] + selector * 0
    for index in tl.static_range(1, len(matrices)):
        origin = tl.where(selector >= lefts[index - 1], matrices[index] - lefts[index - 1], origin)
        pitch = tl.where(selector >= lefts[index - 1], widths[index], pitch)
    g = read_tile(origin, pitch, at, ALIGNED)
    if tables is not None:
        has_rope = selector < tables[3]
        if not ALIGNED:
            result = _inverse_rope(g, origin + row * pitch, tables, at, has_rope & (row < rows), PROLOGUE)
            g = tl.where(has_rope, result, g)
        elif has_rope:
            g = _inverse_rope(g, origin + row * pitch, tables, at, None, PROLOGUE)
    return (g,)


class _RopeLaunch:
    """The launch for the first `width` columns of a matrix."""

    def __init__(self, problem: FusedProblem, width: int, transposed: bool) -> None:
        rope = problem.options
        heads, cols = width // rope.head_size, triton.next_power_of_2(rope.head_size // 2)
        most = min(triton.next_power_of_2(heads), max(1, 1024 // cols))
        # Prefer a power of two that divides the heads, which needs no mask, if it fills enough threads.
        together = heads & -heads if heads % most and (heads & -heads) * cols >= 256 else most
        constants = heads, rope.head_size // 2, rope.table_width, transposed, together, cols
        warps = min(4, max(1, together * cols // 512))
        self._launch = launcher(rotary_kernel, problem.device, *constants, num_warps=warps, maxnreg=128)
        self._programs, self._table_width = problem.shape[0] * ceil_div(heads, together), rope.table_width

    def __call__(
        self, x: torch.Tensor, y: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> torch.Tensor:
        self._launch(self._programs, x, y, (cos, sin), cos.numel() // self._table_width, x.shape[1])
        return y


class Forward:
    """Applies RoPE. A matrix that holds several is changed in place, and its parts are returned as views."""

    def __init__(self, problem: FusedProblem) -> None:
        self._widths = problem.options.widths
        self._rope = _RopeLaunch(problem, sum(self._widths[: problem.options.rope_count]), False)

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        cos, sin, x = tensors
        if len(self._widths) == 1:
            return FusedResult((self._rope(x, torch.empty_like(x), cos, sin),))
        return FusedResult(self._rope(x, x, cos, sin).split_with_sizes(self._widths, 1))


class Backward:
    def __init__(self, problem: FusedProblem) -> None:
        self._rope, dtype = rope, _ = problem.options, problem.dtypes[2]
        assert dtype is not None
        self._ropes = [_RopeLaunch(problem, width, True) for width in rope.widths[: rope.rope_count]]
        options = {"head_size": rope.head_size, "table_width": rope.table_width}
        prologue = prologue_for("rope_gradient", dtype, problem.device, _rope_gradient, **options)
        request = None if problem.materialize else problem.request
        self._cast = fused_cast(request, problem.shape, problem.device, prologue, rope.widths)
        self._lefts = tuple(itertools.accumulate(rope.widths))[:-1] or None
        self._rope_cols = sum(rope.widths[: rope.rope_count])

    def __call__(self, tensors: tuple[Any, ...], states: tuple[CastState, ...]) -> FusedResult:
        (cos, sin), grads, rope = tensors[:2], tensors[2:], self._rope
        if self._cast is not None:
            # The period travels as an odd number, so that Triton compiles for no property of it.
            tables = (
                None if cos is None else (cos, sin, cos.numel() // rope.table_width * 2 + 1, self._rope_cols)
            )
            return FusedResult((), (), [self._cast((grads, self._lefts, rope.widths, tables), states[0])])
        result = [
            launch(g, torch.empty_like(g), cos, sin) for launch, g in zip(self._ropes, grads, strict=False)
        ]
        return FusedResult(
            (result[0] if len(grads) == 1 else torch.cat([*result, *grads[len(result) :]], 1),)
        )
