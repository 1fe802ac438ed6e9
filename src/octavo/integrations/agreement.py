"""Ranks that differ in a recipe or a kernel train differently, and may wait for each other for ever."""

from typing import Any

from torch import nn

from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.scaling.model_state import recipe_layers
from octavo.tuning.ranks import require_same


def check_ranks_agree(model: nn.Module, group: Any = None) -> None:
    """Raise on every rank of `group` unless all have the same recipes, back end and planned kernels."""
    layers = recipe_layers(model)
    facts: dict[str, Any] = {
        f"the recipe of {name!r}": (str(layer.recipe), layer.recipe.to_json())
        for layer, name in layers.items()
    }
    facts["the back end"] = sorted({backend_name(layer._scaling.device) for layer in layers})
    facts |= {f"the kernel for {key}": name for key, name in registry.choices().items()}
    require_same(facts, group, "convert the model alike on all, and give octavo.tune a group")
