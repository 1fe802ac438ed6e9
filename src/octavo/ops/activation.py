"""Bias and activation, as two registered ops."""

import functools
from typing import Any

from torch import Tensor

from octavo.kernels.common.fused import Activation, empty_gradients, empty_saved_inputs, halves
from octavo.kernels.reference import activation as definition
from octavo.kernels.runtime.registry import Kernel
from octavo.ops import prequantize
from octavo.ops.casts import filled
from octavo.ops.fused import CHECK_ROWS, check_width, dense, noise, require_alike, run
from octavo.ops.library import register

_OPTIONS = "str function, bool gated, bool compact, str backend"


def _forward(x: Tensor, up: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """The saved codes and scales, the output and the next layer's parts."""
    how, backend = Activation(*rest[:3]), rest[3]
    consumer, (gate, _) = prequantize.consumer_from(rest[4:], backend, x.dtype), halves(x, up, how.gated)
    variant, check = (how, prequantize.variant_of(consumer)), functools.partial(_check_forward, backend)
    done = run(
        ("activation", "forward"), backend, gate, variant, check, *map(dense, (x, up, bias)), how, consumer
    )
    return *filled((done.codes, done.scales), x), *prequantize.with_operands(
        backend, consumer, done.y, done.operands, x
    )


def _backward(g: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    tensors, how, (backend, packed) = map(dense, (g, *rest[:3])), Activation(*rest[3:6]), rest[6:]
    return filled(
        run(("activation", "backward"), backend, g, (how, packed), _check_backward, *tensors, how, packed), g
    )


def _sample(like: Tensor, cols: int, bias: Tensor | None, how: Activation, packed: bool) -> tuple[Any, ...]:
    cols = check_width(cols)
    up = noise(like, CHECK_ROWS, cols, salt=1) if how.gated and not packed else None
    return noise(like, CHECK_ROWS, cols * (1 + packed)), up, noise(bias, cols * (1 + how.gated), salt=2), how


def _check_forward(backend: str, kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    x, up, bias, how, consumer = arguments
    sample = _sample(x, halves(x, up, how.gated)[0].shape[1], bias, how, how.gated and up is None)
    actual = kernel(*sample, None)
    for own, expected in zip(actual[:3], fallback(*sample, None), strict=False):
        require_alike(own, expected)
    if consumer is not None:
        prequantize.check_consumer_cast(kernel, sample, consumer, backend, actual.y)


def _check_backward(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    g, _, _, bias, how, packed = arguments
    first, second, bias, _ = _sample(g, g.shape[1], bias, how, packed)
    if how.compact:
        _, first, second, _ = definition.forward(first, second, bias, how, None)
    sample = (noise(g, CHECK_ROWS, check_width(g.shape[1]), salt=3), first, second, bias, how, packed)
    for actual, expected in zip(kernel(*sample), fallback(*sample), strict=True):
        require_alike(actual, expected)


def _forward_shapes(x: Tensor, up: Tensor | None, _: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    how = Activation(*rest[:3])
    y = x.new_empty(halves(x, up, how.gated)[0].shape)
    saved = empty_saved_inputs(y, how.gated) if how.compact else (None, None)
    return *filled(saved, x), *prequantize.output_shapes(rest[4:], rest[3], y)


def _backward_shapes(g: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return filled(empty_gradients(g, Activation(*rest[3:6]).gated, rest[7]), g)


register(
    "activation_forward_v1",
    f"(Tensor x, Tensor? up, Tensor? bias, {_OPTIONS}, {prequantize.ARGUMENTS})"
    f" -> (Tensor, Tensor, Tensor, {prequantize.PARTS})",
    _forward,
    _forward_shapes,
)
register(
    "activation_backward_v1",
    f"(Tensor g, Tensor first, Tensor? second, Tensor? bias, {_OPTIONS}, bool packed) -> (Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
