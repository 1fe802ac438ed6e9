"""`validate`."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from octavo.conversion.patterns import matches
from octavo.core import presets
from octavo.core.errors import UsageError, require_flag
from octavo.core.recipe import Recipe
from octavo.insight.copies import twin, undisturbed, unwrapped
from octavo.insight.findings import Finding, worst_first
from octavo.insight.operands import convertible, weight_matrix
from octavo.insight.outputs import listed_batches
from octavo.insight.validation.checkpoint import Checkpoint
from octavo.insight.validation.judging import (
    Limits,
    judge_flow,
    judge_layer,
    judge_magnitudes,
    judge_output,
    non_finite_weight,
)
from octavo.insight.validation.passes import Passes
from octavo.insight.validation.result import LayerReport, Validation
from octavo.insight.validation.tally import Tally, decibels, energy
from octavo.nn.layer import RecipeLayer

Subject = nn.Module | str | os.PathLike[str]
Overrides = Mapping[str, str | Recipe | None]


def validate(
    model: Subject,
    recipe: str | Recipe = "fp8",
    batches: Iterable[Any] | None = None,
    reference: Subject | None = None,
    *,
    overrides: Overrides | None = None,
    gradients: bool = True,
    min_snr: float | None = None,
    max_kl: float = 0.1,
    max_clipped: float = 0.01,
    max_outlier: float = 1000.0,
) -> Validation:
    """What `recipe` does to each layer of a model or checkpoint, which stays as it is.

    With `batches` it runs the model too. Weights and outputs are held against `reference`, if given.
    """
    chosen, limits = presets.recipe(recipe), Limits(min_snr, max_kl, max_clipped, max_outlier)
    require_flag("gradients", gradients)
    if overrides is not None and not isinstance(overrides, Mapping):
        raise UsageError(f"overrides must map patterns to recipes, as in convert; got {overrides!r}.")
    listed = None if batches is None else listed_batches(batches)
    with undisturbed():
        subject = _opened(model, whole=listed is not None)
        other = None if reference is None else _opened(reference, whole=listed is not None)
        if other is not None:
            subject, other = _named_like(subject, other), _named_like(other, subject)
        if isinstance(subject, Checkpoint):
            layers = list(_stored_layers(subject, chosen, overrides or {}))
        else:
            rounded = twin(subject, chosen, trained=gradients, overrides=overrides)
            layers = list(_converted_layers(rounded))
        findings = list(_judge_weights(subject, other, layers, limits))
        figures: tuple[float | None, ...] = ()
        if listed is not None:
            exact = subject if other is None else other
            assert isinstance(exact, nn.Module)
            kept = None if overrides is None else dict.fromkeys(overrides, "fp32")
            passes = Passes(twin(exact, "fp32", trained=gradients, overrides=kept), rounded, gradients)
            outcome = passes.run(listed)
            for layer in layers:
                passes.fill_in(layer)
            figures = outcome.kl, outcome.perplexity_before, outcome.perplexity_after
            if not any(finding.kind == "non-finite weight" for finding in findings):
                named = {layer.name: layer for layer in layers}
                findings += judge_flow([named[name] for name in outcome.order])
                findings += judge_output(outcome.kl, layers, limits)
    findings += [finding for layer in layers for finding in judge_layer(layer, limits)]
    findings += judge_magnitudes(layers, limits)
    if not layers:
        remedy = "octavo.summary(model) gives each layer's reason."
        findings.append(Finding("nothing converted", None, "The recipe reaches no layer.", remedy))
    return Validation(chosen.name, layers, worst_first(findings), *figures)


def _opened(subject: Subject, whole: bool) -> nn.Module | Checkpoint:
    if isinstance(subject, nn.Module):
        return unwrapped(subject)
    if not isinstance(subject, str | os.PathLike):
        raise UsageError(
            f"validate takes a module, a Hugging Face name, a folder or a file, not {type(subject).__name__}."
        )
    checkpoint = Checkpoint(subject)
    return checkpoint.build() if whole else checkpoint


def _named_like(subject: nn.Module | Checkpoint, other: nn.Module | Checkpoint) -> nn.Module | Checkpoint:
    """transformers renames and stacks some tensors, experts above all, between a file and a module."""
    if (
        not isinstance(subject, Checkpoint)
        or not isinstance(other, nn.Module)
        or Path(subject.name).is_file()
    ):
        return subject
    kind = getattr(getattr(other, "config", None), "model_type", None)
    is_same_kind = kind is not None and kind == subject.config.get("model_type")
    return subject.build() if is_same_kind and subject.files.keys() - other.state_dict().keys() else subject


def _layer(name: str, recipe: Recipe, matrices: Iterable[Tensor]) -> LayerReport:
    tally = Tally(recipe.forward.rhs, recipe.dtype)
    for matrix in matrices:
        tally.add(matrix, rows_too=True)
    return LayerReport(name, recipe.name, tally.report())


def _converted_layers(model: nn.Module) -> Iterator[LayerReport]:
    for site in convertible(model):
        if isinstance(module := site.module, RecipeLayer):
            yield _layer(site.name, module.recipe, (weight_matrix(module, each) for each in site.weights))


def _stored_layers(checkpoint: Checkpoint, default: Recipe, overrides: Overrides) -> Iterator[LayerReport]:
    used: set[str] = set()
    for key in checkpoint.names():
        if (matrix := checkpoint.matrix(key, checkpoint.tensor(key))) is None:
            continue
        name = key.removesuffix(".weight")
        patterns = [each for each in overrides if matches([name], each)]
        used.update(patterns)
        if (recipe := overrides[patterns[-1]] if patterns else default) is not None:
            yield _layer(name, presets.recipe(recipe), [matrix])
    for pattern in sorted(overrides.keys() - used):
        warnings.warn(
            f"The overrides pattern {pattern!r} matches no layer that is read from {checkpoint.name}; "
            "for a head or an embedding, pass the model itself.",
            stacklevel=3,
        )


class _Tensors:
    """A module's or a checkpoint's tensors by name."""

    def __init__(self, subject: nn.Module | Checkpoint) -> None:
        if isinstance(subject, Checkpoint):
            self.names, self.get = subject.names(), subject.tensor
            self.optional: set[str] = set()
        else:
            state = {key: value for key, value in subject.state_dict().items() if isinstance(value, Tensor)}
            self.names, self.get = list(state), state.__getitem__  # type: ignore[assignment]
            # A file holds tied weights once.
            tied = dict(subject.named_parameters(remove_duplicate=False))
            self.optional = tied.keys() - dict(subject.named_parameters()).keys()


def _judge_weights(
    subject: nn.Module | Checkpoint,
    other: nn.Module | Checkpoint | None,
    layers: list[LayerReport],
    limits: Limits,
) -> Iterator[Finding]:
    """Every tensor, norms and embeddings too, must be finite and close to the reference's."""
    ours, theirs = _Tensors(subject), None if other is None else _Tensors(other)
    reports = {layer.name: layer for layer in layers}
    shared = set(ours.names) & set(theirs.names if theirs else ())
    for key in ours.names:
        tensor, name = ours.get(key), _layer_name(key, reports)
        if count := _count_non_finite(key, tensor):
            yield non_finite_weight(name, count, key)
        elif theirs and key in shared:
            if count := _count_non_finite(key, namesake := theirs.get(key)):
                yield non_finite_weight(name, count, f"the reference's {key}")
            else:
                yield from _compare(key, name, tensor, namesake, reports.get(name), limits)
    for side, where in ((ours, "the reference"), (theirs, "the model")) if theirs else ():
        for key in side.names:
            if key not in shared and key not in side.optional:
                remedy = "Compare two checkpoints of one architecture."
                yield Finding(
                    "mismatch", _layer_name(key, reports), f"{key} is missing from {where}.", remedy
                )


def _count_non_finite(key: str, tensor: Tensor) -> int:
    values = tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor
    # A mask may well hold minus infinity.
    bad = values.isnan() if "mask" in key.rpartition(".")[2] else ~values.isfinite()
    return int(torch.count_nonzero(bad))


def _layer_name(key: str, reports: Mapping[str, LayerReport]) -> str:
    return key if key in reports else key.rpartition(".")[0]


def _compare(
    key: str, name: str, ours: Tensor, theirs: Tensor, report: LayerReport | None, limits: Limits
) -> Iterator[Finding]:
    if ours.shape != theirs.shape:
        message = f"{key} has shape {tuple(ours.shape)}, and {tuple(theirs.shape)} in the reference."
        yield Finding("mismatch", name, message, "Compare two checkpoints of one architecture.")
        return
    is_counter = not ours.is_floating_point() and ours.ndim < 2  # or a random generator's state
    if is_counter or ours.is_complex() or torch.equal(theirs := theirs.float().to(ours.device), ours.float()):
        snr = float("inf")
    else:
        snr = decibels(energy(theirs), energy(ours.float() - theirs))
    if report and ours.ndim > 1:
        report.reference_snr = snr if report.reference_snr is None else min(snr, report.reference_snr)
    if not snr >= (floor := limits.snr_floor(8)):
        message = f"{key} agrees with the reference to {snr:.1f} dB; the limit is {floor:g} dB."
        remedy = "If training does not explain that, convert or export the checkpoint again."
        yield Finding("drift", name, message, remedy, -snr if snr == snr else float("inf"))
