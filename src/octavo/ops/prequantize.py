"""An input that is cast once, ahead of the layers that read it.

Its two operands travel between ops as six tensors: the forward GEMM's three, then the three that the
weight gradient keeps. An absent part is an empty tensor.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.plan import plan_for
from octavo.kernels.common.fused import ConsumerCast
from octavo.kernels.common.operands import CastRequest, CastState, Operand
from octavo.kernels.runtime.backends import load_backend
from octavo.kernels.runtime.registry import Kernel
from octavo.ops.casts import Casts, as_saved, as_source, filled
from octavo.ops.fused import require_alike
from octavo.ops.library import register
from octavo.ops.quantize import cast_matrix

# As in a linear layer's forward pass, the write to `amax` is not declared.
ARGUMENTS = (
    "Tensor? scales, Tensor? amax, Tensor? rng, str? recipe, ScalarType layer_dtype, bool keep, bool real"
)
PARTS = ", ".join(["Tensor"] * 6)


def consumer_from(arguments: Sequence[Any], backend: str, source: torch.dtype) -> ConsumerCast | None:
    *state, recipe, dtype, keep, real = arguments
    if recipe is None:
        return None
    plan = plan_for(recipe)
    run, specs = Casts(plan, backend, dtype, *state), (plan.x_forward, plan.x_for_weight)[: 1 + keep]
    source = torch.float32 if source == torch.float64 else source
    return ConsumerCast(CastRequest(specs, source, run.plain), run.state, real)


def variant_of(consumer: ConsumerCast | None) -> Hashable:
    return None if consumer is None else _described(consumer.request, consumer.real)


@functools.cache
def _described(request: CastRequest, real: bool) -> str:
    return f"{'and ' * real}codes: " + " and ".join(f"{spec} for {spec.product}" for spec in request.specs)


def with_operands(
    backend: str,
    consumer: ConsumerCast | None,
    y: Tensor | None,
    operands: list[Operand] | None,
    like: Tensor,
) -> tuple[Tensor, ...]:
    """An op's output, or an empty tensor if nobody wants it, and then the six parts."""
    if consumer is None:
        return filled((y, *[None] * 6), like)
    if operands is None:
        assert y is not None
        operands, _ = cast_matrix(backend, as_source(y), consumer.request, consumer.state)
    ready = load_backend(backend).to_parts(operands[0])
    saved = as_saved(operands[1].parts if len(operands) > 1 else None, like)
    return *filled((y if consumer.real else None,), like), *as_saved(ready, like), *saved


def output_shapes(arguments: Sequence[Any], backend: str, y: Tensor) -> tuple[Tensor, ...]:
    """What `with_operands` gives for an output like `y`."""
    *_, recipe, dtype, keep, real = arguments
    if recipe is None:
        return filled((y, *[None] * 6), y)
    plan, ops = plan_for(recipe), load_backend(backend)
    ready = ops.empty_parts(
        y.shape, plan.x_forward, Casts(plan, backend, dtype, None, None, None).plain, y.device
    )
    saved = ops.empty_saved(y.shape, plan.x_for_weight, y.device) if keep else (None,) * 3
    return filled((y if real else None, *ready, *saved), y)


def check_consumer_cast(
    kernel: Kernel, arguments: Sequence[Any], consumer: ConsumerCast, backend: str, y: Tensor
) -> None:
    """The codes that a kernel writes must be those of the plain cast of `y`, its own output."""
    ops = load_backend(backend)
    for known_scale in (0.0, 97.0):  # an empty history, and a scale that clips the self-check
        scales, rng = y.new_full((6,), known_scale, dtype=torch.float32), y.new_ones(2, dtype=torch.int64)
        state, expected_state = (CastState(scales, torch.zeros_like(scales), rng) for _ in range(2))
        result = kernel(*arguments, consumer._replace(state=state))
        if consumer.real or result.operands is None:
            require_alike(result.y, y)
        if result.operands is not None:
            references, _ = ops.reference_cast(y, consumer.request, expected_state)
            for operand, fallback in zip(result.operands, references, strict=True):
                require_alike(ops.values(operand), ops.values(fallback), outliers=0.002)
            require_alike(state.amax, expected_state.amax)


def _cast_input(x: Tensor, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    return with_operands(backend, consumer_from(arguments, backend, x.dtype), x, None, x)[1:]


def _cast_input_shapes(x: Tensor, backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    return output_shapes(arguments, backend, x)[1:]


register(
    "cast_input_v1", f"(Tensor x, str backend, {ARGUMENTS}) -> ({PARTS})", _cast_input, _cast_input_shapes
)
