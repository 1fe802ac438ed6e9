"""Rows that come in groups, each with a weight of its own, and how they lie while they are cast.

Each group is padded with zeros to a multiple of every block and rotation, so one cast of the whole matrix
restarts those at each group. The padded height is an upper bound, which the host knows without the sizes.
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
    sizes: Tensor  # int32 or int64, on the rows' device
    rows: int  # the sum of the sizes
    multiple: int

    @property
    def height(self) -> int:
        return padded_height(self.rows, len(self.sizes), self.multiple)

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Each group's first row, first padded row and size. It reads the sizes on the host."""
        first = padded = 0
        for size in self.sizes.tolist():
            yield first, padded, size
            first, padded = first + size, padded + round_up(size, self.multiple)


class GroupedOperand(NamedTuple):
    """`scales`, [groups, columns], is set where each group has its own scale for each column."""

    matrix: Operand
    scales: Tensor | None = None


Window = tuple[slice, slice]  # of an operand: its other axis, then its summed one


class Task(NamedTuple):
    """One of the three GEMMs. The weights are stacked into one matrix, `pitch` rows for each group."""

    product: str
    specs: tuple[OperandSpec, OperandSpec]
    rotated: bool
    groups: Groups
    out_features: int
    in_features: int
    pitch: int
    plain: torch.dtype
    dtype: torch.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.product == "grad_weight":
            return len(self.groups.sizes), self.out_features, self.in_features
        return self.groups.rows, self.out_features if self.product == "forward" else self.in_features

    def depth(self, summed: int) -> int:
        """A Hadamard transform spreads values into its padding."""
        return round_up(summed, HADAMARD_SIZE) if self.rotated else summed

    def pieces(self) -> Iterator[tuple[int, slice | int, Window, Window]]:
        """For each group that has rows: its index, its part of the result, and its part of each operand."""
        outs, ins = slice(self.out_features), slice(self.in_features)
        for group, (first, padded, size) in enumerate(self.groups.spans()):
            if size == 0:
                continue
            target, rows, top = slice(first, first + size), slice(padded, padded + size), group * self.pitch
            if self.product == "forward":  # [rows, in] · [out, in]ᵀ
                summed = slice(self.depth(self.in_features))
                yield group, target, (rows, summed), (slice(top, top + self.out_features), summed)
            elif self.product == "grad_input":  # [rows, out] · [out, in]
                depth = self.depth(self.out_features)
                yield group, target, (rows, slice(depth)), (ins, slice(top, top + depth))
            else:  # [rows, out]ᵀ · [rows, in]
                summed = slice(padded, padded + self.depth(size))
                yield group, group, (outs, summed), (ins, summed)
