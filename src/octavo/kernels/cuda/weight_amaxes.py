"""The Triton kernel that finds max(abs(w)) for the weights of several GEMMs in one launch.

Nothing is rounded. A layer has up to seven weights, and a launch for each would cost the host more than the
reading costs the GPU.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda.amax import FIRST_BLOCK
from octavo.kernels.cuda.elements import magnitude_bits
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.runtime.registry import Kernel

_CHUNK = 8192


@triton.jit
def weight_amaxes_kernel(weights: tl.tuple, workspaces: tl.tensor, CHUNK: tl.constexpr) -> None:
    """A program reduces one chunk, and merges it into its GEMM's workspace with one atomic.

    Each weight comes with its length, its first program and its workspace's offset.
    """
    values, length, first, offset = weights[0]
    for index in tl.static_range(1, len(weights)):
        reached = tl.program_id(0) >= weights[index][2]
        values = tl.where(reached, weights[index][0], values)
        length = tl.where(reached, weights[index][1], length)
        first = tl.where(reached, weights[index][2], first)
        offset = tl.where(reached, weights[index][3], offset)
    start = (tl.program_id(0) - first).to(tl.int64) * CHUNK
    place = start + tl.arange(0, CHUNK)
    chunk = tl.load(values + place, place < length, 0.0).to(tl.float32)
    tl.atomic_max(workspaces + offset, tl.max(magnitude_bits(chunk)), sem="relaxed")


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
