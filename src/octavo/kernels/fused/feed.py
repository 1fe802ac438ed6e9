"""An input that is cast once, ahead of the layers that read it.

Its two operands travel between ops as six tensors: the forward product's three, then the three that the
weight gradient keeps. An absent part is an empty tensor.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.plan import plan_for
from octavo.kernels import ops
from octavo.kernels.dispatch import load_backend
from octavo.kernels.fused.route import require_alike
from octavo.kernels.fused_options import Feed
from octavo.kernels.library import register
from octavo.kernels.operands import CastRequest, CastState, Operand
from octavo.kernels.passes import Casts, as_saved, as_source, filled
from octavo.kernels.selection import Kernel

# As in a linear layer's forward pass, the write to `amax` is not declared.
ARGUMENTS = (
    "Tensor? scales, Tensor? amax, Tensor? stream, str? recipe, ScalarType layer_dtype, bool keep, bool real"
)
PARTS = ", ".join(["Tensor"] * 6)


def feed_from(arguments: Sequence[Any], backend: str, source: torch.dtype) -> Feed | None:
    *state, recipe, dtype, keep, real = arguments
    if recipe is None:
        return None
    plan = plan_for(recipe)
    run, uses = Casts(plan, backend, dtype, *state), (plan.x_forward, plan.x_for_weight)[: 1 + keep]
    source = torch.float32 if source == torch.float64 else source
    return Feed(CastRequest(uses, source, run.plain), run.state, real)


def variant_of(feed: Feed | None) -> Hashable:
    return None if feed is None else _described(feed.request, feed.real)


@functools.cache
def _described(request: CastRequest, real: bool) -> str:
    return f"{'and ' * real}codes: " + " and ".join(f"{use} for {use.product}" for use in request.uses)


def handed_over(
    backend: str, feed: Feed | None, y: Tensor | None, operands: list[Operand] | None, like: Tensor
) -> tuple[Tensor, ...]:
    """An op's output, or an empty tensor if nobody wants it, and then the six parts."""
    if feed is None:
        return filled((y, *[None] * 6), like)
    if operands is None:
        assert y is not None
        operands, _ = ops.cast(backend, as_source(y), feed.request, feed.state)
    ready = load_backend(backend).hand_over(operands[0])
    kept = as_saved(operands[1].parts if len(operands) > 1 else None, like)
    return *filled((y if feed.real else None,), like), *as_saved(ready, like), *kept


def output_shapes(arguments: Sequence[Any], backend: str, y: Tensor) -> tuple[Tensor, ...]:
    """What `handed_over` gives for an output like `y`."""
    *_, recipe, dtype, keep, real = arguments
    if recipe is None:
        return filled((y, *[None] * 6), y)
    plan, ops = plan_for(recipe), load_backend(backend)
    ready = ops.empty_handed(
        y.shape, plan.x_forward, Casts(plan, backend, dtype, None, None, None).plain, y.device
    )
    kept = ops.empty_kept(y.shape, plan.x_for_weight, y.device) if keep else (None,) * 3
    return filled((y if real else None, *ready, *kept), y)


def check_feed(kernel: Kernel, arguments: Sequence[Any], feed: Feed, backend: str, y: Tensor) -> None:
    """The codes that a kernel writes must be those of the plain cast of `y`, its own output."""
    ops = load_backend(backend)
    for known_scale in (0.0, 97.0):  # an empty history, and a scale that clips the probe
        scales, stream = y.new_full((6,), known_scale, dtype=torch.float32), y.new_ones(2, dtype=torch.int64)
        state, expected_state = (CastState(scales, torch.zeros_like(scales), stream) for _ in range(2))
        result = kernel(*arguments, feed._replace(state=state))
        if feed.real or result.operands is None:
            require_alike(result.y, y)
        if result.operands is not None:
            twins, _ = ops.cast_twin(y, feed.request, expected_state)
            for operand, twin in zip(result.operands, twins, strict=True):
                require_alike(ops.values(operand), ops.values(twin), outliers=0.002)
            require_alike(state.amax, expected_state.amax)


def _cast_input(x: Tensor, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    return handed_over(backend, feed_from(arguments, backend, x.dtype), x, None, x)[1:]


def _cast_input_shapes(x: Tensor, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    return output_shapes(arguments, backend, x)[1:]


register(
    "cast_input_v1", f"(Tensor x, str backend, {ARGUMENTS}) -> ({PARTS})", _cast_input, _cast_input_shapes
)
