"""Decides what to fuse in a model without changing it, and then commits those decisions."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from octavo.conversion.fusion import attention, decoder_layer, links, loss, mlps, norms
from octavo.conversion.fusion.guard import Guard
from octavo.conversion.fusion.module import (
    REFUSAL_ATTRIBUTE,
    CannotFuse,
    FusedModule,
    Fusion,
    class_for,
    examined,
)
from octavo.conversion.survey import names_by_module
from octavo.conversion.swap import set_class
from octavo.conversion.wrappers import runs_class_forward
from octavo.core.operand_plan import plan_for
from octavo.nn.layer import RecipeLayer
from octavo.nn.merged import why_not_merged
from octavo.nn.module_names import named_modules

_MERGING = (attention.AttentionForward, attention.MergedForward, mlps.GatedForward)
_NO_CAUSAL_MODEL = (
    "fuse_loss found no causal Hugging Face model; use octavo.nn.functional.linear_cross_entropy."
)
_NOTHING_TO_MERGE = "merge_projections found no separate q, k and v layers, and no gate and up layers."
_NO_ATTENTION = "fp8_attention found no attention module to fuse; Octavo's own layers take it as an argument."


class FusionOptions(NamedTuple):
    """The fusion options of `convert`, under the names of its keywords."""

    fuse: bool = False
    fuse_loss: bool = False
    fp8_attention: bool = False
    exact_activations: bool = False
    merge_projections: bool = False
    keep_weight_casts: bool = False


@dataclass(frozen=True)
class Candidate:
    """A module that looks fusable, with the mixin that would fuse it."""

    names: list[str]
    module: nn.Module
    mixin: type[FusedModule]
    consumers: tuple[nn.Module, ...] = ()  # as in `Fusion`


@dataclass(frozen=True)
class Decision:
    """Whether a candidate will be fused. If not, `fusion` is None."""

    candidate: Candidate
    fusion: Fusion | None
    reason: str | None = None  # why it is not fused, or is fused only in part
    guard: Guard | None = None


@dataclass(frozen=True)
class FusedSummary:
    """One row of `Summary.fused`.

    Attributes:
        name: The module's name in the model.
        kind: What it is, such as "norm", "gated MLP" or "attention".
        fused: Whether the fused op runs in place of the module's own code.
        reason: Why the module is not fused, or what a fused one lacks. None if nothing is amiss.
    """

    name: str
    kind: str
    fused: bool
    reason: str | None


def candidates(model: nn.Module, options: FusionOptions) -> Iterator[Candidate]:
    """Yield the modules that `options` asks to fuse, going only by their classes and children."""
    paths = names_by_module(model) if options.fuse or options.fuse_loss or options.merge_projections else {}
    after_norm = dict(link for block in paths for link in links.norm_links(block))
    after_activation = dict(link for block in paths for link in links.activation_links(block))
    for module, names in paths.items():
        candidate = functools.partial(Candidate, names, module)
        alone = len(names) == 1  # a shared module has other consumers in other places
        if options.fuse_loss and loss.is_causal_model(module):
            yield candidate(loss.LossForward)
        elif not options.fuse:
            if options.merge_projections and len(consumers := links.input_consumers(module)) > 1:
                yield candidate(attention.MergedForward, consumers)
        elif norms.is_norm(module):
            yield candidate(norms.NormForward, after_norm.get(module, ()) * alone)
        elif mlps.is_gated_mlp(module):
            yield candidate(mlps.GatedForward, links.input_consumers(module))
        elif module in after_activation:
            yield candidate(mlps.ActivationForward, after_activation[module] * alone)
        elif attention.projections(module):
            yield candidate(attention.AttentionForward, links.input_consumers(module))


def decide(candidate: Candidate, options: FusionOptions) -> Decision:
    """Probe a candidate, and return how to fuse it or why it cannot be fused."""
    module = candidate.module
    # If the module is fused already, a wrapper that was added since holds the fused forward.
    if not isinstance(module, candidate.mixin) and not runs_class_forward(module):
        return Decision(candidate, None, "its forward was replaced on the instance")
    try:
        fp8 = options.fp8_attention and candidate.mixin is attention.AttentionForward
        asked = attention.AttentionConfig("", fp8 and attention.uses_fused_attention(module))
        config, guard = examined(module, candidate.mixin, asked)
    except CannotFuse as reason:
        return Decision(candidate, None, str(reason))
    lacking = isinstance(config, attention.AttentionConfig) and options.fp8_attention and not config.fp8
    reason_text = 'FP8 attention needs attn_implementation="sdpa"' if lacking else None
    merge = options.merge_projections and candidate.mixin in _MERGING and len(candidate.consumers) > 1
    return Decision(
        candidate,
        Fusion(config, candidate.consumers, not options.exact_activations, merge),
        reason_text,
        guard,
    )


def _decoder_layers(model: nn.Module, decisions: list[Decision]) -> list[Decision]:
    """Decide on the decoder layers whose parts are all fused. This changes no result, so it has no option."""
    fused = {own.candidate.module for own in decisions if own.fusion}
    layers = [own for own in model.modules() if set(map(own._modules.get, decoder_layer.PARTS)) <= fused]
    decided = [
        decide(Candidate([], layer, decoder_layer.DecoderLayerForward), FusionOptions()) for layer in layers
    ]
    # A layer of another kind is not worth a line in the summary.
    return [own for own in decided if own.fusion or decoder_layer.find_route(own.candidate.module)]


def unmet_requests(
    decisions: list[Decision], options: FusionOptions, excused: str
) -> Iterator[tuple[str, bool]]:
    """Yield a message for each thing that was asked for and not done, and whether to warn of it.

    The others appear only in the summary. Candidates whose reason is `excused` give no message.
    """
    said = {None, excused}
    for decision in decisions:
        if decision.reason not in said:
            said.add(decision.reason)
            name = decision.candidate.names[0] or "the model"
            warns = decision.fusion is not None or decision.candidate.mixin is loss.LossForward
            yield f"Cannot fuse {name!r} as asked: {decision.reason}.", warns
    kinds = {decision.candidate.mixin for decision in decisions}
    if options.fuse_loss and loss.LossForward not in kinds:
        yield _NO_CAUSAL_MODEL, True
    if options.merge_projections and not any(
        decision.fusion and decision.fusion.merge for decision in decisions
    ):
        yield _NOTHING_TO_MERGE, True
    if options.fp8_attention and attention.AttentionForward not in kinds:
        yield _NO_ATTENTION, True


def commit(model: nn.Module, decisions: list[Decision]) -> None:
    """Fuse the modules as decided, and unfuse all others. The layers must have their recipes already."""
    by_module = {own.candidate.module: own for own in (*decisions, *_decoder_layers(model, decisions))}
    recasting = {layer for decision in decisions for layer in _after_saved_output(decision)}
    for module in model.modules():
        apply_decision(module, by_module.get(module))
        for scaling in module._scalings if isinstance(module, RecipeLayer) else ():
            casts_input = plan_for(scaling.recipe_json).x_for_weight.cast is not None
            scaling.keeps_codes = casts_input and module not in recasting


def apply_decision(module: nn.Module, decision: Decision | None) -> None:
    """Give one module the class and attributes that `decision` calls for. None removes any fusion."""
    attributes = vars(module)
    if isinstance(module, FusedModule):
        del attributes["_fusion"]
        attributes.pop("_octavo_guard", None)
    set_class(module, class_for(module, decision.candidate.mixin if decision and decision.fusion else None))
    attributes.pop(REFUSAL_ATTRIBUTE, None)
    if decision and decision.fusion:
        attributes.update(_fusion=decision.fusion, _octavo_guard=decision.guard)
    if decision and decision.reason:
        attributes[REFUSAL_ATTRIBUTE] = (decision.candidate.mixin.kind, decision.reason)


def _after_saved_output(decision: Decision) -> list[nn.Module]:
    """Return the output projection of an attention module whose output is saved anyway.

    PyTorch's SDPA saves its output for backward. The projection can cast that again, and need not save codes.
    """
    module, config = decision.candidate.module, decision.fusion and decision.fusion.config
    if (
        not isinstance(config, attention.AttentionConfig)
        or config.fp8
        or not attention.uses_fused_attention(module)
    ):
        return []
    rates = [getattr(module, "attention_dropout", 0), getattr(getattr(module, "attn_dropout", None), "p", 0)]
    layers = [layer for name in attention.OUTPUT_LAYERS if (layer := module._modules.get(name)) is not None]
    return [] if any(rates) else [mlps.base_layer(layer) for layer in layers]


def fusion_options_of(model: nn.Module) -> FusionOptions:
    """Return the options of the `convert` call that gave this model, as far as the model shows them."""
    fused = [module for module in model.modules() if isinstance(module, FusedModule)]
    others = (loss.LossForward, attention.MergedForward, decoder_layer.DecoderLayerForward)
    blocks = [own._fusion for own in fused if not isinstance(own, others)]
    fp8 = any(isinstance(own.config, attention.AttentionConfig) and own.config.fp8 for own in blocks)
    keep = any(isinstance(own, RecipeLayer) and own._scaling.keeps_weight_cast for own in model.modules())
    exact, merge = not all(own.save_fp8 for own in blocks), any(own._fusion.merge for own in fused)
    fuses_loss = any(isinstance(own, loss.LossForward) for own in fused)
    return FusionOptions(bool(blocks), fuses_loss, fp8, exact, merge, keep)


def merged_siblings(model: nn.Module) -> dict[nn.Module, tuple[Any, ...]]:
    """Map each layer that is part of a merged GEMM to all the layers of that GEMM."""
    groups = [
        own._fusion.consumers for own in model.modules() if isinstance(own, FusedModule) and own._fusion.merge
    ]
    return {layer: group for group in groups if not why_not_merged(group) for layer in group}


def describe_fusion(model: nn.Module) -> list[FusedSummary]:
    """Return a row for each module that is fused or was refused, apart from whole decoder layers."""
    rows = []
    for name, module in named_modules(model):
        kind, reason = vars(module).get(REFUSAL_ATTRIBUTE, (None, None))
        if isinstance(module, decoder_layer.DecoderLayerForward):
            continue
        if isinstance(module, FusedModule):
            module.fusion_for(None)  # it may have changed since its last call
            refusal = module._octavo_guard.refusal if module._octavo_guard else None
            apart = module._fusion.merge and why_not_merged(module._fusion.consumers)
            reason = f"its projections are not merged, as {apart}" if apart else reason
            rows.append(FusedSummary(name, module.kind, refusal is None, refusal or reason))
        elif reason:
            rows.append(FusedSummary(name, kind, False, reason))
    return rows


def half_block_lines(model: nn.Module) -> list[str]:
    """Return the summary's lines on how many decoder layers run as half-blocks, and why others do not."""
    layers = [own for own in model.modules() if isinstance(own, decoder_layer.DecoderLayerForward)]
    return [
        f"decoder layers that run module by module ×{count}: {why}"
        if why
        else f"decoder layers that run as half-blocks ×{count}"
        for why, count in collections.Counter(map(decoder_layer.why_not_half_blocks, layers)).items()
    ]


def fusion_lines(rows: list[FusedSummary]) -> list[str]:
    """Return the summary's lines on fusion: a count for each kind, and then each reason."""
    counts = collections.Counter(row.kind for row in rows if row.fused)
    total = ["fused: " + ", ".join(f"{kind} ×{count}" for kind, count in counts.items())] if counts else []
    return total + [
        f"{'partly' if row.fused else 'not'} fused: {row.name or '(model)'}: {row.reason}"
        for row in rows
        if row.reason
    ]
