"""Turns a layer's weight into an `Fp8Weight` and back. It stays the same object, so its ties hold."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo.nn.layer import RecipeLayer
from octavo.nn.scaling import step_hook
from octavo.ops.fp8_weight import Fp8Weight, held_as_fp8

_OWN_ATTRIBUTES = ("codes", "scales", "is_tiled", "_guard", "last_copy", "_is_param")


def can_swap(parameter: Tensor) -> bool:
    """Whether nothing but autograd's accumulator refers to the parameter, as `swap_tensors` demands."""
    with torch.inference_mode(False):
        accumulator = torch.autograd.graph.get_gradient_edge(parameter) if parameter.requires_grad else None
    references = parameter._use_count()  # type: ignore[attr-defined]
    return not weakref.getweakrefs(parameter) and references <= 1 + (accumulator is not None)


def swap_in(parameter: Tensor, values: Tensor) -> None:
    """Give the parameter new contents, and keep its gradient, hooks and attributes."""
    grad, attributes = parameter.grad, {k: v for k, v in vars(parameter).items() if k not in _OWN_ATTRIBUTES}
    with torch.inference_mode(False):
        torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
    vars(parameter).update(attributes)
    if type(grad) is Tensor and not grad.is_meta:
        parameter.grad = grad.to(parameter.device, parameter.dtype)
    # The tables stayed with the Python object. Setting them again hands them to its new contents.
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, table)) is not None:
            trains = parameter.requires_grad
            setattr(parameter.requires_grad_(), table, hooks)
            parameter.requires_grad_(trains)


def move_in(weight: Fp8Weight, replacement: Fp8Weight) -> None:
    """Give the weight another device or type, even while a graph refers to it, as `Module.to` can."""
    if can_swap(weight):
        return swap_in(weight, replacement)
    grad, weight.grad = weight.grad, None
    Tensor.data.__set__(weight, replacement)  # type: ignore[attr-defined]
    weight.codes, weight.scales = replacement.codes, replacement.scales
    if type(grad) is Tensor:
        weight.grad = grad.to(weight.device, weight.dtype)
    return None


def moved(weight: Fp8Weight, move: Callable[[Tensor], Tensor]) -> Fp8Weight | None:
    """Apply what `Module.to` and its kin apply to a parameter. Return None if that changes nothing."""
    with torch.no_grad():
        # As integers, the scales keep their bits when the model's type changes.
        bits = weight.scales.view(torch.int32)
        codes, scales, dtype = (
            move(weight.codes),
            move(bits),
            move(bits.new_empty(0, dtype=weight.dtype)).dtype,
        )
    if codes is weight.codes and scales is bits and dtype == weight.dtype:
        return None
    return Fp8Weight(codes, scales.view(torch.float32), weight.is_tiled, dtype)


class Fp8WeightLayer(RecipeLayer):
    """A layer that can move, save and load weights that are held as FP8."""

    def _held_weights(self) -> dict[str, Fp8Weight]:
        parameters: dict[str, Any] = self._parameters
        return {name: own for name, own in parameters.items() if isinstance(own, Fp8Weight)}

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        if not (held := self._held_weights()):
            return super()._apply(fn, *args, **kwargs)
        accounted_for = not step_hook.own_weights_changed(self)
        for weight in held.values():
            if (replacement := moved(weight, fn)) is not None:
                move_in(weight, replacement)
        self._parameters.update(dict.fromkeys(held))  # PyTorch would decode them
        try:
            nn.Module._apply(self, fn, *args, **kwargs)
        finally:
            self._parameters.update(held)  # type: ignore[arg-type]
        self._follow_weights()
        if accounted_for:
            step_hook.accept_weight(self)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in () if keep_vars else self._held_weights().items():
            destination[prefix + name] = weight.watched_copy()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state_dict, prefix, metadata, *rest = args
        for name, own in self._held_weights().items():
            if getattr(state_dict.get(key := prefix + name), "shape", None) == own.shape:
                own.last_copy = None
                # `copy_` would refuse values near the present ones, and `assign` would keep floats.
                device = None if metadata.get("assign_to_params_buffers") else own.device
                state_dict = state_dict | {key: held_as_fp8(state_dict[key], own.is_tiled, device)}
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest, **kwargs)
