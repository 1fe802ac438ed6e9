"""Bias and activation, as two registered ops."""

import functools
from typing import Any

from torch import Tensor

from octavo.kernels.fused import feed as feeding
from octavo.kernels.fused.route import PROBE_ROWS, dense, noise, probe_width, require_alike, run
from octavo.kernels.fused_options import Activation, empty_gradients, empty_saved, halves
from octavo.kernels.library import register
from octavo.kernels.passes import filled
from octavo.kernels.reference import activation as definition
from octavo.kernels.selection import Kernel

_OPTIONS = "str function, bool gated, bool compact, str backend"


def _forward(x: Tensor, up: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """The saved codes and scales, the output and the next layer's parts."""
    how, backend = Activation(*rest[:3]), rest[3]
    feed, (gate, _) = feeding.feed_from(rest[4:], backend, x.dtype), halves(x, up, how.gated)
    variant, check = (how, feeding.variant_of(feed)), functools.partial(_check_forward, backend)
    done = run(
        ("activation", "forward"), backend, gate, variant, check, *map(dense, (x, up, bias)), how, feed
    )
    return *filled((done.codes, done.scales), x), *feeding.handed_over(
        backend, feed, done.y, done.operands, x
    )


def _backward(g: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    tensors, how, (backend, packed) = map(dense, (g, *rest[:3])), Activation(*rest[3:6]), rest[6:]
    return filled(
        run(("activation", "backward"), backend, g, (how, packed), _check_backward, *tensors, how, packed), g
    )


def _probe(like: Tensor, cols: int, bias: Tensor | None, how: Activation, packed: bool) -> tuple[Any, ...]:
    cols = probe_width(cols)
    up = noise(like, PROBE_ROWS, cols, salt=1) if how.gated and not packed else None
    return noise(like, PROBE_ROWS, cols * (1 + packed)), up, noise(bias, cols * (1 + how.gated), salt=2), how


def _check_forward(backend: str, kernel: Kernel, twin: Kernel, arguments: tuple[Any, ...]) -> None:
    x, up, bias, how, feed = arguments
    probe = _probe(x, halves(x, up, how.gated)[0].shape[1], bias, how, how.gated and up is None)
    actual = kernel(*probe, None)
    for own, expected in zip(actual[:3], twin(*probe, None), strict=False):
        require_alike(own, expected)
    if feed is not None:
        feeding.check_feed(kernel, probe, feed, backend, actual.y)


def _check_backward(kernel: Kernel, twin: Kernel, arguments: tuple[Any, ...]) -> None:
    g, _, _, bias, how, packed = arguments
    first, second, bias, _ = _probe(g, g.shape[1], bias, how, packed)
    if how.compact:
        _, first, second, _ = definition.forward(first, second, bias, how, None)
    probe = (noise(g, PROBE_ROWS, probe_width(g.shape[1]), salt=3), first, second, bias, how, packed)
    for actual, expected in zip(kernel(*probe), twin(*probe), strict=True):
        require_alike(actual, expected)


def _forward_shapes(x: Tensor, up: Tensor | None, _: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    how = Activation(*rest[:3])
    y = x.new_empty(halves(x, up, how.gated)[0].shape)
    saved = empty_saved(y, how.gated) if how.compact else (None, None)
    return *filled(saved, x), *feeding.output_shapes(rest[4:], rest[3], y)


def _backward_shapes(g: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return filled(empty_gradients(g, Activation(*rest[3:6]).gated, rest[7]), g)


register(
    "activation_forward_v1",
    f"(Tensor x, Tensor? up, Tensor? bias, {_OPTIONS}, {feeding.ARGUMENTS})"
    f" -> (Tensor, Tensor, Tensor, {feeding.PARTS})",
    _forward,
    _forward_shapes,
)
register(
    "activation_backward_v1",
    f"(Tensor g, Tensor first, Tensor? second, Tensor? bias, {_OPTIONS}, bool packed) -> (Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
