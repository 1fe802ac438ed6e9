"""The layout of a grouped GEMM, in which each group of rows has its own weight, as experts do.

Each group is padded with zeros to a multiple of every block size and of the Hadamard transform's. So one cast
of the whole matrix starts new blocks at each group. The padded height is an upper bound that the host knows
without reading the group sizes from the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec
from octavo.kernels.common.operands import HADAMARD_SIZE, Operand, round_up


def padded_height(rows: int, groups: int, multiple: int) -> int:
    return (rows + groups * (multiple - 1)) // multiple * multiple


class Groups(NamedTuple):
    """The sizes of the groups, and the multiple that each is padded to."""

    sizes: Tensor  # int32 or int64, on the rows' device
    rows: int  # the sum of the sizes
    multiple: int

    @property
    def height(self) -> int:
        return padded_height(self.rows, len(self.sizes), self.multiple)

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Yield each group's first row, first padded row and size. This reads the sizes on the host."""
        first = padded = 0
        for size in self.sizes.tolist():
            yield first, padded, size
            first, padded = first + size, padded + round_up(size, self.multiple)


class GroupedOperand(NamedTuple):
    """A cast matrix. `scales`, [groups, columns], is set if each group has its own column scales."""

    matrix: Operand
    scales: Tensor | None = None


Window = tuple[slice, slice]  # a part of an operand: along its other axis, then along the summed one


class GroupedGemm(NamedTuple):
    """One of a grouped layer's three GEMMs. The weights are stacked, with `pitch` rows for each group."""

    role: str  # "forward", "grad_input" or "grad_weight"
    specs: tuple[OperandSpec, OperandSpec]
    hadamard: bool
    groups: Groups
    out_features: int
    in_features: int
    pitch: int
    plain: torch.dtype
    dtype: torch.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.role == "grad_weight":
            return len(self.groups.sizes), self.out_features, self.in_features
        return self.groups.rows, self.out_features if self.role == "forward" else self.in_features

    def depth(self, summed: int) -> int:
        """Return the length of the sum, which includes the padding of a Hadamard transform."""
        return round_up(summed, HADAMARD_SIZE) if self.hadamard else summed

    def pieces(self) -> Iterator[tuple[int, slice | int, Window, Window]]:
        """Yield, for each group with rows, its index and its part of the result and of each operand."""
        outs, ins = slice(self.out_features), slice(self.in_features)
        for group, (first, padded, size) in enumerate(self.groups.spans()):
            if size == 0:
                continue
            target, rows, top = slice(first, first + size), slice(padded, padded + size), group * self.pitch
            if self.role == "forward":  # [rows, in] · [out, in]ᵀ
                summed = slice(self.depth(self.in_features))
                yield group, target, (rows, summed), (slice(top, top + self.out_features), summed)
            elif self.role == "grad_input":  # [rows, out] · [out, in]
                depth = self.depth(self.out_features)
                yield group, target, (rows, slice(depth)), (ins, slice(top, top + depth))
            else:  # [rows, out]ᵀ · [rows, in]
                summed = slice(padded, padded + self.depth(size))
                yield group, group, (outs, summed), (ins, summed)
