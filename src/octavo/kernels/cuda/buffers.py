"""Allocating a plan's buffers.

`torch.empty` parses its arguments and goes through the dispatcher, which takes three times as long as the
allocation. Inductor's generated code avoids that by the functions below, and so do plans.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

Allocator = Callable[[], Tensor]

_DIRECT = {kind: getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None) for kind in ("cpu", "cuda")}


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Allocator:
    """Gives a function that makes an uninitialised, contiguous tensor."""
    public = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if (empty_strided := _DIRECT.get(device.type)) is None:
        return public
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    direct = functools.partial(empty_strided, tuple(shape), tuple(strides), dtype)
    if device.type == "cpu":
        return direct
    index = device.index
    return lambda: direct() if torch._C._cuda_getDevice() == index else public()
