"""The layers that a fused op feeds: whether one cast can serve them, and the op's arguments for it."""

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
from octavo.nn.prequantized_input import InputCodes, attach_codes, has_codes
from octavo.nn.scaling.state import Scaling
from octavo.ops.prequantize import CastArguments, cast_input

_ONE_MAP = (LinearForward, SubclassLinearForward, TransposedLinearForward)


@dataclass(frozen=True)
class Reader:
    """One linear map that is about to read a tensor."""

    layer: RecipeLayer
    weight: Tensor
    index: int = 0  # among the layer's maps


@dataclass(frozen=True)
class Feeding:
    """How an op's output is used, and how the op saves its own input."""

    readers: Sequence[Reader] = ()
    compact: bool = False
    real: bool = True  # False promises that nothing but `readers` looks at the output


@dataclass(frozen=True)
class Handover:
    """One cast for the readers that agree on a recipe."""

    caster: Scaling
    training: bool
    dtype: torch.dtype
    keep: bool
    real: bool
    readers: int

    def attach(self, y: Tensor, parts: Sequence[Tensor]) -> Tensor:
        made_for = (self.caster.recipe_json, backend_name(y.device), self.dtype)
        return attach_codes(y, InputCodes(tuple(parts), made_for, self.keep, self.caster, self.readers))


def quantises(layer: object) -> bool:
    return isinstance(layer, RecipeLayer) and layer.recipe.grad_weight.rhs is not None


def feeding_for(layers: Sequence[nn.Module], compact: bool = False, *, only: bool = False) -> Feeding:
    """With `only`, the caller passes the output straight to `layers` and to nothing else."""
    # A hook before a layer may change its input, or bring its weight.
    ready = [layer for layer in layers if isinstance(layer, _ONE_MAP) and not is_hooked_before(layer)]
    unseen = only and len(ready) == len(layers) and all(is_unwatched(layer) for layer in layers)
    readers = [Reader(layer, layer.weight) for layer in ready if "weight" in layer._parameters]
    return Feeding(readers, compact, real=not unseen or len(readers) < len(layers))


def exposed(feeding: Feeding, hooked: bool) -> Feeding:
    """For an output that other code gets before the readers, and may change in place.

    Its version tells the readers so, except in inference mode and in compiled code.
    """
    unnoticed = hooked if torch.compiler.is_compiling() else torch.is_inference_mode_enabled()
    return Feeding(() if unnoticed else feeding.readers, feeding.compact)


def is_hooked_before(layer: nn.Module) -> bool:
    return bool(layer._forward_pre_hooks) or hasattr(layer, "_hf_hook")


def is_unwatched(layer: nn.Module) -> bool:
    """Whether calling the layer runs its class's own forward pass and nothing else."""
    everywhere = nn.modules.module
    hooks = (
        *(layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks),
        *(everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks),
        *(everywhere._global_backward_pre_hooks, everywhere._global_backward_hooks),
    )
    if any(len(own) for own in hooks) or "forward" in vars(layer) or layer._compiled_call_impl is not None:
        return False
    return not isinstance(layer, _ONE_MAP) or any(type(layer).forward is cls.forward for cls in _ONE_MAP)


def hand_over(feeding: Feeding, like: Tensor, dtype: torch.dtype) -> Handover | None:
    """For an output of `dtype` on the device of `like`; None if each reader must cast for itself."""
    readers = [reader for reader in feeding.readers if reader.weight.device == like.device]
    if len(readers) == 0 or torch.float64 in (dtype, like.dtype) or like.numel() == 0:
        return None
    first = readers[0]
    caster = first.layer._scaling_for(first.weight, first.index)
    if caster.recipe.forward.lhs is None:
        return None
    served = [reader for reader in readers if reader.layer._scalings[0].recipe_json == caster.recipe_json]
    keep = torch.is_grad_enabled() and caster.keeps_codes and any(own.weight.requires_grad for own in served)
    kind = like.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    # A reader whose weight gradient takes plain values saves the output itself.
    real = feeding.real or len(served) < len(feeding.readers) or not caster.keeps_codes
    real = real or torch.compiler.is_compiling()  # codes might not follow a stand-in across a graph break
    return Handover(caster, first.layer.training, dtype, keep, real, len(served))


def op_arguments(handover: Handover | None, like: Tensor) -> CastArguments:
    if handover is None:
        return CastArguments()
    state = handover.caster.op_state("forward", handover.training, like.is_meta)
    return CastArguments(*state, handover.caster.recipe_json, handover.dtype, handover.keep, handover.real)


def outputs(
    ctx: Any,
    handover: Handover | None,
    y: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    parts: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    """For the end of a forward pass: the output, or a stand-in that takes no memory, and the codes."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
    if handover is None:
        return (y,)
    ctx.mark_non_differentiable(*parts)
    return y if handover.real else torch.empty_strided(shape, (0, 0), dtype=dtype, device=y.device), *parts


def shared(x: Tensor, feeding: Feeding) -> Tensor:
    """`x` with one cast for all the readers, unless it has one already."""
    if (
        len(feeding.readers) < 2
        or has_codes(x)
        or not is_plain(x)
        or x.ndim == 0
        or x.dtype not in LAYER_DTYPES
    ):
        return x
    handover = hand_over(feeding, x, x.dtype)
    if handover is None:
        return x
    parts = cast_input(as_rows(x.detach()), backend_name(x.device), *op_arguments(handover, x))
    return handover.attach(x.view_as(x), parts)


def as_rows(x: Tensor, axes: int = 1) -> Tensor:
    """A matrix whose rows are the last `axes` axes."""
    return x.unsqueeze(0).flatten(1) if x.ndim == axes else x.flatten(-axes).flatten(0, -2)


def is_plain(*tensors: Tensor | None) -> bool:
    """Kernels read a tensor's own dense memory, which a DTensor or a nested or sparse one does not have."""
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
    """No kernel works in float64."""
    return "reference" if x.dtype == torch.float64 else backend_name(x.device)
