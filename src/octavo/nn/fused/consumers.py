"""The layers that consume a fused op's output, and the one cast that can serve them all.

The op's kernel makes that cast, and the codes travel on its output (see `nn/prequantized_input.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.autograd import LAYER_DTYPES
from octavo.nn.layer import RecipeLayer
from octavo.nn.linear import LinearForward
from octavo.nn.linear_maps import SubclassLinearForward, TransposedLinearForward
from octavo.nn.prequantized_input import PrequantizedInput, attach_codes, has_codes
from octavo.nn.scaling.state import Scaling
from octavo.ops.prequantize import CastArguments, cast_input

_ONE_MAP = (LinearForward, SubclassLinearForward, TransposedLinearForward)


@dataclass(frozen=True)
class Consumer:
    """One linear map that is about to read a tensor."""

    layer: RecipeLayer
    weight: Tensor
    index: int = 0  # among the layer's maps


@dataclass(frozen=True)
class Consumers:
    """The linear maps that read an op's output, and how the op saves its own input."""

    maps: Sequence[Consumer] = ()
    save_fp8: bool = False
    materialize: bool = True  # False promises that nothing but `maps` looks at the output


@dataclass(frozen=True)
class SharedCast:
    """One cast of a tensor, for those of its consumers that have the same recipe."""

    scaling: Scaling
    training: bool
    dtype: torch.dtype
    keep: bool
    materialize: bool
    maps: int  # how many linear maps it serves

    def attach(self, y: Tensor, parts: Sequence[Tensor]) -> Tensor:
        made_for = (self.scaling.recipe_json, backend_name(y.device), self.dtype)
        return attach_codes(y, PrequantizedInput(tuple(parts), made_for, self.keep, self.scaling, self.maps))


def quantises(layer: object) -> bool:
    """Whether `layer` saves its input for backward as codes."""
    return isinstance(layer, RecipeLayer) and layer.recipe.grad_weight.rhs is not None


def consumers_of(layers: Sequence[nn.Module], save_fp8: bool = False, *, only: bool = False) -> Consumers:
    """Describe `layers` as consumers. With `only`, the caller passes the output to nothing else."""
    # A hook before a layer may change its input, or bring its weight.
    ready = [layer for layer in layers if isinstance(layer, _ONE_MAP) and not has_pre_hook(layer)]
    unseen = only and len(ready) == len(layers) and all(runs_own_forward(layer) for layer in layers)
    maps = [Consumer(layer, layer.weight) for layer in ready if "weight" in layer._parameters]
    return Consumers(maps, save_fp8, materialize=not unseen or len(maps) < len(layers))


def behind_other_code(consumers: Consumers, hooked: bool) -> Consumers:
    """Adjust `consumers` for an output that other code gets first, and may change in place.

    The tensor's version shows such a change, except in inference mode and in compiled code. There the
    consumers must cast for themselves.
    """
    unnoticed = hooked if torch.compiler.is_compiling() else torch.is_inference_mode_enabled()
    return Consumers(() if unnoticed else consumers.maps, consumers.save_fp8)


def has_pre_hook(layer: nn.Module) -> bool:
    return bool(layer._forward_pre_hooks) or hasattr(layer, "_hf_hook")


def runs_own_forward(layer: nn.Module) -> bool:
    """Whether calling the layer runs its class's own forward pass and nothing else."""
    everywhere = nn.modules.module
    if (
        len(layer._forward_pre_hooks) + len(layer._forward_hooks)
        or len(layer._backward_pre_hooks) + len(layer._backward_hooks)
        or len(everywhere._global_forward_pre_hooks) + len(everywhere._global_forward_hooks)
        or len(everywhere._global_backward_pre_hooks) + len(everywhere._global_backward_hooks)
        or "forward" in vars(layer)
        or layer._compiled_call_impl is not None
    ):
        return False
    return not isinstance(layer, _ONE_MAP) or any(type(layer).forward is cls.forward for cls in _ONE_MAP)


def shared_cast_for(consumers: Consumers, like: Tensor, dtype: torch.dtype) -> SharedCast | None:
    """Return the cast for an output of `dtype` on the device of `like`, or None if each layer must cast."""
    maps = [consumer for consumer in consumers.maps if consumer.weight.device == like.device]
    if len(maps) == 0 or torch.float64 in (dtype, like.dtype) or like.numel() == 0:
        return None
    first = maps[0]
    scaling = first.layer._scaling_for(first.weight, first.index)
    if scaling.recipe.forward.lhs is None:
        return None
    served = [consumer for consumer in maps if consumer.layer._scalings[0].recipe_json == scaling.recipe_json]
    keep = torch.is_grad_enabled() and scaling.keeps_codes and any(own.weight.requires_grad for own in served)
    kind = like.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    # A consumer whose weight gradient takes unquantised values saves the output itself.
    materialize = consumers.materialize or len(served) < len(consumers.maps) or not scaling.keeps_codes
    materialize = (
        materialize or torch.compiler.is_compiling()
    )  # codes might not follow a placeholder across a graph break
    return SharedCast(scaling, first.layer.training, dtype, keep, materialize, len(served))


def op_arguments(shared_cast: SharedCast | None, like: Tensor) -> CastArguments:
    if shared_cast is None:
        return CastArguments()
    state = shared_cast.scaling.op_state("forward", shared_cast.training, like.is_meta)
    return CastArguments(
        *state, shared_cast.scaling.recipe_json, shared_cast.dtype, shared_cast.keep, shared_cast.materialize
    )


def forward_outputs(
    ctx: Any,
    shared_cast: SharedCast | None,
    y: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    parts: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """Return what an autograd function's forward returns: the output and the parts of its cast.

    If nothing reads the output itself, it is a placeholder that takes no memory.
    """
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
    if shared_cast is None:
        return (y,)
    ctx.mark_non_differentiable(*parts)
    return y if shared_cast.materialize else torch.empty_strided(
        shape, (0, 0), dtype=dtype, device=y.device
    ), *parts


def prequantized(x: Tensor, consumers: Consumers) -> Tensor:
    """Return `x` with one cast attached for all its consumers, unless it has one already."""
    if (
        len(consumers.maps) < 2
        or has_codes(x)
        or not is_plain(x)
        or x.ndim == 0
        or x.dtype not in LAYER_DTYPES
    ):
        return x
    shared_cast = shared_cast_for(consumers, x, x.dtype)
    if shared_cast is None:
        return x
    parts = cast_input(as_rows(x.detach()), backend_name(x.device), *op_arguments(shared_cast, x))
    return shared_cast.attach(x.view_as(x), parts)


def as_rows(x: Tensor, axes: int = 1) -> Tensor:
    """Return `x` as a matrix whose rows are its last `axes` axes."""
    return x.unsqueeze(0).flatten(1) if x.ndim == axes else x.flatten(-axes).flatten(0, -2)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether kernels can read these tensors' memory, which a DTensor or a nested or sparse one lacks."""
    return not any(
        x is not None and (hasattr(x, "placements") or x.is_nested or x.layout != torch.strided)
        for x in tensors
    )


def require_floats(op: str, x: Tensor, *others: Tensor | None) -> None:
    for tensor in (x, *(other for other in others if other is not None)):
        if not isinstance(tensor, Tensor) or tensor.dtype not in LAYER_DTYPES or not is_plain(tensor):
            given = (
                f"{type(tensor).__name__} of {tensor.dtype}" if isinstance(tensor, Tensor) else repr(tensor)
            )
            raise TensorError(
                f"{op} takes dense, local floating-point tensors, not {given}; convert it first."
            )
        if tensor.device != x.device:
            raise TensorError(
                f"{op} was given tensors on {x.device} and {tensor.device}; move one with .to()."
            )


def backend_for(x: Tensor) -> str:
    """Return the back end for a fused op. Only the reference works in float64."""
    return "reference" if x.dtype == torch.float64 else backend_name(x.device)
