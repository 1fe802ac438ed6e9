"""Train and serve PyTorch models in 8, 6 and 4 bits. Only the names that the manual lists are public.

Each name is imported at its first use, so that `octavo --help` does not wait for PyTorch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from octavo._pickled_names import register_moved_modules

if TYPE_CHECKING:
    from octavo import integrations, nn, optim
    from octavo.conversion import convert, revert, summary
    from octavo.conversion.custom import LayerAdapter
    from octavo.core.cast import Cast, Delayed, register_amax_algorithm
    from octavo.core.errors import OctavoError
    from octavo.core.presets import RECIPES, recipe
    from octavo.core.recipe import Product, Recipe
    from octavo.insight.cost.training_cost import plan
    from octavo.insight.monitoring.monitor import Monitor
    from octavo.insight.search import search
    from octavo.insight.validation.validate import validate
    from octavo.kernels.common.operands import Quantized
    from octavo.kernels.runtime.backends import backend
    from octavo.nn.matmul import matmul
    from octavo.nn.scaling.model_state import load_scaling_state, scaling_state, step
    from octavo.ops.quantize import quantize
    from octavo.ops.weight_cache import reuse_weight_casts
    from octavo.serving.export import export
    from octavo.serving.load import load
    from octavo.serving.pack import pack
    from octavo.tuning import TuningPlan, tune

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

# The module that defines each public name.
_MODULES = {
    "Cast": "core.cast",
    "Delayed": "core.cast",
    "LayerAdapter": "conversion.custom",
    "Monitor": "insight.monitoring.monitor",
    "OctavoError": "core.errors",
    "Product": "core.recipe",
    "Quantized": "kernels.common.operands",
    "RECIPES": "core.presets",
    "Recipe": "core.recipe",
    "TuningPlan": "tuning",
    "backend": "kernels.runtime.backends",
    "convert": "conversion",
    "export": "serving.export",
    "load": "serving.load",
    "load_scaling_state": "nn.scaling.model_state",
    "matmul": "nn.matmul",
    "pack": "serving.pack",
    "plan": "insight.cost.training_cost",
    "quantize": "ops.quantize",
    "recipe": "core.presets",
    "register_amax_algorithm": "core.cast",
    "reuse_weight_casts": "ops.weight_cache",
    "revert": "conversion",
    "scaling_state": "nn.scaling.model_state",
    "search": "insight.search",
    "step": "nn.scaling.model_state",
    "summary": "conversion",
    "tune": "tuning",
    "validate": "insight.validation.validate",
}
_SUBPACKAGES = ("core", "kernels", "ops", "nn", "optim", "conversion", "tuning", "integrations")


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"octavo.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'octavo' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"octavo.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES, *_SUBPACKAGES})


register_moved_modules()
if sys.modules.get("torch"):
    # A program that `torch.export` saved needs `torch.ops.octavo` to load, and uses none of the names above.
    importlib.import_module("octavo.conversion")
