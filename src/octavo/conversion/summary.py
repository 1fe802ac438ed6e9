"""Reports the precision and back end of each layer of a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from octavo.conversion.bypass import bypassed_children
from octavo.conversion.fusion.fusion_plan import FusedSummary, describe_fusion, fusion_lines, half_block_lines
from octavo.conversion.survey import LayerInfo, role_of, survey
from octavo.conversion.watch import Watch, watch_one_pass
from octavo.core.recipe import Recipe
from octavo.core.tables import escape_controls, render_table
from octavo.kernels.runtime.backends import backend_name, load_backend
from octavo.nn.convolution import is_linear_map
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import first_names, named_modules
from octavo.ops.convolution import convolution_backend

# The attribute in which `convert`, `pack` and `tune` record why they left a layer alone.
REASON_ATTRIBUTE = "_octavo_reason"


@dataclass(frozen=True)
class Execution:
    """How a recipe's GEMMs run on one device: the back end, whether emulated, and a description."""

    backend: str
    emulated: bool
    how: str


@dataclass(frozen=True)
class LayerSummary:
    """One row of `Summary.layers`.

    Attributes:
        name: The layer's name in the model.
        recipe: Its recipe, or None if it is not converted.
        emulated: Whether its GEMMs multiply rounded values in a wider type, for lack of hardware support.
        reason: Why it is not converted, or how it is emulated or bypassed. None if there is nothing to say.
        backend: The back end that runs it, or None if it is not converted.
        weights: The number of elements in its weight matrices.
        bypassed: Whether the model uses its weight without calling it, so that it runs in full precision.
    """

    name: str
    recipe: Recipe | None
    emulated: bool
    reason: str | None
    backend: str | None
    weights: int
    bypassed: bool = False


@dataclass(frozen=True, repr=False)
class Summary:
    """What `octavo.summary` returns. Printing it shows a table.

    Attributes:
        layers: A `LayerSummary` for each layer that has a weight matrix, in the model's order.
        coverage: The share of matrix weights that run in low precision, from 0 to 1. Embeddings, output
            heads, expert routers and LoRA adapters are not counted.
        fused: A `FusedSummary` for each module that is fused or that could not be.
    """

    layers: list[LayerSummary]
    coverage: float
    fused: list[FusedSummary] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    @property
    def backend(self) -> str:
        """The back ends that the layers use, joined by "+", or "none" if no layer is converted."""
        return "+".join(sorted({layer.backend for layer in self.layers if layer.backend})) or "none"

    @property
    def emulated(self) -> bool:
        """Whether any layer is emulated."""
        return any(layer.emulated for layer in self.layers)

    def __repr__(self) -> str:
        rows = [("layer", "weights", "recipe", "back end", "note")]
        for layer in self.layers:
            note = f"emulated: {layer.reason}" if layer.emulated else layer.reason or ""
            recipe = str(layer.recipe or "-")
            rows.append((layer.name or "(model)", f"{layer.weights:,}", recipe, layer.backend or "-", note))
        converted = sum(layer.recipe is not None for layer in self.layers)
        total = f"{converted} of {len(self.layers)} layers converted, "
        total += f"{self.coverage:.1%} of the matrix weights"
        notes = map(escape_controls, [*fusion_lines(self.fused), *self._notes])
        return "\n".join([render_table(rows, right={1}), total, *notes])


def summary(model: nn.Module, batch: Any = None) -> Summary:
    """Report each layer's recipe and back end on its present device, or why it is not converted.

    Args:
        model: Any module, whether plain, converted or packed.
        batch: A tensor, a tuple of arguments or a dict of keywords. The model runs on it once, in evaluation
            mode, to show which layers it bypasses. Without a batch, only its source code can show that.

    Returns:
        A `Summary`, which prints as a table.

    Raises:
        UsageError: If `model` is not a module, or cannot run on `batch`.
    """
    layers = survey(model)
    watch = None if batch is None else watch_one_pass(model, layers, batch)
    counted = [layer for layer in layers if layer.role is None]
    running = [
        own for own in counted if isinstance(own.module, RecipeLayer) and not bypass_reason(own, watch)
    ]
    total, converted = _weight_count(counted), _weight_count(running)
    modules = named_modules(model)
    packed, by_name = list(_packed_layers(model)), dict(modules)
    in_codes = sum(row.weights for row in packed if role_of(row.name, by_name) is None)
    order = {name: index for index, (name, _) in enumerate(modules)}
    rows = [*packed, *(_describe(layer, watch) for layer in layers)]
    coverage = (converted + in_codes) / (total + in_codes) if total + in_codes else 0.0
    rows.sort(key=lambda row: order[row.name])
    return Summary(rows, coverage, describe_fusion(model), half_block_lines(model))


def _packed_layers(model: nn.Module) -> Iterator[LayerSummary]:
    for module, name in first_names(model).items():
        if isinstance(module, PackedLayer):
            weights = list(module._packed_weights())
            first = weights[0] if weights else module.packed
            count = sum(math.prod(weight.shape) for weight in weights or [first])
            reason = None if weights else "reads the output head's codes"
            yield LayerSummary(name, first.recipe, False, reason, backend_name(first.like.device), count)


def execution(recipe: Recipe, device: torch.device, layer: nn.Module | None = None) -> Execution:
    """Return how `recipe` runs on `device` in `layer`, which by default is a linear layer."""
    name = backend_name(device)
    convolves = isinstance(layer, nn.modules.conv._ConvNd) and not is_linear_map(layer)
    describe = (convolution_backend if convolves else load_backend)(name).describe
    described: list[Any] = [(gemm, *describe(gemm, recipe.dtype, device)) for gemm in recipe.products]
    emulated = any(not native and (gemm.lhs or gemm.rhs) for gemm, native, _ in described)
    return Execution(name, emulated, "; ".join(dict.fromkeys(how for _, _, how in described)))


def _weight_count(layers: list[LayerInfo]) -> int:
    """Count the elements of the layers' weights. A tied weight counts once."""
    distinct = {id(weight): weight for layer in layers for weight in layer.weights}
    return sum(weight.numel() for weight in distinct.values() if not nn.parameter.is_lazy(weight))


def bypass_reason(layer: LayerInfo, watch: Watch | None) -> str | None:
    """Return how a converted layer is bypassed, or None. Where `watch` saw nothing, the source decides."""
    if watch and layer.module in watch.called:
        return (
            "the model calls it, but also multiplies by its weight" if watch.bypasses(layer.module) else None
        )
    # A shared layer may be called elsewhere.
    if layer.parent is not None and len(layer.names) == 1:
        parent: Any = type(layer.parent)
        if layer.name.rpartition(".")[2] in bypassed_children(parent):
            return f"{parent.__name__} reads its weight and never calls it"
    return "the model reads its weight and never calls it" if watch and watch.bypasses(layer.module) else None


def _describe(layer: LayerInfo, watch: Watch | None) -> LayerSummary:
    module, weights = layer.module, _weight_count([layer])
    if not isinstance(module, RecipeLayer):
        reason = vars(module).get(REASON_ATTRIBUTE) or layer.role or layer.obstacle or "not converted"
        return LayerSummary(layer.name, None, False, reason, None, weights)
    run = execution(module.recipe, layer.weights[0].device, module)
    if cause := bypass_reason(layer, watch):
        reason = f"bypassed: {cause}"
        return LayerSummary(layer.name, module.recipe, False, reason, run.backend, weights, bypassed=True)
    notes = [run.how] * run.emulated
    notes += ["it did not run on the batch"] * bool(watch and module not in watch.called)
    reason = "; ".join(notes) or None
    return LayerSummary(layer.name, module.recipe, run.emulated, reason, run.backend, weights)
