"""Checks that all ranks are set up alike. Ranks that differ train differently, and may deadlock."""

from typing import Any

from torch import nn

from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.scaling.model_state import recipe_layers
from octavo.tuning.ranks import require_same


def check_ranks_agree(model: nn.Module, group: Any = None) -> None:
    """Check that all ranks have the same recipes, back end and tuned kernels. Call it on every rank.

    Args:
        model: This rank's model.
        group: The process group to compare. None means all ranks.

    Raises:
        UsageError: On every rank if any two differ, naming the first difference. Also if `torch.distributed`
            is not initialised.
    """
    layers = recipe_layers(model)
    facts: dict[str, Any] = {
        f"the recipe of {name!r}": (str(layer.recipe), layer.recipe.to_json())
        for layer, name in layers.items()
    }
    facts["the back end"] = sorted({backend_name(layer._scaling.device) for layer in layers})
    facts |= {f"the kernel for {key}": name for key, name in registry.choices().items()}
    require_same(facts, group, "convert the model alike on all, and give octavo.tune a group")
