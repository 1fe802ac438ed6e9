"""Pads each expert's rows to a multiple, and removes that padding. Octavo's own GEMMs need none."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError, require_integer
from octavo.te.context import autocast, region

# By how a recipe's name starts, which holds for Transformer Engine's classes and for Octavo's presets.
_ALIGNMENTS = {"mx": 32, "nv": 128}


class _Aligned(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        if align_size is not None:
            require_integer("align_size", align_size, 1, 2**31)
        self.num_gemms, self.align_size = num_gemms, align_size

    def _sizes(self, inp: Tensor, m_splits: Sequence[int], is_padded: bool) -> tuple[list[int], list[int]]:
        """Return each group's rows without and with padding."""
        if self.align_size is None:
            with autocast(recipe=region().recipe):  # outside a region, the default recipe decides
                self.align_size = _ALIGNMENTS.get(getattr(region().recipe, "name", "")[:2].lower(), 16)
        sizes = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
        padded = [size + -size % self.align_size for size in sizes]
        rows = sum(padded if is_padded else sizes)
        if len(sizes) != self.num_gemms or min(sizes, default=0) < 0 or rows != inp.shape[:-1].numel():
            raise TensorError(
                f"m_splits={sizes} stands for {rows} rows, and the input has the shape {list(inp.shape)}; "
                f"give the unpadded rows of each of the {self.num_gemms} groups."
            )
        return sizes, padded


class Fp8Padding(_Aligned):
    """Appends rows of zeros to each group of a `GroupedLinear`'s input.

    Args:
        num_gemms: The number of groups.
        align_size: The number of which each group's rows become a multiple. By default the first pass's
            recipe sets it: 32 for MXFP8, 128 for NVFP4, and otherwise 16.
    """

    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Return the padded rows, and how many each group has. `m_splits` says how many it had."""
        sizes, padded = self._sizes(inp, m_splits, False)
        if sizes == padded:
            return inp, padded
        groups = inp.flatten(0, -2).split(sizes)
        zeros = inp.new_zeros(self.align_size or 0, inp.shape[-1])
        pairs = [(group, zeros[: size - len(group)]) for group, size in zip(groups, padded, strict=True)]
        return torch.cat([part for pair in pairs for part in pair]), padded


class Fp8Unpadding(_Aligned):
    """Removes the rows that `Fp8Padding` added.

    Args:
        num_gemms, align_size: As in `Fp8Padding`.
    """

    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """Return the rows without padding. `m_splits` is what `Fp8Padding` was given."""
        sizes, padded = self._sizes(inp, m_splits, True)
        if sizes == padded:
            return inp
        parts = [part for size, whole in zip(sizes, padded, strict=True) for part in (size, whole - size)]
        return torch.cat(inp.flatten(0, -2).split(parts)[::2])
