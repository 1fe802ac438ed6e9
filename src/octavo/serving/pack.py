"""`octavo.pack`. Every layer's codes are made before the first layer changes."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from octavo.conversion.packing import Packing, commit_packings
from octavo.conversion.patterns import checked_patterns, matches
from octavo.conversion.summary import REASON_ATTRIBUTE
from octavo.conversion.survey import Site, survey
from octavo.core.cast import Cast
from octavo.core.errors import UsageError, require_choice, require_flag
from octavo.core.recipe import Recipe
from octavo.kernels.common.operands import Quantized, rows_of
from octavo.kernels.reference.scales import guarded_ratio
from octavo.nn.inference.packed_weight import PackedWeight
from octavo.nn.layer import RecipeLayer
from octavo.serving import calibration, layers, rounding, trained
from octavo.serving.calibration import Reading
from octavo.serving.formats import FORMATS, PackedFormat, format_of, named_format, static_cast
from octavo.serving.layers import Matrix, Target

Model = TypeVar("Model", bound=nn.Module)
Overrides = Mapping[str, str | Recipe | None]


@dataclass(frozen=True)
class _Choice:
    format: PackedFormat
    as_trained: bool
    activations: Cast | None
    static: bool

    @property
    def is_refined(self) -> bool:
        return not self.as_trained and rounding.is_refined(self.format.weights)


def pack(
    model: Model,
    format: str | Recipe | None = None,
    *,
    batches: Iterable[Any] | None = None,
    activations: str | bool | None = None,
    head: bool = False,
    overrides: Overrides | None = None,
) -> Model:
    """Replace the model's weights by codes and scales, in place, and return it.

    With no `format`, converted layers keep the codes of their recipe. `overrides` maps patterns to other
    formats, or to None. `activations` is "dynamic" or "static" to cast inputs too. `batches` calibrate static
    scales, and improve weights of fewer than 8 bits. `head` packs the output head and a tied embedding.
    A call that fails changes nothing.
    """
    packings, reasons = plan_packings(model, format, batches, activations, head, overrides)
    if not packings:
        if format is None and not overrides:
            raise UsageError(
                f"No layer of this model has a recipe's codes to keep; name one of {', '.join(FORMATS)}."
            )
        warnings.warn("Nothing was packed; octavo.summary(model) gives each layer's reason.", stacklevel=2)
    commit_packings(model, packings)
    for module, reason in reasons.items():
        vars(module)[REASON_ATTRIBUTE] = reason
    return model


@torch.no_grad()
def plan_packings(
    model: nn.Module,
    format: str | Recipe | None = None,
    batches: Iterable[Any] | None = None,
    activations: str | bool | None = None,
    head: bool = False,
    overrides: Overrides | None = None,
) -> tuple[list[Packing], dict[nn.Module, str]]:
    """The packings, and why some layers that were asked for have none."""
    require_flag("head", head)
    listed = None if batches is None else calibration.checked_batches(batches)
    choices, reasons = _choose(survey(model), format, _mode(activations), head, overrides)
    for target in choices:
        layers.require_sound(target)
    shared = _shared_tensor_scales(choices)
    refined = {target for target, choice in choices.items() if choice.is_refined}
    for group in calibration.passes(list(choices), refined if listed else set()):
        watched = [target for target in group if target in refined or choices[target].static]
        readings = calibration.read_inputs(model, watched, refined, listed) if listed and watched else {}
        for target in group:
            _fill(target, choices[target], shared.get(target), readings)
    packings = [target.packing() for target in choices]
    return [*packings, *layers.tied_embeddings(model, packings)], reasons


def _mode(activations: object) -> str | None:
    if activations is None or isinstance(activations, bool):
        return "dynamic" if activations else None
    require_choice("activations", activations, ("dynamic", "static", *FORMATS))
    return str(activations)


def _choose(
    sites: list[Site], format: str | Recipe | None, mode: str | None, head: bool, overrides: Overrides | None
) -> tuple[dict[Target, _Choice], dict[nn.Module, str]]:
    default = named_format(format)
    if overrides is not None and not isinstance(overrides, Mapping):
        raise UsageError(
            f"overrides must map patterns to formats, like {{'*.mlp': 'nvfp4'}}; got {overrides!r}."
        )
    named = {
        pattern: named_format((overrides or {})[pattern])
        for pattern in checked_patterns("overrides", overrides or ())
    }
    for pattern in named:
        if not any(matches(site.names, pattern) for site in sites):
            warnings.warn(
                f"The overrides pattern {pattern!r} matches no layer that is not packed yet.", stacklevel=4
            )
    choices, reasons = {}, {}
    for site in sites:
        own = [
            choice for pattern, choice in named.items() if matches(site.names, pattern, inside=not site.role)
        ]
        wanted, as_trained = own[-1] if own else None, False
        if not own and format is None and isinstance(site.module, RecipeLayer):
            wanted, as_trained = format_of(site.module.recipe), True
        elif not own and (site.role is None or (head and site.role == "output head")):
            wanted = FORMATS["fp8"] if format is None and site.role else default
        if wanted is None:
            continue
        if reason := layers.obstacle(site):
            reasons[site.module] = reason
            continue
        cast = None if mode is None else FORMATS.get(mode, wanted).activations
        if mode == "static" and cast is not None:
            cast = static_cast(cast, wanted.name)
        choices[layers.target_for(site)] = _Choice(
            wanted, as_trained, cast, mode == "static" and cast is not None
        )
    return choices, reasons


def _shared_tensor_scales(choices: Mapping[Target, _Choice]) -> dict[Target, Tensor | None]:
    targets = [
        own for own, choice in choices.items() if choice.is_refined and choice.format.weights.scale == "e4m3"
    ]
    shared: dict[Target, Tensor | None] = {}
    for family in layers.families([target.site.name for target in targets]):
        members = [targets[index] for index in family]
        amax = torch.stack([member.matrices[0].values.abs().amax().float() for member in members]).amax()
        shared |= dict.fromkeys(members, rounding.tensor_scale_for(amax, choices[members[0]].format.weights))
    return shared


def _fill(
    target: Target, choice: _Choice, tensor_scale: Tensor | None, readings: Mapping[Matrix, Reading]
) -> None:
    kept = trained.trained_codes(target) if choice.as_trained else {}
    for matrix in target.matrices:
        rows, reading = len(matrix.values), readings.get(matrix)
        spans = [(0, rows // 2), (rows // 2, rows)] if matrix.halves else [(0, rows)]
        codes: list[Quantized]
        if choice.as_trained or choice.is_refined:
            curvature = reading.curvature if reading else None
            whole = kept.get(matrix) or rounding.rounded_weight(
                matrix.values, choice.format.weights, tensor_scale, curvature
            )
            codes = [rows_of(whole, *span) for span in spans]
        else:  # each half has tiles of its own
            codes = [
                rounding.rounded_weight(matrix.values[slice(*span)], choice.format.weights) for span in spans
            ]
        scale = _static_scale(target, matrix, choice, readings) if choice.static else None
        name = f"{choice.format.name}, packed"
        matrix.parts = [
            PackedWeight(part, matrix.values.dtype, choice.activations, scale, name) for part in codes
        ]


def _static_scale(
    target: Target, matrix: Matrix, choice: _Choice, readings: Mapping[Matrix, Reading]
) -> Tensor:
    """Experts share theirs, since calibration may miss some and serving engines keep one."""
    cast, module = choice.activations, target.site.module
    assert cast is not None
    seen = [
        readings[own].amax for own in target.matrices if own.parameter == matrix.parameter and own in readings
    ]
    if seen:
        amax = torch.stack(seen).amax().view(1)
        whole = rounding.tensor_scale_for(amax, cast)
        return guarded_ratio(cast.element.largest, amax) if whole is None else whole
    if isinstance(module, RecipeLayer) and (lhs := module.recipe.forward.lhs) and lhs.format == cast.format:
        known = trained.delayed_input_scale(trained.scalings_of(target)[matrix.parameter])
        if known is not None and cast.delayed:
            return known.to(matrix.values.device)
    raise UsageError(
        f"{target.site.name!r} has no delayed history to take a static scale from, and no calibration batch "
        'reached it; pass batches=, or use activations="dynamic".'
    )
