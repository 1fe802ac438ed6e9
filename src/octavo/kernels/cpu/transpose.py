"""Transposes a batch of float32 matrices through registers, several times as fast as PyTorch's copy."""

from torch import Tensor

from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.launch import Kernel, TaskRange, worker_count
from octavo.kernels.cpu.simd import F32, Array, Value

TILE = 8
_SQUARE = 64  # of tiles whose cache lines are used whole before they leave


def transposed(vectors: list[Value]) -> list[Value]:
    """Transpose eight vectors of eight lanes, with three rounds of shuffles."""
    for distance in (1, 2, 4):
        low = [lane + (TILE - distance if lane & distance else 0) for lane in range(TILE)]
        high = [lane + distance for lane in low]
        vectors = [
            vectors[row - distance].pick(high, vectors[row])
            if row & distance
            else vectors[row].pick(low, vectors[row + distance])
            for row in range(TILE)
        ]
    return vectors


@Kernel
def _transpose(_: None, assigned: TaskRange, x: Value, y: Value, rows: Value, cols: Value) -> None:
    source, target = Array(x, F32), Array(y, F32)
    down, across = ((size + (_SQUARE - 1)) // _SQUARE for size in (rows, cols))
    for task in simd.loop(assigned.first, assigned.last):
        start = task // (down * across) * rows * cols
        top, left = task // across % down * _SQUARE, task % across * _SQUARE
        for tile_col in simd.loop(left, simd.minimum(left + _SQUARE, cols), TILE):
            for tile_row in simd.loop(top, simd.minimum(top + _SQUARE, rows), TILE):
                # A last tile overlaps the one before it, and writes the same values again.
                row, col = simd.minimum(tile_row, rows - TILE), simd.minimum(tile_col, cols - TILE)
                tile = [source.load(start + (row + at) * cols + col, lanes=TILE) for at in range(TILE)]
                for at, vector in enumerate(transposed(tile)):
                    target[start + (col + at) * rows + row] = vector


def transpose_into(target: Tensor, source: Tensor) -> Tensor:
    """Transpose `source`, [batch, rows, cols]. Both are contiguous, and at least a tile each way."""
    batch, rows, cols = source.shape
    tasks = batch * ceil_div(rows, _SQUARE) * ceil_div(cols, _SQUARE)
    _transpose(None, tasks, worker_count(tasks, source.numel()), source, target, rows, cols)
    return target
