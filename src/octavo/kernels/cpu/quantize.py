"""Chooses and launches the kernel for a cast."""

import math

import numpy as np
import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.kernels import reference
from octavo.kernels.common.operands import (
    CastRequest,
    CastResult,
    CastState,
    Dense,
    Operand,
    Quantized,
    block_extent,
    ceil_div,
    empty_codes,
    empty_scales,
    round_up,
    sharing_groups,
)
from octavo.kernels.common.random_bits import rng_key
from octavo.kernels.cpu.dense import rounded_operand
from octavo.kernels.cpu.elements import INFINITY, bits_of, float_of
from octavo.kernels.cpu.hadamard import hadamard
from octavo.kernels.cpu.launch import readable, worker_count
from octavo.kernels.cpu.quantize_kernels import SPAN, Variant, cast_runs, cast_tensor, cast_tiles, find_amax
from octavo.kernels.cpu.scales import compiled_as
from octavo.kernels.cpu.scratch import scratch_matrix
from octavo.kernels.cpu.simd import LANES
from octavo.kernels.runtime.registry import Kernel

_LONGEST_UNROLLED_BLOCK = 128
_STRIP_ELEMENTS = 1 << 16  # a strip is read twice, so it should stay in the second-level cache
_NARROWEST_STRIP = 128


class CastLaunch:
    """One cast of one matrix, to packed codes, to rounded values or to both."""

    def __init__(self, x: Tensor, spec: OperandSpec, state: CastState, *, codes: bool, values: bool) -> None:
        assert spec.cast is not None
        self.x, self.spec, self.cast, self.state = readable(x), spec, spec.cast, state
        self.codes = empty_codes(self.cast, x.shape, x.device) if codes else None
        self.values = scratch_matrix(*x.shape) if values else None
        self.scales, self.tensor_scale = empty_scales(self.cast, x.shape, spec.axis, x.device)
        self.key = 0
        if self.cast.stochastic:
            assert state.rng is not None
            seed, counter = state.rng.tolist()
            self.key = rng_key(seed, counter, spec.salt, state.rank)
        if self.cast.block is not None:
            self._cast_blocks()
        elif self.cast.delayed:
            self._cast_delayed()
        else:
            self._cast_tensor(amax=0 if self.cast.scale == "none" else self._amax())

    def quantized(self, axis: int) -> Quantized:
        assert self.codes is not None
        return Quantized(self.codes, self.scales, self.tensor_scale, self.cast, tuple(self.x.shape), axis)

    def _variant(self, ragged: bool, block_length: int = 0) -> Variant:
        outputs = (self.codes is not None, self.values is not None)
        return Variant(compiled_as(self.cast), self.x.dtype, ragged, *outputs, block_length)

    def _share(self, tasks: int) -> tuple[int, int]:
        return tasks, worker_count(tasks, self.x.numel())

    def _buffers(self, rows: int, cols: int, amax: int) -> tuple[Tensor | int | None, ...]:
        return self.x, self.codes, self.values, self.scales, self.tensor_scale, rows, cols, self.key, amax

    def _amax(self, finite_only: bool = False) -> int:
        length = self.x.numel()
        return find_amax((self.x.dtype, finite_only), *self._share(ceil_div(length, SPAN)), self.x, length)

    def _cast_tensor(self, *, amax: int = 0, known_scale: float = 0.0) -> int:
        rows, cols = self.x.shape
        if self.cast.element.packed_bytes(cols) * 8 == cols * self.cast.element.bits:
            rows, cols = 1, rows * cols  # rows without padding join into one
        share = self._share(rows * ceil_div(cols, SPAN))
        variant = self._variant(ragged=cols % LANES != 0)
        return cast_tensor(variant, *share, bits_of(known_scale), *self._buffers(rows, cols, amax))

    def _cast_delayed(self) -> None:
        assert self.cast.delayed is not None
        assert self.scales is not None
        slot, element = self.spec.slot, self.cast.element
        known = 0.0 if (scales := self.state.known_scales) is None else scales.numpy()[slot].item()
        amax = self._cast_tensor(known_scale=known) if known else self._amax(finite_only=True)
        may_redo = self.cast.delayed.overflow == "rescale"
        if not known or (may_redo and np.float32(min(float_of(amax) * known, 1e30)) > element.largest):
            self._cast_tensor(amax=amax)
        for recorded in map(Tensor.numpy, self.state.amaxes):
            recorded[slot] = max(recorded[slot].item(), float_of(amax))
        if element.nan_code is None and self._amax() >= INFINITY:
            self.scales.fill_(math.nan)
            if self.values is not None:
                self.values.fill_(math.nan)

    def _cast_blocks(self) -> None:
        rows, cols = self.x.shape
        tile_rows, tile_cols = block_extent(self.cast, self.x.shape, self.spec.axis)
        buffers = self._buffers(rows, cols, self._amax() if self.cast.scale == "e4m3" else 0)
        if tile_rows == 1 and (tile_cols % LANES == 0 or tile_cols == cols):
            ragged = cols % tile_cols != 0 or cols % LANES != 0
            unrolled = tile_cols if tile_cols <= _LONGEST_UNROLLED_BLOCK and not ragged else 0
            share = self._share(ceil_div(rows * ceil_div(cols, tile_cols), LANES))
            cast_runs(self._variant(ragged, unrolled), *share, tile_cols, *buffers)
            return
        width = min(cols, _STRIP_ELEMENTS // tile_rows)
        if width < min(cols, _NARROWEST_STRIP):  # too tall for the cache, so read long rows instead
            width = ceil_div(cols, worker_count(ceil_div(cols, _NARROWEST_STRIP), rows * cols))
        width = round_up(width, math.lcm(tile_cols, LANES))
        tasks, workers = self._share(ceil_div(rows, tile_rows) * ceil_div(cols, width))
        scratch = self.x.new_empty((workers, 3, width), dtype=torch.float32)
        cast_tiles(
            self._variant(cols % LANES != 0), tasks, workers, tile_rows, tile_cols, width, scratch, *buffers
        )


def cast(x: Tensor, request: CastRequest, state: CastState) -> CastResult:
    """Only a saved operand gets codes. The others go straight to the rounded values that the GEMM reads."""
    operands: list[Operand] = []
    for group in sharing_groups(request.specs):
        first = group[0]
        source = hadamard(x, first.axis) if first.product.rotate else x
        if first.cast is None:
            plain = source.to(request.plain_dtype).float()
            operands += [Dense(plain, spec.axis) for spec in group]
            continue
        saved = [spec.keep for spec in group]
        done = CastLaunch(source, first, state, codes=any(saved), values=not all(saved))
        operands += [
            done.quantized(spec.axis)
            if spec.keep or done.values is None
            else rounded_operand(done.values, first.cast, done.scales, done.tensor_scale, spec.axis)
            for spec in group
        ]
    return operands, reference.column_sums(x, request.sums_dtype)


def kernels(request: CastRequest, device: torch.device) -> dict[str, Kernel]:
    return {"numba": cast}
