"""The amaxes of several GEMMs' weights, in one launch."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda.amax import FIRST_BLOCK, weight_amaxes_kernel
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.runtime.registry import Kernel

_CHUNK = 8192


class _Plan:
    def __init__(self, lengths: Sequence[Sequence[int]], device: torch.device) -> None:
        """`lengths` has, for each GEMM, the elements of each of its weights."""
        flat = [(length, FIRST_BLOCK.value * gemm) for gemm, own in enumerate(lengths) for length in own]
        *firsts, self._programs = [0, *itertools.accumulate(ceil_div(length, _CHUNK) for length, _ in flat)]
        self._columns = [length for length, _ in flat], firsts, [offset for _, offset in flat]
        self._shape, self._device = (len(lengths), FIRST_BLOCK.value), device
        self._launch = launcher(weight_amaxes_kernel, device, _CHUNK, num_warps=4)

    def __call__(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        workspaces = torch.zeros(self._shape, dtype=torch.int32, device=self._device)
        self._launch(self._programs, tuple(zip(weights, *self._columns, strict=True)), workspaces)
        return workspaces.unbind()


def kernels() -> dict[str, Kernel]:
    return {"triton": _Plan}
