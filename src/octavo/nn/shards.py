"""Helpers for parameters that are DTensors. Kernels work on the shard that this rank holds."""

import sys
from typing import Any

from torch import Tensor, nn


def is_dtensor(tensor: Tensor) -> bool:
    """Whether `tensor` is a DTensor. That module is slow to import, and is loaded if any DTensor exists."""
    if type(tensor) in (Tensor, nn.Parameter):
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any, like: Any) -> Tensor:
    """Return what this rank holds of `tensor`, once it is laid out as the parameter `like`."""
    if not is_dtensor(like):
        return tensor.full_tensor() if is_dtensor(tensor) else tensor
    if not is_dtensor(tensor):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        tensor = distribute(tensor, like.device_mesh, like.placements, src_data_rank=None)
    elif tensor.placements != like.placements:  # such as a norm's partial gradient under sequence parallel
        tensor = tensor.redistribute(like.device_mesh, like.placements, async_op=False)
    local = tensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local


def laid_out_as(local: Tensor, like: Any) -> Tensor:
    """Undo `local_part`."""
    if not is_dtensor(like):
        return local
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
