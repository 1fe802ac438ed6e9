"""The fused softmax, as two registered ops. `kernels/reference/softmax.py` has the formula."""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.runtime.registry import Kernel
from octavo.ops.fused import run
from octavo.ops.library import register
from octavo.ops.self_check import check_row_width, random_like, require_alike


def spread_mask(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Broadcast a mask to `shape` with contiguous rows. Kernels follow the strides of its other axes."""
    if mask is None:
        return None
    if mask.dtype == torch.float64:
        mask = mask.float()
    own = mask[tuple(slice(None) if step else slice(1) for step in mask.stride())]
    return own.expand(*own.shape[:-1], shape[-1]).contiguous().expand(shape)


def _forward(
    x: Tensor, mask: Tensor | None, scale: float, causal: bool, dtype: torch.dtype, backend: str
) -> Tensor:
    arguments = x.contiguous(), mask if x.dtype == torch.float64 else spread_mask(mask, x.shape)
    variant = causal, dtype
    return run(("softmax", "forward"), backend, x, variant, _check_forward, *arguments, scale, *variant)


def _backward(g: Tensor, y: Tensor, scale: float, causal: bool, dtype: torch.dtype, backend: str) -> Tensor:
    arguments, variant = (g.contiguous(), y.contiguous()), (causal, dtype)
    return run(("softmax", "backward"), backend, g, variant, _check_backward, *arguments, scale, *variant)


def _check_shape(like: Tensor) -> tuple[int, ...]:
    return 2, 1, 18, check_row_width(like.shape[-1])


def _check_forward(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    x, mask, _, *options = arguments
    sample = (random_like(x, *_check_shape(x)), random_like(mask, *_check_shape(x), salt=1), 0.7, *options)
    require_alike(kernel(*sample), fallback(*sample))


def _check_backward(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    g, _, _, causal, dtype = arguments
    probs = random_like(g, *_check_shape(g), salt=1).abs() / 64
    sample = (random_like(g, *_check_shape(g)), probs.tril() if causal else probs, 0.7, causal, dtype)
    require_alike(kernel(*sample), fallback(*sample))


forward = register("softmax_forward_v1", _forward, lambda op: op.x.new_empty(op.x.shape, dtype=op.dtype))
backward = register("softmax_backward_v1", _backward, lambda op: op.g.new_empty(op.g.shape, dtype=op.dtype))
