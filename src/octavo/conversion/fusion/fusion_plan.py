"""Decides what to fuse in a model, changing nothing, and then commits it."""

import collections
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from octavo.conversion.fusion import attention, decoder_layer, links, loss, mlps, norms
from octavo.conversion.fusion.guard import Guard
from octavo.conversion.fusion.module import REFUSAL_ATTRIBUTE, FusedModule, Fusion, Unfit, class_for, examined
from octavo.conversion.swap import set_class
from octavo.conversion.wrappers import runs_class_forward
from octavo.core.operand_plan import plan_for
from octavo.nn.layer import RecipeLayer
from octavo.nn.merged import why_not_merged
from octavo.nn.module_names import named_modules

_MERGING = (attention.AttentionForward, attention.MergedForward, mlps.GatedForward)


class Wishes(NamedTuple):
    blocks: bool = False
    loss: bool = False
    compact: bool = False
    fp8_attention: bool = False
    merge: bool = False
    keep_weight_casts: bool = False


@dataclass(frozen=True)
class Candidate:
    """A module that looks fusable."""

    names: list[str]
    module: nn.Module
    mixin: type[FusedModule]
    readers: tuple[nn.Module, ...] = ()


@dataclass(frozen=True)
class Verdict:
    candidate: Candidate
    fusion: Fusion | None
    reason: str | None = None  # why it is not fused, or not as far as was asked
    guard: Guard | None = None


@dataclass(frozen=True)
class FusedSummary:
    """`reason` says why a module was left alone, or what a fused one lacks."""

    name: str
    kind: str
    fused: bool
    reason: str | None


def candidates(model: nn.Module, wishes: Wishes) -> Iterator[Candidate]:
    paths: dict[nn.Module, list[str]] = collections.defaultdict(list)
    for name, module in named_modules(model) if wishes.blocks or wishes.loss or wishes.merge else ():
        paths[module].append(name)
    after_norm = dict(link for block in paths for link in links.norm_links(block))
    after_activation = dict(link for block in paths for link in links.activation_links(block))
    for module, names in paths.items():
        found = functools.partial(Candidate, names, module)
        alone = len(names) == 1  # a shared module has other readers in other places
        if wishes.loss and loss.is_causal_model(module):
            yield found(loss.LossForward)
        elif not wishes.blocks:
            if wishes.merge and len(readers := links.input_readers(module)) > 1:
                yield found(attention.MergedForward, readers)
        elif norms.is_norm(module):
            yield found(norms.NormForward, after_norm.get(module, ()) * alone)
        elif mlps.is_gated_mlp(module):
            yield found(mlps.GatedForward, links.input_readers(module))
        elif module in after_activation:
            yield found(mlps.ActivationForward, after_activation[module] * alone)
        elif attention.projections(module):
            yield found(attention.AttentionForward, links.input_readers(module))


def judge(candidate: Candidate, wishes: Wishes) -> Verdict:
    module = candidate.module
    # A wrapper that came after an earlier fusion holds the fused forward.
    if not isinstance(module, candidate.mixin) and not runs_class_forward(module):
        return Verdict(candidate, None, "its forward was replaced on the instance")
    try:
        fp8 = wishes.fp8_attention and candidate.mixin is attention.AttentionForward
        asked = attention.Found("", fp8 and attention.uses_fused_attention(module))
        found, guard = examined(module, candidate.mixin, asked)
    except Unfit as reason:
        return Verdict(candidate, None, str(reason))
    lacking = isinstance(found, attention.Found) and wishes.fp8_attention and not found.fp8
    reason_text = 'FP8 products need attn_implementation="sdpa"' if lacking else None
    merge = wishes.merge and candidate.mixin in _MERGING and len(candidate.readers) > 1
    return Verdict(candidate, Fusion(found, candidate.readers, wishes.compact, merge), reason_text, guard)


def whole_layers(model: nn.Module, verdicts: list[Verdict]) -> list[Verdict]:
    """The decoder layers whose parts are all fused. They change no result, so nobody is asked."""
    fused = {own.candidate.module for own in verdicts if own.fusion}
    layers = [own for own in model.modules() if set(map(own._modules.get, decoder_layer.PARTS)) <= fused]
    judged = [judge(Candidate([], layer, decoder_layer.DecoderLayerForward), Wishes()) for layer in layers]
    # A layer of another kind is not worth a line in the summary.
    return [own for own in judged if own.fusion or decoder_layer.find_route(own.candidate.module)]


def shortfalls(verdicts: list[Verdict], wishes: Wishes, excused: str) -> Iterator[tuple[str, bool]]:
    """What was asked for and not done, and whether it deserves a warning as well as a line in the summary."""
    said = {None, excused}
    for verdict in verdicts:
        if verdict.reason not in said:
            said.add(verdict.reason)
            grave = verdict.fusion is not None or verdict.candidate.mixin is loss.LossForward
            yield (
                f"Cannot fuse {verdict.candidate.names[0] or 'the model'!r} as asked: {verdict.reason}.",
                grave,
            )
    kinds = {verdict.candidate.mixin for verdict in verdicts}
    if wishes.loss and loss.LossForward not in kinds:
        yield (
            "fuse_loss found no causal Hugging Face model; use octavo.nn.functional.linear_cross_entropy.",
            True,
        )
    if wishes.merge and not any(verdict.fusion and verdict.fusion.merge for verdict in verdicts):
        yield "merge_projections found no separate q, k and v layers, and no gate and up layers.", True
    if wishes.fp8_attention and attention.AttentionForward not in kinds:
        yield (
            "fp8_attention found no attention module to fuse; Octavo's own layers take it as an argument.",
            True,
        )


def commit(model: nn.Module, verdicts: list[Verdict]) -> None:
    """Modules with no verdict become their stock selves. The layers' recipes must be settled first."""
    by_module = {own.candidate.module: own for own in (*verdicts, *whole_layers(model, verdicts))}
    recasting = {layer for verdict in verdicts for layer in _after_saved_output(verdict)}
    for module in model.modules():
        apply_verdict(module, by_module.get(module))
        for scaling in module._scalings if isinstance(module, RecipeLayer) else ():
            casts_input = plan_for(scaling.recipe_json).x_for_weight.cast is not None
            scaling.keeps_codes = casts_input and module not in recasting


def apply_verdict(module: nn.Module, verdict: Verdict | None) -> None:
    attributes = vars(module)
    if isinstance(module, FusedModule):
        del attributes["_fusion"]
        attributes.pop("_octavo_guard", None)
    set_class(module, class_for(module, verdict.candidate.mixin if verdict and verdict.fusion else None))
    attributes.pop(REFUSAL_ATTRIBUTE, None)
    if verdict and verdict.fusion:
        attributes.update(_fusion=verdict.fusion, _octavo_guard=verdict.guard)
    if verdict and verdict.reason:
        attributes[REFUSAL_ATTRIBUTE] = (verdict.candidate.mixin.kind, verdict.reason)


def _after_saved_output(verdict: Verdict) -> list[nn.Module]:
    """PyTorch's fused attention saves its output, so the next layer casts that again and keeps no codes."""
    module, found = verdict.candidate.module, verdict.fusion and verdict.fusion.found
    if not isinstance(found, attention.Found) or found.fp8 or not attention.uses_fused_attention(module):
        return []
    rates = [getattr(module, "attention_dropout", 0), getattr(getattr(module, "attn_dropout", None), "p", 0)]
    layers = [layer for name in attention.OUTPUT_LAYERS if (layer := module._modules.get(name)) is not None]
    return [] if any(rates) else [mlps.base_layer(layer) for layer in layers]


def wishes_of(model: nn.Module) -> Wishes:
    """What an earlier `convert` was asked for, as far as the model shows it."""
    fused = [module for module in model.modules() if isinstance(module, FusedModule)]
    others = (loss.LossForward, attention.MergedForward, decoder_layer.DecoderLayerForward)
    blocks = [own._fusion for own in fused if not isinstance(own, others)]
    fp8 = any(isinstance(own.found, attention.Found) and own.found.fp8 for own in blocks)
    keep = any(isinstance(own, RecipeLayer) and own._scaling.keeps_weight_cast for own in model.modules())
    compact, merge = all(own.compact for own in blocks), any(own._fusion.merge for own in fused)
    fuses_loss = any(isinstance(own, loss.LossForward) for own in fused)
    return Wishes(bool(blocks), fuses_loss, compact, fp8, merge, keep)


def merged_siblings(model: nn.Module) -> dict[nn.Module, tuple[Any, ...]]:
    """For each layer that is part of one GEMM, all the layers of that GEMM."""
    groups = [
        own._fusion.readers for own in model.modules() if isinstance(own, FusedModule) and own._fusion.merge
    ]
    return {layer: group for group in groups if not why_not_merged(group) for layer in group}


def describe_fusion(model: nn.Module) -> list[FusedSummary]:
    rows = []
    for name, module in named_modules(model):
        kind, reason = vars(module).get(REFUSAL_ATTRIBUTE, (None, None))
        if isinstance(module, decoder_layer.DecoderLayerForward):
            continue
        if isinstance(module, FusedModule):
            module.fusion_for(None)  # it may have changed since its last call
            refusal = module._octavo_guard.refusal if module._octavo_guard else None
            apart = module._fusion.merge and why_not_merged(module._fusion.readers)
            reason = f"its projections are not merged, as {apart}" if apart else reason
            rows.append(FusedSummary(name, module.kind, refusal is None, refusal or reason))
        elif reason:
            rows.append(FusedSummary(name, kind, False, reason))
    return rows


def half_block_lines(model: nn.Module) -> list[str]:
    """How many decoder layers run as two autograd nodes, and why the others do not."""
    layers = [own for own in model.modules() if isinstance(own, decoder_layer.DecoderLayerForward)]
    return [
        f"decoder layers that run module by module ×{count}: {why}"
        if why
        else f"decoder layers that run as half-blocks ×{count}"
        for why, count in collections.Counter(map(decoder_layer.why_by_modules, layers)).items()
    ]


def fusion_lines(rows: list[FusedSummary]) -> list[str]:
    counts = collections.Counter(row.kind for row in rows if row.fused)
    total = ["fused: " + ", ".join(f"{kind} ×{count}" for kind, count in counts.items())] if counts else []
    return total + [
        f"{'partly' if row.fused else 'not'} fused: {row.name or '(model)'}: {row.reason}"
        for row in rows
        if row.reason
    ]
