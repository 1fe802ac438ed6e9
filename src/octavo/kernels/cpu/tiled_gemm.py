"""A float32 GEMM for AVX2, out [rows, cols] = a · b · scales + bias, which applies the last two as it stores.

PyTorch's BLAS leaves much of an AMD core idle. As in BLIS, a block of the right operand is packed to stay in
the L2 cache, and a tile of 6 × 16 sums stays in twelve of the sixteen vector registers.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.kernels.common.operands import ceil_div, round_up
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.arithmetic import multiply_add, splat
from octavo.kernels.cpu.launch import Kernel, TaskRange, worker_count
from octavo.kernels.cpu.scratch import scratch_matrix
from octavo.kernels.cpu.simd import F32, F64, LANES, Array, Value, Variable
from octavo.kernels.cpu.transpose import transposed

ROWS, DEPTH, WIDTH = 6, 256, 256  # a tile's rows; a packed block's terms and columns
_BAND = 48  # rows of a transposed left operand that are packed together: three whole cache lines
_SLIVER = DEPTH * ROWS + 2 * LANES  # the padding keeps a band's slivers out of each other's cache sets
_SCRATCH = DEPTH * WIDTH + _BAND // ROWS * _SLIVER


class Variant(NamedTuple):
    a_transposed: bool  # stored [terms, rows]
    b_transposed: bool  # stored [cols, terms]
    ragged: bool
    row_scales: int  # none, one, or 2 for many
    col_scales: int
    bias: bool


class _Gemm:
    def __init__(self, variant: Variant, worker: Value, arguments: tuple[Value, ...]) -> None:
        self.variant, (self.rows, self.cols, self.terms, scratch) = variant, arguments[:4]
        self.a, self.b, self.sums, self.by_row, self.by_col, self.bias = (
            Array(at, F32) for at in arguments[4:]
        )
        self.packed_b = Array(scratch + worker * (_SCRATCH * 4), F32)
        self.packed_a = Array(scratch + (worker * _SCRATCH + DEPTH * WIDTH) * 4, F32)

    def _left(self, col: Value) -> Value | None:
        return self.cols - col if self.variant.ragged else None

    def pack_b(self, first: Value, depth: Value, left: Value, width: Value) -> None:
        """Pack a block of the right operand into panels of 16 columns, each with its terms in order."""
        if not self.variant.b_transposed:
            for term in simd.loop(0, depth):
                for col in simd.loop(0, width, LANES):
                    source = (first + term) * self.cols + left + col
                    self.b.prefetch(source + self.cols * 4)
                    self.packed_b[col * DEPTH + term * LANES] = self.b.load(source, self._left(left + col))
            return
        for col in simd.loop(0, width, LANES):
            for term in simd.loop(0, depth, 8):
                starts = [
                    simd.minimum(left + col + lane, self.cols - 1) * self.terms for lane in range(LANES)
                ]
                for half in (0, 8):
                    block = [
                        self.b.load(at + first + term, depth - term, 8) for at in starts[half : half + 8]
                    ]
                    for offset, vector in enumerate(transposed(block)):
                        self.packed_b[col * DEPTH + (term + offset) * LANES + half] = vector

    def pack_a(self, first: Value, depth: Value, top: Value) -> None:
        """Pack a band of a transposed left operand. Each store overwrites the last one's two spares."""
        for term in simd.loop(0, depth):
            source = (first + term) * self.rows + top
            for line in range(0, _BAND, LANES):
                self.a.prefetch(source + self.rows * 8 + line)
            for sliver in simd.loop(0, _BAND // ROWS):
                vector = self.a.load(source + sliver * ROWS, self.rows - top - sliver * ROWS, 8)
                self.packed_a[sliver * _SLIVER + term * ROWS] = vector

    def tile(self, first: Value, depth: Value, row: Value, sliver: Value, col: Value, panel: Value) -> None:
        """Add `depth` terms to one tile of sums."""
        rows = [simd.minimum(row + offset, self.rows - 1) for offset in range(ROWS)]
        starts = [own * self.terms + first for own in rows]
        running = [Variable(splat(0.0)) for _ in rows]
        for own in rows:
            self.sums.prefetch(own * self.cols + col)

        def add(term: Value) -> None:
            right = self.packed_b.load(panel + term * LANES)
            for offset, total in enumerate(running):
                if self.variant.a_transposed:
                    factor = self.packed_a[sliver * _SLIVER + term * ROWS + offset]
                else:
                    factor = self.a[starts[offset] + term]
                total.set(multiply_add(right, factor, total.get()))

        for term in simd.loop(0, depth & -4, 4):
            for step in range(4):
                add(term + step)
        for term in simd.loop(depth & -4, depth):
            add(term)
        for offset, total in enumerate(running):
            with simd.when(row + offset < self.rows, likely=True):
                self._store(total, first, depth, row + offset, col)

    def _store(self, total: Variable, first: Value, depth: Value, row: Value, col: Value) -> None:
        place, left, variant = row * self.cols + col, self._left(col), self.variant
        with simd.when(first > 0):
            total.set(total.get() + self.sums.load(place, left))
        with simd.when((first + depth).equals(self.terms)):
            if variant.row_scales or variant.col_scales:
                # Two scales can underflow float32 together, so they meet in float64.
                scale = (
                    self.by_row[row if variant.row_scales > 1 else 0].to(F64)
                    if variant.row_scales
                    else simd.constant(1.0, F64)
                )
                if variant.col_scales:
                    scale = scale * (
                        self.by_col.load(col, left) if variant.col_scales > 1 else self.by_col[0]
                    ).to(F64)
                total.set((total.get().to(F64) * scale).to(F32))
            if variant.bias:
                total.set(total.get() + self.bias.load(col, left))
        self.sums.store(place, total.get(), left)


@Kernel
def _multiply(variant: Variant, assigned: TaskRange, height: Value, *arguments: Value) -> None:
    work = _Gemm(variant, assigned.worker, arguments)
    down = (work.rows + height - 1) // height
    for task in simd.loop(assigned.first, assigned.last):
        top, left = task % down * height, task // down * WIDTH
        bottom, width = simd.minimum(top + height, work.rows), simd.minimum(work.cols - left, WIDTH)
        for first in simd.loop(0, work.terms, DEPTH):
            depth = simd.minimum(work.terms - first, DEPTH)
            work.pack_b(first, depth, left, width)
            for band in simd.loop(top, bottom, _BAND):
                if variant.a_transposed:
                    work.pack_a(first, depth, band)
                for row in simd.loop(band, simd.minimum(band + _BAND, bottom), ROWS):
                    for col in simd.loop(0, width, LANES):
                        if not variant.a_transposed:  # the next tile's rows arrive while this one's are used
                            for offset in range(ROWS):
                                work.a.prefetch((row + ROWS + offset) * work.terms + first + col)
                        work.tile(first, depth, row, (row - band) // ROWS, left + col, col * DEPTH)


def gemm(
    a: Tensor, b: Tensor, axes: tuple[int, int], scales: tuple[Tensor | None, ...], bias: Tensor | None
) -> Tensor:
    """Sum two contiguous float32 matrices along `axes`. The number of threads changes no bit."""
    rows, cols, terms = a.shape[1 - axes[0]], b.shape[1 - axes[1]], a.shape[axes[0]]
    sums, across = a.new_empty((rows, cols)), ceil_div(cols, WIDTH)
    workers = worker_count(across * ceil_div(rows, _BAND), rows * cols * terms // 16)
    height = round_up(ceil_div(rows, workers // math.gcd(workers, across)), ROWS)
    by_row, by_col = (0 if scale is None else min(scale.numel(), 2) for scale in scales)
    variant = Variant(axes[0] == 0, axes[1] == 1, cols % LANES != 0, by_row, by_col, bias is not None)
    tasks, scratch = across * ceil_div(rows, height), scratch_matrix(workers, _SCRATCH)
    _multiply(variant, tasks, workers, height, rows, cols, terms, scratch, a, b, sums, *scales, bias)
    return sums


@functools.cache
def preference() -> str | None:
    """Return "first" if this is the CPU's default GEMM, "try" if tuning may pick it, or else None."""
    features = torch.cpu.get_capabilities()
    if not (features.get("avx2") and features.get("fma3")) or features.get("avx512_f"):
        return None
    return "first" if "AMD" in features.get("cpu_name", "") else "try"
