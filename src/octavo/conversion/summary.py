"""What a model runs in, layer by layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from octavo.conversion.bypass import bypassed_children
from octavo.conversion.fusion.fusion_plan import FusedSummary, describe_fusion, fusion_lines, half_block_lines
from octavo.conversion.survey import Site, role_of, survey
from octavo.core.recipe import Recipe
from octavo.core.tables import render_table
from octavo.kernels.runtime.backends import backend_name, load_backend
from octavo.nn.convolution import is_linear_map
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import named_modules
from octavo.ops.convolution import convolution_backend

REASON_ATTRIBUTE = "_octavo_reason"


@dataclass(frozen=True)
class Execution:
    """What a recipe's products run on."""

    backend: str
    emulated: bool
    how: str


@dataclass(frozen=True)
class LayerSummary:
    """`recipe` and `backend` are None for a layer left alone. `reason` says why, or why it is emulated.

    `bypassed` marks a converted layer that its parent never calls, which so runs in full precision.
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
    """`coverage` is the low-precision share of matrix weights, embeddings, heads, routers and LoRA aside."""

    layers: list[LayerSummary]
    coverage: float
    fused: list[FusedSummary] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return "+".join(sorted({layer.backend for layer in self.layers if layer.backend})) or "none"

    @property
    def emulated(self) -> bool:
        return any(layer.emulated for layer in self.layers)

    def __repr__(self) -> str:
        rows = [("layer", "weights", "recipe", "back end", "note")]
        for layer in self.layers:
            note = f"emulated: {layer.reason}" if layer.emulated else layer.reason or ""
            recipe = str(layer.recipe or "-")
            rows.append((layer.name or "(model)", f"{layer.weights:,}", recipe, layer.backend or "-", note))
        converted = sum(layer.recipe is not None for layer in self.layers)
        total = (
            f"{converted} of {len(self.layers)} layers converted, {self.coverage:.1%} of the matrix weights"
        )
        return "\n".join([render_table(rows, right={1}), total, *fusion_lines(self.fused), *self._notes])


def summary(model: nn.Module) -> Summary:
    """Each layer with a matrix: its recipe and back end on its present device, or why it was left alone."""
    sites = survey(model)
    counted = [site for site in sites if site.role is None]
    total = _weight_count(counted)
    converted = _weight_count(
        [site for site in counted if isinstance(site.module, RecipeLayer) and not _is_bypassed(site)]
    )
    modules = named_modules(model)
    packed, by_name = list(_packed_layers(modules)), dict(modules)
    in_codes = sum(layer.weights for layer in packed if role_of(layer.name, by_name) is None)
    order = {name: index for index, (name, _) in enumerate(modules)}
    layers = [*packed, *(_describe(site) for site in sites if not isinstance(site.module, PackedLayer))]
    coverage = (converted + in_codes) / (total + in_codes) if total + in_codes else 0.0
    layers.sort(key=lambda layer: order[layer.name])
    return Summary(layers, coverage, describe_fusion(model), half_block_lines(model))


def _packed_layers(modules: list[tuple[str, nn.Module]]) -> Iterator[LayerSummary]:
    for module, name in {module: name for name, module in reversed(modules)}.items():
        if isinstance(module, PackedLayer):
            weights = list(module._packed_weights())
            first = weights[0] if weights else module.packed
            count = sum(math.prod(weight.shape) for weight in weights or [first])
            reason = None if weights else "reads the output head's codes"
            yield LayerSummary(name, first.recipe, False, reason, backend_name(first.like.device), count)


def execution(recipe: Recipe, device: torch.device, layer: nn.Module | None = None) -> Execution:
    """Without `layer`, for a linear one."""
    name = backend_name(device)
    convolves = isinstance(layer, nn.Conv1d | nn.Conv2d) and not is_linear_map(layer)
    describe = (convolution_backend if convolves else load_backend)(name).describe
    described: list[Any] = [
        (product, *describe(product, recipe.dtype, device)) for product in recipe.products
    ]
    emulated = any(not native and (product.lhs or product.rhs) for product, native, _ in described)
    return Execution(name, emulated, "; ".join(dict.fromkeys(how for _, _, how in described)))


def emulation(recipe: Recipe, device: torch.device, layer: nn.Module | None = None) -> str | None:
    """What runs instead, if the hardware does not multiply all of the recipe's codes itself."""
    run = execution(recipe, device, layer)
    return run.how if run.emulated else None


def _weight_count(sites: list[Site]) -> int:
    distinct = {id(weight): weight for site in sites for weight in site.weights}
    return sum(weight.numel() for weight in distinct.values() if not nn.parameter.is_lazy(weight))


def _is_bypassed(site: Site) -> bool:
    if site.parent is None or len(site.names) > 1:  # a shared layer may be called elsewhere
        return False
    parent: Any = type(site.parent)
    return site.name.rpartition(".")[2] in bypassed_children(parent)


def _describe(site: Site) -> LayerSummary:
    module, weights = site.module, _weight_count([site])
    if not isinstance(module, RecipeLayer):
        reason = vars(module).get(REASON_ATTRIBUTE) or site.role or site.obstacle or "not converted"
        return LayerSummary(site.name, None, False, reason, None, weights)
    run = execution(module.recipe, site.weights[0].device, module)
    if _is_bypassed(site):
        reason = f"bypassed: {type(site.parent).__name__} reads its weight and never calls it"
        return LayerSummary(site.name, module.recipe, False, reason, run.backend, weights, bypassed=True)
    return LayerSummary(
        site.name, module.recipe, run.emulated, run.how if run.emulated else None, run.backend, weights
    )
