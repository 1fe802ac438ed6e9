"""Scaled, masked softmax of [batch, heads, queries, keys], as two registered ops."""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.runtime.registry import Kernel
from octavo.ops.fused import check_width, noise, require_alike, run
from octavo.ops.library import register

_OPTIONS = "float scale, bool causal, ScalarType dtype, str backend"


def spread_mask(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Kernels step through a mask's first three axes by their strides, and read its rows whole."""
    if mask is None:
        return None
    if mask.dtype == torch.float64:
        mask = mask.float()
    own = mask[tuple(slice(None) if step else slice(1) for step in mask.stride())]
    return own.expand(*own.shape[:-1], shape[-1]).contiguous().expand(shape)


def _forward(x: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    *options, backend = rest
    if x.dtype != torch.float64:
        mask = spread_mask(mask, x.shape)
    return run(
        ("softmax", "forward"), backend, x, tuple(options[1:]), _check_forward, x.contiguous(), mask, *options
    )


def _backward(g: Tensor, y: Tensor, *rest: Any) -> Tensor:
    *options, backend = rest
    tensors = g.contiguous(), y.contiguous()
    return run(("softmax", "backward"), backend, g, tuple(options[1:]), _check_backward, *tensors, *options)


def _check_shape(like: Tensor) -> tuple[int, ...]:
    return 2, 1, 18, check_width(like.shape[-1])


def _check_forward(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    x, mask, _, *options = arguments
    sample = (noise(x, *_check_shape(x)), noise(mask, *_check_shape(x), salt=1), 0.7, *options)
    require_alike(kernel(*sample), fallback(*sample))


def _check_backward(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    g, _, _, causal, dtype = arguments
    shares = noise(g, *_check_shape(g), salt=1).abs() / 64
    sample = (noise(g, *_check_shape(g)), shares.tril() if causal else shares, 0.7, causal, dtype)
    require_alike(kernel(*sample), fallback(*sample))


def _shapes(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=rest[-2])


forward = register("softmax_forward_v1", f"(Tensor x, Tensor? mask, {_OPTIONS}) -> Tensor", _forward, _shapes)
backward = register("softmax_backward_v1", f"(Tensor g, Tensor y, {_OPTIONS}) -> Tensor", _backward, _shapes)
