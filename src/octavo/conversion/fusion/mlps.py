"""Gated feed-forward blocks, and the activations between two plain layers."""

import copy
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from octavo.conversion.fusion.module import FusedModule, Fusion, Unfit, stand_in, stock_class
from octavo.conversion.fusion.probe import agree, spread_input
from octavo.kernels.common.fused import FUNCTIONS
from octavo.nn.fused.activation import GATED, activate
from octavo.nn.fused.feeding import feeding_for, is_plain, quantises

GATED_LAYERS = ("gate_proj", "up_proj", "down_proj")
_PROBE_WIDTH = 24


class ActivationForward(FusedModule):
    kind = "activation"

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        if not is_plain(x) or x.ndim == 0:
            return self._stock_class.forward(self, x)
        return activate(x, None, None, self._fusion.found, self._fusion.feeding(self))


class GatedForward(FusedModule):
    kind = "gated MLP"

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        x = self._fusion.shared_input(self, x)
        if any(_has_hooks(child) for name, child in self.named_children() if name not in GATED_LAYERS):
            return self._stock_class.forward(self, x)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if not is_plain(gate, up):
            return self.down_proj(_STOCK[GATED[self._fusion.found]](gate) * up)
        down = base_layer(self.down_proj)
        feeding = feeding_for([down], self._fusion.compact and quantises(down), only=down is self.down_proj)
        return self.down_proj(activate(gate, up, None, self._fusion.found, feeding))


_STOCK: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": nn.functional.gelu,
    "gelu_tanh": nn.GELU("tanh"),
    "relu": torch.relu,
    "srelu": lambda x: x.relu().square(),
    "silu": nn.functional.silu,
}


def base_layer(layer: nn.Module) -> nn.Module:
    """A LoRA wrapper passes its input on to the layer that it wraps."""
    return layer._modules.get("base_layer") or layer


def is_gated_mlp(module: nn.Module) -> bool:
    return all(isinstance(module._modules.get(name), nn.Module) for name in GATED_LAYERS)


def _require_one_input(module: nn.Module) -> None:
    if len(inspect.signature(stock_class(module).forward).parameters) != 2:
        raise Unfit("its forward takes more than the input")


def _has_hooks(module: nn.Module) -> bool:
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any(len(own) for own in hooks)


def _holds_tensors(module: nn.Module) -> bool:
    return any(True for tensors in (module.parameters(), module.buffers()) for _ in tensors)


def examine_gated_mlp(module: nn.Module) -> str:
    _require_one_input(module)
    others = [child for name, child in module.named_children() if name not in GATED_LAYERS]
    if module._parameters or module._buffers or any(map(_holds_tensors, others)):
        raise Unfit("it holds more than three layers and an activation")
    if any(map(_has_hooks, others)):
        raise Unfit("its activation has hooks, which the fused op would pass by")
    layers = {name: nn.Linear(_PROBE_WIDTH, _PROBE_WIDTH, dtype=torch.float64) for name in GATED_LAYERS}
    # Copies, so that their mode can follow the probe's.
    children = {
        name: copy.deepcopy(child).train() for name, child in module.named_children() if child in others
    }
    stock, x = stand_in(module), spread_input(_PROBE_WIDTH)
    stock._modules.update(layers | children)
    for name in GATED:
        fused = stand_in(module, GatedForward, Fusion(name))
        fused._modules.update(layers)
        if agree(stock, fused, x, [layer.weight for layer in layers.values()]):
            return name
    raise Unfit("on a probe it differs from every gated activation that Octavo fuses")


def examine_activation(module: nn.Module) -> str:
    _require_one_input(module)
    if _holds_tensors(module):
        raise Unfit("it has parameters")
    x = spread_input(_PROBE_WIDTH)
    for name in FUNCTIONS:
        if agree(stand_in(module), stand_in(module, ActivationForward, Fusion(name)), x):
            return name
    raise Unfit("on a probe it differs from every activation that Octavo fuses")
