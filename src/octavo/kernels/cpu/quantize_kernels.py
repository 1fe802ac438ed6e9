"""The cast kernels: one for each way in which blocks can lie in a row-major matrix."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from octavo.core.cast import Cast
from octavo.kernels.common.operands import FLOAT32_MAX
from octavo.kernels.common.precision import scale_follows_gemm
from octavo.kernels.cpu.elements import INFINITY, Codes, Floats, magnitude_bits, random_bits, round_to
from octavo.kernels.cpu.launch import Kernel, Share
from octavo.kernels.cpu.scales import (
    NAN,
    block_scales,
    scale_values,
    stored_type,
    tensor_scale_of,
)
from octavo.kernels.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    Array,
    Number,
    Value,
    Variable,
    constant,
    largest_lane,
    largest_lanes,
    loop,
    maximum,
    minimum,
    when,
    where,
)

SPAN = 4096  # elements in one task of the whole-tensor kernels
PREFETCH_DISTANCE = 1024


class Variant(NamedTuple):
    cast: Cast
    dtype: torch.dtype
    ragged: bool  # some vector is short
    codes: bool  # write packed codes
    values: bool  # write the rounded values, ready for a GEMM
    block_length: int = 0  # given where a short block is worth unrolling


class Buffers(NamedTuple):
    """The arguments that all cast kernels take."""

    x: Value
    codes: Value
    values: Value
    scales: Value
    tensor_scale: Value
    rows: Value
    cols: Value
    key: Value
    tensor_amax: Value


class Caster:
    """Reads vectors of the source and writes them out rounded."""

    def __init__(self, variant: Variant, buffers: Buffers) -> None:
        self._variant, self._cast, self._cols, self._key = variant, variant.cast, buffers.cols, buffers.key
        self.source = Floats(buffers.x, variant.dtype)
        self.scales = Array(buffers.scales, stored_type(self._cast))
        self._codes = Codes(buffers.codes, self._cast.element, buffers.cols, variant.ragged)
        self._values = Array(buffers.values, F32)
        self._tensor_scale = tensor_scale_of(buffers.tensor_amax.to(I32), self._cast)
        if self._cast.scale == "e4m3":
            Array(buffers.tensor_scale, F32)[0] = self._tensor_scale

    def _count(self, col: Value) -> Value | None:
        return self._cols - col if self._variant.ragged else None

    def load(self, row: Value, col: Value) -> Value:
        return self.source.load(row * self._cols + col, self._count(col))

    def scale_blocks(self, amax: Value, index: Number, count: Value) -> tuple[Value, Value]:
        """Store the scales of `count` blocks; gives the factors before and after rounding."""
        multiplier, stored = block_scales(amax, self._cast, self._tensor_scale)
        self.scales.store(index, stored, count)
        return multiplier, scale_values(stored, self._cast)

    def write(
        self, row: Value, col: Value, scaled: Value, unscale: Value, finite: Value | None = None
    ) -> None:
        cast, index, count = self._cast, row * self._cols + col, self._count(col)
        codes, values = round_to(
            scaled, cast.element, random_bits(index, self._key) if cast.stochastic else None
        )
        if finite is not None:
            codes = where(finite, codes, cast.element.nan_code or 0)
            values = where(finite, values, NAN if cast.element.nan_code else 0.0)
        if self._variant.codes:
            self._codes.store(row, col, codes, count)
        if self._variant.values:
            if cast.scale != "none" and not scale_follows_gemm(cast):
                values = saturate(values * unscale)
            self._values.store(index, values, count)

    def write_block(self, row: Value, col: Value, multiplier: Value, unscale: Value) -> None:
        live = (multiplier > 0.0).to(I32, signed=True)
        self.write(row, col, ((self.load(row, col) * multiplier).view(I32) & live).view(F32), unscale)


def saturate(values: Value) -> Value:
    """A value that rounded up past float32's range stays finite. NaN passes."""
    values = where(values > FLOAT32_MAX, FLOAT32_MAX, values)
    return where(values < -FLOAT32_MAX, -FLOAT32_MAX, values)


def _zeros() -> Value:
    return constant([0] * LANES, I32)


@Kernel
def find_amax(variant: tuple[torch.dtype, bool], share: Share, x: Value, length: Value) -> Value:
    """The bits of the largest magnitude, or of the largest finite one."""
    dtype, finite_only = variant
    source, largest = Floats(x, dtype), Variable(_zeros())

    def take(index: Value, count: Value | None) -> None:
        source.prefetch(index + PREFETCH_DISTANCE)
        bits = magnitude_bits(source.load(index, count))
        largest.set(maximum(largest.get(), where(bits < INFINITY, bits, 0) if finite_only else bits))

    end = minimum(share.last * SPAN, length)
    for index in loop(share.first * SPAN, end & -LANES, LANES):
        take(index, None)
    take(end & -LANES, end % LANES)
    return largest_lane(largest.get()).to(I64)


@Kernel
def cast_tensor(variant: Variant, share: Share, known_scale: Value, *arguments: Value) -> Value:
    """One scale: the known one, else that of `tensor_amax`. Gives the bits of the finite amax."""
    buffers, cast = Buffers(*arguments), variant.cast
    caster, largest = Caster(variant, buffers), Variable(_zeros())
    multiplier = unscale = constant(1.0, F32)
    if cast.scale != "none":
        multiplier, stored = (
            part.lane(0) for part in block_scales(buffers.tensor_amax.to(I32).splat(), cast, unscale)
        )
        if cast.delayed:
            multiplier = where(known_scale > 0, known_scale.to(I32).view(F32), multiplier)
            stored = 1.0 / multiplier
        caster.scales[0] = stored
        unscale = scale_values(stored, cast)
    spans = (buffers.cols + (SPAN - 1)) // SPAN
    for task in loop(share.first, share.last):
        row, start = task // spans, task % spans * SPAN
        for col in loop(start, minimum(start + SPAN, buffers.cols), LANES):
            caster.source.prefetch(row * buffers.cols + col + PREFETCH_DISTANCE)
            if cast.delayed or cast.scale == "none":
                x = caster.load(row, col)
                finite = magnitude_bits(x) < INFINITY
                largest.set(maximum(largest.get(), where(finite, magnitude_bits(x), 0)))
                caster.write(row, col, x * multiplier, unscale, finite)
            else:
                caster.write_block(row, col, multiplier, unscale)
    return largest_lane(largest.get()).to(I64)


@Kernel
def cast_runs(variant: Variant, share: Share, block_length: Value, *arguments: Value) -> None:
    """Blocks of whole vectors within a row. A task is sixteen blocks, read twice while they are in cache."""
    buffers = Buffers(*arguments)
    caster = Caster(variant, buffers)
    length = constant(variant.block_length, I64) if variant.block_length else block_length
    per_row = (buffers.cols + length - 1) // length
    partial_amax = Array.on_stack(I32, LANES * LANES)
    multipliers, unscales = Array.on_stack(F32, LANES), Array.on_stack(F32, LANES)

    def vectors(block: Value) -> Iterator[tuple[Value, Value]]:
        if variant.ragged:
            row, start = block // per_row, block % per_row * length
            stop = minimum(length, buffers.cols - start)
        else:  # the rows join into one, which spares a division for each block
            row, start, stop = constant(0, I64), block * length, length
        return ((row, start + offset) for offset in loop(0, stop, LANES))

    for task in loop(share.first, share.last):
        first = task * LANES
        count = minimum(buffers.rows * per_row - first, LANES)
        for block in loop(0, count):
            largest = Variable(_zeros())
            for row, col in vectors(first + block):
                largest.set(maximum(largest.get(), magnitude_bits(caster.load(row, col))))
            partial_amax[block * LANES] = largest.get()
        amax = largest_lanes([partial_amax.load(block * LANES) for block in range(LANES)])
        multipliers[0], unscales[0] = caster.scale_blocks(amax, first, count)
        for block in loop(0, count):
            multiplier, unscale = multipliers[block], unscales[block]
            for row, col in vectors(first + block):
                caster.source.prefetch(row * buffers.cols + col + maximum(length * LANES, PREFETCH_DISTANCE))
                caster.write_block(row, col, multiplier, unscale)


@Kernel
def cast_tiles(
    variant: Variant,
    share: Share,
    tile_rows: Value,
    tile_cols: Value,
    width: Value,
    scratch: Value,
    *arguments: Value,
) -> None:
    """Blocks of any shape. A task is a strip, one block high and `width` wide, with one scale a column."""
    buffers = Buffers(*arguments)
    caster = Caster(variant, buffers)
    mine = scratch + share.worker * width * 12
    amax, multipliers, unscales = Array(mine, I32), Array(mine + width * 4, F32), Array(mine + width * 8, F32)
    strips, per_row = (buffers.cols + width - 1) // width, (buffers.cols + tile_cols - 1) // tile_cols
    for task in loop(share.first, share.last):
        band, left = task // strips, task % strips * width
        top, cols = band * tile_rows, minimum(buffers.cols - left, width)
        bottom, blocks = minimum(top + tile_rows, buffers.rows), (cols + tile_cols - 1) // tile_cols
        for col in loop(0, cols, LANES):
            amax[col] = _zeros()
        for row in loop(top, bottom):
            for col in loop(0, cols, LANES):
                caster.source.prefetch((row + 1) * buffers.cols + left + col)
                amax[col] = maximum(amax.load(col), magnitude_bits(caster.load(row, left + col)))
        with when(tile_cols > 1):
            for block in loop(0, blocks):
                largest = Variable(constant(0, I32))
                for col in loop(block * tile_cols, minimum((block + 1) * tile_cols, cols)):
                    largest.set(maximum(largest.get(), amax[col]))
                amax[block] = largest.get()
        for block in loop(0, blocks, LANES):
            index = band * per_row + left // tile_cols + block
            multipliers[block], unscales[block] = caster.scale_blocks(amax.load(block), index, blocks - block)
        with when(tile_cols > 1):
            for done in loop(0, blocks):  # right to left, so that no block's entry is overwritten unread
                block = blocks - 1 - done
                multiplier, unscale = multipliers[block], unscales[block]
                for col in loop(block * tile_cols, (block + 1) * tile_cols):
                    multipliers[col], unscales[col] = multiplier, unscale
        to_next_strip = where(left + width < buffers.cols, width, tile_rows * buffers.cols - left)
        for row in loop(top, bottom):
            for col in loop(0, cols, LANES):
                caster.source.prefetch(row * buffers.cols + left + col + to_next_strip)
                caster.write_block(row, left + col, multipliers.load(col), unscales.load(col))
