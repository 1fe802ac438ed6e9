"""Memory for operands that live only as long as one GEMM.

The allocator returns such large blocks to the operating system, and faulting their pages in again takes
longer than the cast that fills them. So a few are kept, up to 128 MiB.
"""

import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_SMALLEST, _LARGEST = 1 << 16, 1 << 23  # in float32 elements
_ALIGNMENT = 16  # one cache line

_idle: deque[np.ndarray] = deque(maxlen=4)


def scratch_matrix(rows: int, cols: int) -> Tensor:
    """Return an uninitialised float32 matrix, whose memory is reused once its last view is gone."""
    count = rows * cols
    if count < _SMALLEST:
        return torch.empty((rows, cols), dtype=torch.float32, device="cpu")
    block = _block(count + _ALIGNMENT)
    start = -block.ctypes.data // 4 % _ALIGNMENT
    borrowed = block[start : start + count].reshape(rows, cols)
    if count <= _LARGEST:
        weakref.finalize(borrowed, _idle.append, block)
    return torch.from_numpy(borrowed)


def release_scratch() -> None:
    _idle.clear()


def _block(count: int) -> np.ndarray:
    """Return the block that was used last, and so may be in cache, or a new one if that is too small."""
    try:
        if count <= _LARGEST + _ALIGNMENT and len(block := _idle.pop()) >= count:
            return block
    except IndexError:
        pass
    return np.empty(count, np.float32)  # NumPy asks for huge pages, which fault 512 times less often
