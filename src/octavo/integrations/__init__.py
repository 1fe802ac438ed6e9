"""Connects Octavo to trainers and to distributed training. Each name imports its library on first use."""

import importlib
from typing import Any

_MODULES = {
    "OctavoCallback": "hf_trainer",
    "OctavoPrecision": "lightning_plugin",
    "RecipeState": "recipe_state",
    "check_ranks_agree": "agreement",
    "exchange_gradients_in_8_bits": "ddp",
    "gather_weights_in_8_bits": "fsdp",
    "load_checkpoint": "checkpoint",
    "save_checkpoint": "checkpoint",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
