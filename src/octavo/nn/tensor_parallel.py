"""A linear map of DTensors: each rank multiplies the shards that it holds, under scales of its own."""

from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

from octavo.core.errors import TensorError
from octavo.nn.shards import is_dtensor


def sharded_linear(
    x: Any, weight: Any, bias: Any, local_linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
) -> Tensor:
    """Return a DTensor that is laid out as `torch.nn.functional.linear` would lay it out."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    if not all(is_dtensor(each) and each.device_mesh == weight.device_mesh for each in operands):
        raise TensorError(
            "A layer's input, weight and bias must be DTensors on one mesh, or all plain tensors; use "
            "parallelize_module, and call a model that fully_shard has sharded through its root."
        )
    import torch.distributed.tensor as dt  # slow to import, and loaded by now

    mesh, last = weight.device_mesh, x.ndim - 1
    whole, summed = dt.Replicate(), dt.Partial()
    # For each axis of the mesh: the layouts of x, its gradient, w, its gradient, the bias, its gradient, y.
    layouts: list[tuple[Any, ...]] = []
    for x_layout, w_layout in zip(x.placements, weight.placements, strict=True):
        # Column parallel, row parallel, sequence parallel, and replicated, in that order.
        if w_layout == dt.Shard(0):
            layouts.append((whole, summed, w_layout, w_layout, w_layout, w_layout, dt.Shard(last)))
        elif w_layout == dt.Shard(1):
            layouts.append((dt.Shard(last), dt.Shard(last), w_layout, w_layout, whole, whole, summed))
        elif x_layout.is_shard() and x_layout.dim != last:
            layouts.append((x_layout, x_layout, whole, summed, whole, summed, x_layout))
        else:
            layouts.append((whole,) * 7)
    *wanted, y_layout = zip(*layouts, strict=True)
    local = [_local(each, wanted[2 * index], wanted[2 * index + 1]) for index, each in enumerate(operands)]
    local_bias = None if bias is None else local[2]
    if local_bias is not None and any(
        layout == summed and place > 0 for layout, place in zip(y_layout, mesh.get_coordinate(), strict=True)
    ):
        local_bias = local_bias - local_bias.detach()  # one rank adds it, and all get its gradient
    y = local_linear(local[0], local[1], local_bias)
    shape = Size((*x.shape[:-1], weight.shape[0]))
    stride = y.new_empty(shape, device="meta").stride()
    return dt.DTensor.from_local(y, mesh, y_layout, shape=shape, stride=stride)


def _local(tensor: Any, layout: tuple[Any, ...], grad_layout: tuple[Any, ...]) -> Tensor:
    if tensor.placements != layout:
        tensor = tensor.redistribute(placements=layout)
    return tensor.to_local(grad_placements=grad_layout)
