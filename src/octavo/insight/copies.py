"""Copies of a model that share its weights, so that it can be tried under a recipe and stay as it is."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from octavo.conversion.convert import allowing_no_conversion, convert
from octavo.core.errors import UsageError, reason
from octavo.core.recipe import Recipe
from octavo.nn.module_names import named_modules
from octavo.nn.shards import is_dtensor


def unwrapped(model: nn.Module) -> nn.Module:
    """Without DDP and `torch.compile`, and checked to hold all its weights."""
    model = named_modules(model)[0][1]
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta or is_dtensor(parameter):
            raise UsageError(
                f"{name} is lazy, sharded or on the meta device, so its values cannot be read; "
                "pass a model that holds its weights, or a checkpoint."
            )
    return model


def twin(model: nn.Module, recipe: str | Recipe, *, trained: bool = False, **choices: Any) -> nn.Module:
    """In float32 and evaluation mode. Float32 weights are shared; gradients and buffers are its own."""
    shared: dict[int, Any] = {}
    for parameter in model.parameters():
        real = parameter.is_floating_point()
        values = parameter.detach().float() if real else parameter.detach()
        values = values.clone() if values.is_inference() else values
        shared[id(parameter)] = nn.Parameter(values, requires_grad=real and trained)
    try:
        double = copy.deepcopy(model, shared)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UsageError(
            f"The model cannot be copied: {reason(error)}. Remove what copy.deepcopy(model) refuses."
        ) from error
    with allowing_no_conversion():
        return convert(double.float().eval(), recipe, **choices)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Autograd is on whatever the caller's mode, and the caller's random numbers stay as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        yield
