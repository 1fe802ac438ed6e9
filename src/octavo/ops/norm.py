"""LayerNorm and RMSNorm, as two registered ops."""

import functools
from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.fused import Norm
from octavo.kernels.reference import norm as definition
from octavo.kernels.runtime.registry import Kernel
from octavo.ops import prequantize
from octavo.ops.casts import filled
from octavo.ops.fused import CHECK_ROWS, check_width, dense, noise, require_alike, run
from octavo.ops.library import register

_OPTIONS = "float eps, bool centred, bool zero_centred, ScalarType dtype, bool compact, str backend"


def _forward(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The residual sum, the moments, the saved codes, the output and the next layer's parts."""
    tensors, norm, backend = [dense(tensor) for tensor in (x, *rest[:3])], Norm(*rest[3:8]), rest[8]
    consumer = prequantize.consumer_from(rest[9:], backend, norm.dtype)
    variant, check = (
        (norm._replace(eps=0), prequantize.variant_of(consumer)),
        functools.partial(_check_forward, backend),
    )
    done = run(("norm", "forward"), backend, x, variant, check, *tensors, norm, consumer)
    return *filled((done.total, done.moments, done.saved), x), *prequantize.with_operands(
        backend, consumer, done.y, done.operands, x
    )


def _backward(g: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    tensors, norm = [dense(tensor) for tensor in (g, *rest[:4])], Norm(*rest[4:9])
    return run(("norm", "backward"), rest[9], g, norm._replace(eps=0), _check_backward, *tensors, norm)


def _check_forward(backend: str, kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    x, residual, weight, bias, norm, consumer = arguments
    cols = check_width(x.shape[1])
    sample = (
        *(noise(x, CHECK_ROWS, cols) + 1, noise(residual, CHECK_ROWS, cols, salt=1)),
        *(noise(weight, cols, salt=2), noise(bias, cols, salt=3), norm._replace(eps=0.1)),
    )
    actual, expected = kernel(*sample, None), fallback(*sample, None)
    require_alike(actual.y, expected.y)
    require_alike(actual.total, expected.total)
    require_alike(actual.moments[:, 2], expected.moments[:, 2])
    require_alike(actual.saved, expected.saved, outliers=0.002)
    if consumer is not None:
        prequantize.check_consumer_cast(kernel, sample, consumer, backend, actual.y)


def _check_backward(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    g, g_total, _, _, weight, norm = arguments
    cols = check_width(g.shape[1])
    x, weight = noise(g, CHECK_ROWS, cols).to(norm.dtype) + 1, noise(weight, cols, salt=1)
    done = definition.forward(x, None, weight, None, norm._replace(eps=4.0), None)
    incoming = noise(g, CHECK_ROWS, cols, salt=2), noise(g_total, CHECK_ROWS, cols, salt=3)
    sample = (*incoming, done.saved if norm.compact else x, done.moments, weight, norm)
    for actual, expected in zip(kernel(*sample), fallback(*sample), strict=True):
        require_alike(actual, expected)


def _moments_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _forward_shapes(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    norm = Norm(*rest[2:7])
    own = (
        None if residual is None else x.new_empty(x.shape),
        x.new_empty((x.shape[0], 3), dtype=_moments_dtype(x)),
        x.new_empty(x.shape, dtype=torch.uint8) if norm.compact else None,
    )
    y, *parts = prequantize.output_shapes(rest[8:], rest[7], x.new_empty(x.shape, dtype=norm.dtype))
    return *filled(own, x), y, *parts


def _backward_shapes(g: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return g.new_empty(g.shape, dtype=Norm(*rest[4:9]).dtype), rest[2].new_empty((2, g.shape[1]))


register(
    "norm_forward_v1",
    f"(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, {_OPTIONS}, {prequantize.ARGUMENTS})"
    f" -> (Tensor, Tensor, Tensor, Tensor, {prequantize.PARTS})",
    _forward,
    _forward_shapes,
)
register(
    "norm_backward_v1",
    f"(Tensor g, Tensor? g_total, Tensor kept, Tensor moments, Tensor? weight, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
