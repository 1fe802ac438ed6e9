"""The launch options of kernels that give a row to each program."""

import functools
from typing import Any

import triton


@functools.lru_cache(maxsize=1024)
def row_options(cols: int, per_thread: int = 16, warps: int = 16) -> dict[str, Any]:
    """Return the options for rows of `cols`, with at most `per_thread` entries in each thread's registers.

    A program holds a row's first `BLOCK` entries. If the row is `LONG`, it reads the others again from cache.
    """
    block = min(max(triton.next_power_of_2(cols), 256), per_thread * 32 * warps)
    used = max(1, block // (32 * per_thread))
    return {"BLOCK": block, "LONG": cols > block, "num_warps": used, "maxnreg": min(255, 2048 // used)}
