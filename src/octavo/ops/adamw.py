"""The op that takes an AdamW step for many parameters at once."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from octavo.kernels.common.adamw import Formats, Hyperparameters, ParameterState
from octavo.kernels.reference import adamw as definition
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name, kernels_of

_CHECK_LENGTHS = (2085, 1, 77)


def update(batch: Sequence[ParameterState], kind: Formats, settings: Hyperparameters) -> None:
    """Update all parameters of `batch` in place. Their tensors must be on one device."""
    device = batch[0].weight.device
    _plan(backend_name(device), kind, device)(batch, kind, settings)


@registry.planner
def _plan(backend: str, kind: Formats, device: torch.device) -> registry.Kernel:
    def describe() -> registry.Entry:
        variant = f"{backend}, {kind.state_format}, {kind.weight_dtype}/{kind.grad_dtype}".replace(
            "torch.", ""
        )
        kernels = kernels_of(backend, "adamw")
        check = functools.partial(_check, kind, device)
        return registry.Entry("adamw", variant, device, kernels, definition.update, check, same_bits=True)

    kernel: Any = registry.lookup((update, backend, kind, device), describe)
    return kernel.plan(kind, device) if hasattr(kernel, "plan") else kernel


def _sample(length: int, kind: Formats, device: torch.device) -> ParameterState:
    """Make a parameter for the self-check, with a wide range, a block of zeros, a NaN and an infinity."""
    generator = torch.Generator("cpu").manual_seed(length)
    weight, grad, first, root, spread = torch.randn(
        5, length, generator=generator, device="cpu", dtype=torch.float32
    )
    size = (5 * spread).exp2()
    size[32:64] = 0
    grad[100:101], grad[200:201] = math.nan, -math.inf
    moments = definition.compress(first * size, (root * size).square(), kind.state_format)
    step = weight.new_full((), length - 1)
    tensors = (weight.to(kind.weight_dtype), (grad * size).to(kind.grad_dtype), *moments, step)
    return ParameterState(*(tensor.to(device, copy=True) for tensor in tensors), seed=length)  # type: ignore[misc, arg-type]


def _check(kind: Formats, device: torch.device, kernel: registry.Kernel) -> None:
    number = functools.partial(torch.full, (), dtype=torch.float32, device=device)
    plain = Hyperparameters(0.01, 0.9, 0.999, 1e-8, 0.1)
    scaled = plain._replace(lr=number(0.02), maximize=True, grad_scale=number(3), found_inf=number(0))
    actual = [_sample(length, kind, device) for length in _CHECK_LENGTHS]
    expected = copy.deepcopy(actual)
    for settings in (plain, scaled, scaled._replace(found_inf=number(1))):
        kernel(actual, kind, settings)
        definition.update(expected, kind, settings)
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (
            (each.weight, each.step, *definition.expand(each.first, each.second, len(each.weight)))
            for each in pair
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
