"""Reads a decoder layer's projections as frozen layers with PEFT's LoRA adapters, for the half-blocks."""

from typing import Any

from torch import nn

from octavo.conversion.fusion.module import probe_clone
from octavo.conversion.fusion.probe import agree, probing, spread_input
from octavo.nn.fused.lora_block import FrozenLayer
from octavo.nn.inference.packed import PackedLinear
from octavo.nn.linear import LinearForward
from octavo.nn.operands import bias_of
from octavo.nn.transformers_internals import is_from
from octavo.ops.lora import Adapter

_OTHER_KIND = "a projection has a parametrisation, or an adapter other than one plain LoRA"
_FORWARDS = (LinearForward.forward, PackedLinear.forward)
_verdicts: dict[Any, bool] = {}


def frozen_layers(layers: list[Any]) -> list[FrozenLayer] | str:
    """Return each projection's parts, or the reason why the half-blocks cannot stand in for one of them."""
    found = []
    for layer in layers:
        children = getattr(layer, "_modules", {})
        base = children.get("base_layer", layer)
        own = FrozenLayer(base, None, (), (base,)) if base is layer else _with_adapter(layer, children)
        if own is None or "parametrizations" in getattr(base, "_modules", ()):
            return _OTHER_KIND
        if getattr(type(base), "forward", None) not in _FORWARDS:
            return "a projection is not converted or packed"
        found.append(own)
    for own in found:
        for weight in own.base._parameters.values():
            if weight is not None and weight.requires_grad:
                return "a projection trains, although some are packed or have adapters"
    return found


def _with_adapter(layer: Any, children: dict[str, Any]) -> FrozenLayer | None:
    forward, base = type(layer).forward, children["base_layer"]
    if (is_lora := _verdicts.get(forward)) is None:
        is_lora = _verdicts[forward] = _computes_lora(layer)
    if not is_lora:
        return None
    if (merged := layer.merged) & (disabled := layer.disable_adapters):  # PEFT would unmerge it first
        return None
    downs = children["lora_A"]._modules
    names = [] if merged or disabled else [own for own in layer.active_adapters if own in downs]
    if not names:
        return FrozenLayer(base, None, (), (layer, base))
    if len(names) > 1 or (name := names[0]) in layer.lora_variant:
        return None
    down, up, dropout = (
        downs[name],
        children["lora_B"]._modules[name],
        children["lora_dropout"]._modules[name],
    )
    if (
        type(down) is not nn.Linear
        or type(up) is not nn.Linear
        or type(dropout) not in (nn.Identity, nn.Dropout)
    ):
        return None
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    a, b = down._parameters.get("weight"), up._parameters.get("weight")
    if a is None or b is None or bias_of(up) is not None or rate == 1:
        return None
    if type(scaling := layer.scaling[name]) not in (int, float) or 0 in a.shape:
        return None
    return FrozenLayer(base, Adapter(a.shape[0], scaling, rate), (a, b), (layer, base, down, up, dropout))


def _computes_lora(layer: Any) -> bool:
    """Whether this is PEFT's own LoRA layer, and on a probe it adds what the half-blocks would."""
    if not is_from(type(layer).forward, "peft.tuners.lora.") or not hasattr(layer, "lora_variant"):
        return False
    with probing():
        base, down, up = (nn.Linear(*sizes).double() for sizes in ((6, 5), (6, 2, False), (2, 5, False)))
        parts = {"lora_A": down, "lora_B": up, "lora_dropout": nn.Tanh()}
        clone = probe_clone(layer)
        clone._modules.update(
            {key: nn.ModuleDict({"probe": part}) for key, part in parts.items()}, base_layer=base
        )
        vars(clone).update(scaling={"probe": 3.0}, lora_variant={}, merged_adapters=[])
        vars(clone).update(_active_adapter=["probe"], _disable_adapters=False)
        return agree(
            clone, lambda x: base(x) + 3 * up(down(x.tanh())), spread_input(6), [down.weight, up.weight]
        )
