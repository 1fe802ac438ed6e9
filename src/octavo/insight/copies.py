"""Makes copies of a model that share its weights, so a recipe can be tried without changing the model."""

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
    """Returns the model inside any DDP or `torch.compile` wrapper. Raises if a weight cannot be read."""
    model = named_modules(model)[0][1]
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta or is_dtensor(parameter):
            raise UsageError(
                f"{name} is lazy, sharded or on the meta device, so its values cannot be read; "
                "pass a model that holds its weights, or a checkpoint."
            )
    return model


def converted_copy(
    model: nn.Module, recipe: str | Recipe, *, trained: bool = False, **options: Any
) -> nn.Module:
    """Returns a copy of `model` in float32 and evaluation mode, converted to `recipe`.

    The copy shares the weights that are float32 already, and has gradients and buffers of its own. Its
    weights require gradients only if `trained` is set. `options` go to `convert`.
    """
    shared: dict[int, Any] = {}
    for parameter in model.parameters():
        is_float = parameter.is_floating_point()
        values = parameter.detach().float() if is_float else parameter.detach()
        values = values.clone() if values.is_inference() else values
        shared[id(parameter)] = nn.Parameter(values, requires_grad=is_float and trained)
    try:
        duplicate = copy.deepcopy(model, shared)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UsageError(
            f"The model cannot be copied: {reason(error)}. Remove what copy.deepcopy(model) refuses."
        ) from error
    with allowing_no_conversion():
        return convert(duplicate.float().eval(), recipe, **options)


@contextmanager
def with_grad_and_own_rng() -> Iterator[None]:
    """Turns autograd on whatever the caller's mode, and restores the caller's RNG state afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
        yield
