"""Keeps importable the modules that stored pickles name, whose classes now live elsewhere.

A pickle holds each class as a module path and a name. When a module with a pickled class moves, add it here.
"""

import importlib
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any

# The path in pickles: the present path, and the classes that pickles name.
_MOVED = {
    "conversion.fusion.plan": ("conversion.fusion.fusion_plan", {"FusedSummary"}),
    "core.plan": ("core.operand_plan", {"Slot"}),
    "kernels.operands": ("kernels.common.operands", {"Quantized"}),
    "nn.decoding": ("nn.inference.decoding", {"DecodingLayer"}),
    "nn.packed": (
        "nn.inference.packed",
        {"PackedEmbedding", "PackedExperts", "PackedLinear", "PackedTransposedLinear"},
    ),
    "nn.packed_weight": ("nn.inference.packed_weight", {"DecodedOnDemand", "PackedWeight"}),
    "tuning.plan": ("tuning.tuning_plan", {"Choice", "TuningPlan"}),
}


class _MovedModule(ModuleType):
    """Imports the present module only when one of its classes is asked for."""

    def __init__(self, name: str, present: str, classes: Collection[str]) -> None:
        super().__init__(name)
        self._present, self._classes = present, classes

    def __getattr__(self, name: str) -> Any:
        if name not in self._classes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(self._present), name)


def register_moved_modules() -> None:
    for pickled, (present, classes) in _MOVED.items():
        sys.modules[f"octavo.{pickled}"] = _MovedModule(f"octavo.{pickled}", f"octavo.{present}", classes)
