"""The CPU kernel of the Hadamard transform: it multiplies each 16 rows by `diag(signs) · H / 4`.

A vector from each of the 16 rows is loaded, so the butterflies need no shuffles. They are float32 and in the
reference's order, so the bits are the same.
"""

import torch
from torch import Tensor

from octavo.kernels.common.operands import HADAMARD_SIGNS, HADAMARD_SIZE, hadamard_shape
from octavo.kernels.cpu import simd
from octavo.kernels.cpu.elements import Floats, saturate
from octavo.kernels.cpu.launch import Kernel, TaskRange, worker_count
from octavo.kernels.cpu.rows import kernel_dtype
from octavo.kernels.cpu.scratch import scratch_matrix
from octavo.kernels.cpu.simd import F32, LANES, Array, Value


@Kernel
def _transform_rows(
    variant: tuple[torch.dtype, bool, bool],
    assigned: TaskRange,
    x: Value,
    out: Value,
    rows: Value,
    cols: Value,
) -> None:
    dtype, ragged, inverse = variant
    before, after = (
        ((1.0,) * HADAMARD_SIZE, HADAMARD_SIGNS) if inverse else (HADAMARD_SIGNS, (1.0,) * HADAMARD_SIZE)
    )
    source, target = Floats(x, dtype), Array(out, F32)
    for group in simd.loop(assigned.first, assigned.last):
        top = group * HADAMARD_SIZE
        for col in simd.loop(0, cols, LANES):
            mixed = []
            for offset, sign in enumerate(before):
                count = simd.where(top + offset < rows, cols - col, 0) if ragged else None
                mixed.append(source.load((top + offset) * cols + col, count) * (sign / 16))
            for distance in (1, 2, 4, 8):
                mixed = [
                    mixed[row - distance] - mixed[row]
                    if row & distance
                    else mixed[row] + mixed[row + distance]
                    for row in range(HADAMARD_SIZE)
                ]
            for offset, vector in enumerate(mixed):
                # Finite sums saturate, and the second term makes the others NaN.
                result = saturate(vector * (4.0 * after[offset])) + vector * 0.0
                target.store((top + offset) * cols + col, result, cols - col if ragged else None)


def hadamard(x: Tensor, axis: int, inverse: bool = False) -> Tensor:
    if axis == 1:
        return hadamard(x.T.contiguous(), 0, inverse).T.contiguous()
    x = x.to(kernel_dtype(x.dtype))
    rows, cols = x.shape
    transformed = scratch_matrix(*hadamard_shape(x.shape, 0))
    groups, ragged = len(transformed) // HADAMARD_SIZE, rows % HADAMARD_SIZE != 0 or cols % LANES != 0
    _transform_rows(
        (x.dtype, ragged, inverse), groups, worker_count(groups, x.numel()), x, transformed, rows, cols
    )
    return transformed
