"""Train and serve PyTorch models in 8, 6 and 4 bits. Only the names that the manual lists are public."""

import importlib
from typing import TYPE_CHECKING, Any

from octavo import integrations, nn, optim
from octavo._pickled_names import register_moved_modules
from octavo.conversion import convert, revert, summary
from octavo.conversion.custom import LayerAdapter
from octavo.core.cast import Cast, Delayed, register_amax_algorithm
from octavo.core.errors import OctavoError
from octavo.core.presets import RECIPES, recipe
from octavo.core.recipe import Product, Recipe
from octavo.kernels.common.operands import Quantized
from octavo.kernels.runtime.backends import backend
from octavo.nn.matmul import matmul
from octavo.nn.scaling.model_state import load_scaling_state, scaling_state, step
from octavo.ops.quantize import quantize
from octavo.ops.weight_cache import reuse_weight_casts
from octavo.tuning import TuningPlan, tune

if TYPE_CHECKING:
    from octavo.insight.cost.training_cost import plan
    from octavo.insight.monitoring.monitor import Monitor
    from octavo.insight.search import search
    from octavo.insight.validation.validate import validate
    from octavo.serving.export import export
    from octavo.serving.load import load
    from octavo.serving.pack import pack

__version__ = "0.1.0"

__all__ = [
    "RECIPES",
    "Cast",
    "Delayed",
    "LayerAdapter",
    "Monitor",
    "OctavoError",
    "Product",
    "Quantized",
    "Recipe",
    "TuningPlan",
    "backend",
    "convert",
    "export",
    "integrations",
    "load",
    "load_scaling_state",
    "matmul",
    "nn",
    "optim",
    "pack",
    "plan",
    "quantize",
    "recipe",
    "register_amax_algorithm",
    "reuse_weight_casts",
    "revert",
    "scaling_state",
    "search",
    "step",
    "summary",
    "tune",
    "validate",
]

# Training needs none of these, so they load at their first use.
_LATER = {
    "Monitor": "insight.monitoring.monitor",
    "plan": "insight.cost.training_cost",
    "search": "insight.search",
    "validate": "insight.validation.validate",
    "export": "serving.export",
    "load": "serving.load",
    "pack": "serving.pack",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LATER:
            raise AttributeError(f"module 'octavo' has no attribute {name!r}")
        return getattr(importlib.import_module(f"octavo.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATER})


register_moved_modules()
