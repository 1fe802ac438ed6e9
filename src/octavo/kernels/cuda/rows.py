"""What the fused kernels' launches share."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.prologues import Prologue

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_maker = functools.cache(Prologue)


def prologue_for(function: str, dtype: torch.dtype, device: torch.device, **options: bool) -> Prologue:
    return _maker(function, _DTYPES[dtype], gpu.architecture(device), **options)


@functools.lru_cache(maxsize=1024)
def row_options(cols: int, per_thread: int = 16, warps: int = 16) -> dict[str, Any]:
    """A program holds a row's first `BLOCK` entries in registers, and reads the rest again from cache."""
    block = min(max(triton.next_power_of_2(cols), 256), per_thread * 32 * warps)
    used = max(1, block // (32 * per_thread))
    return {"BLOCK": block, "LONG": cols > block, "num_warps": used, "maxnreg": min(255, 2048 // used)}
