"""Finds the layers that a recipe was meant to reach and did not, and those that the batches never ran."""

from collections.abc import Iterator

from torch import nn

from octavo.conversion.convert import LEFT_OUT, SKIPPED
from octavo.conversion.summary import REASON_ATTRIBUTE, bypass_reason
from octavo.conversion.survey import _MATRIX_CLASSES, NOT_REQUESTED, LayerInfo, survey
from octavo.conversion.watch import Watch
from octavo.core import presets
from octavo.insight.findings import Finding
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import named_modules

_ON_PURPOSE = "leave it out on purpose, with --skip or with None in overrides."


def check_reach(original: nn.Module, rounded: nn.Module, watch: Watch) -> Iterator[Finding]:
    """Yields the findings on `rounded`, the converted copy of `original`, after `watch` saw it run."""
    left_out = {
        name
        for model in (original, rounded)
        for name, module in named_modules(model)
        if vars(module).get(REASON_ATTRIBUTE) in (SKIPPED, LEFT_OUT)
    }
    idle = []
    for layer in survey(rounded):
        module, size = layer.module, sum(weight.numel() for weight in layer.weights)
        if not isinstance(module, RecipeLayer):
            if not layer.role and layer.name not in left_out and _is_matrix(layer, watch):
                message = f"The recipe does not reach this layer: {layer.obstacle}."
                remedy = f"Write an octavo.LayerAdapter for it, or {_ON_PURPOSE}"
                if layer.obstacle == NOT_REQUESTED:
                    remedy = f"Convert the model that way before you validate it, or {_ON_PURPOSE}"
                yield Finding("unreached layer", layer.name, message, remedy, size)
        elif module.recipe == presets.recipe("fp32"):
            continue
        elif cause := bypass_reason(layer, watch):
            message = f"The recipe does not reach this layer: {cause}."
            yield Finding("unreached layer", layer.name, message, f"Call the layer, or {_ON_PURPOSE}", size)
        elif module not in watch.called:
            idle.append(layer.name)
        elif experts := watch.idle_experts.get(module):
            message = f"{len(experts):,} of these experts got no token, so only their weights were checked."
            yield Finding(
                "unchecked", layer.name, message, f"Give more or more varied batches, or {_ON_PURPOSE}"
            )
    if idle:
        message = f"The batches never ran this layer{_and_others(idle)}, so only the weights were checked."
        yield Finding("unchecked", idle[0], message, f"Give batches that run it, or {_ON_PURPOSE}")
    if packed := [name for name, module in named_modules(rounded) if isinstance(module, PackedLayer)]:
        message = f"The recipe does not reach this packed layer{_and_others(packed)}."
        yield Finding("unreached layer", packed[0], message, "Validate the model before you pack it.")


def _is_matrix(layer: LayerInfo, watch: Watch) -> bool:
    """Returns whether the layer multiplies by its weight. A table of biases or positions is only added."""
    return (
        bool(layer.adapter) or isinstance(layer.module, _MATRIX_CLASSES) or layer.module in watch.multiplied
    )


def _and_others(names: list[str]) -> str:
    return f" or {len(names) - 1:,} more" if len(names) > 1 else ""
