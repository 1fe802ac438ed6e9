"""One adapter for each kind of layer, which says what modules it converts and why it refuses one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from octavo.conversion.bypass import defers_to_base
from octavo.conversion.linear_subclasses import equivalent_mixin
from octavo.conversion.wrappers import runs_class_forward
from octavo.nn import convolution
from octavo.nn.autograd import LAYER_DTYPES
from octavo.nn.experts import ExpertsForward
from octavo.nn.grouped import GroupedLinearForward
from octavo.nn.layer import RecipeLayer
from octavo.nn.linear import LinearForward
from octavo.nn.linear_maps import TransposedLinearForward
from octavo.nn.multihead import MultiheadAttentionForward
from octavo.nn.operands import bias_of
from octavo.nn.transformers_internals import defining_module
from octavo.ops.fp8_weight import Fp8Weight


@dataclass(frozen=True)
class Adapter:
    """Converts the layers of one class, by putting `mixin` before that class.

    `base` is the class's qualified name, so that other libraries' layers match without being imported.
    """

    base: str
    mixin: type[RecipeLayer]
    replaces: tuple[str, ...] = ("forward",)  # the methods that a subclass must not have changed

    def matches(self, cls: type) -> bool:
        return qualified_name(cls) == self.base

    def refusal(self, module: nn.Module) -> str | None:
        """Return why this module cannot be converted, or None if it can."""
        base = next(filter(self.matches, type(module).__mro__))
        for method in self.replaces:
            known = (getattr(base, method), getattr(self.mixin, method, None))
            if getattr(type(module), method) not in known:
                return f"{type(module).__name__} has its own {method}"
        if not runs_class_forward(module):
            return "its forward was replaced on the instance"
        if parametrize.is_parametrized(module):
            return "its weight is parametrized"
        reasons = (_weight_refusal(module, name) for name in self.mixin._linear_maps(module).values())
        return next(filter(None, reasons), None)


class _DecoratedAdapter(Adapter):
    """Matches classes whose `forward` was written by a decorator from the Python module `base`."""

    def matches(self, cls: type) -> bool:
        return defining_module(vars(cls).get("forward")) == self.base


class OptionalConvolution(Adapter):
    """Converts only under `all_convolutions=True`. A subclass's `forward` then runs around the mixin's."""

    def refusal(self, module: nn.Module) -> str | None:
        cls: Any = type(module)
        base: Any = next(filter(self.matches, cls.__mro__))
        if cls.forward is base.forward or isinstance(module, RecipeLayer) or defers_to_base(cls, base):
            return super().refusal(module)
        return f"{cls.__name__} has its own forward, which does not leave the weight to super().forward"


ADAPTERS = [
    Adapter("torch.nn.modules.linear.Linear", LinearForward),
    Adapter("transformers.pytorch_utils.Conv1D", TransposedLinearForward),
    Adapter("torch.nn.modules.conv.Conv1d", convolution.ConvolutionForward, ("forward", "_conv_forward")),
    Adapter("torch.nn.modules.conv.Conv2d", convolution.ConvolutionForward, ("forward", "_conv_forward")),
    OptionalConvolution("torch.nn.modules.conv.Conv3d", convolution.Conv3dForward, ("_conv_forward",)),
    OptionalConvolution("torch.nn.modules.conv.ConvTranspose1d", convolution.ConvTranspose1dForward, ()),
    OptionalConvolution("torch.nn.modules.conv.ConvTranspose2d", convolution.ConvTranspose2dForward, ()),
    OptionalConvolution("torch.nn.modules.conv.ConvTranspose3d", convolution.ConvTranspose3dForward, ()),
    Adapter("torch.nn.modules.activation.MultiheadAttention", MultiheadAttentionForward),
    Adapter("octavo.nn.grouped.PlainGroupedLinear", GroupedLinearForward),
    _DecoratedAdapter("transformers.integrations.moe", ExpertsForward),
]


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def adapter_for(module: nn.Module) -> Adapter | None:
    """Return the adapter of the module's nearest base class, or None. The latest adapter for a class wins."""
    cls: Any = type(module)
    adapter = next((each for base in cls.__mro__ for each in reversed(ADAPTERS) if each.matches(base)), None)
    if adapter and adapter.mixin is LinearForward and cls.forward is not nn.Linear.forward:
        plain = not isinstance(module, RecipeLayer)
        if plain and (mixin := equivalent_mixin(cls, bias_of(module) is not None)):
            return Adapter(adapter.base, mixin, replaces=())
    return adapter


def _weight_refusal(module: nn.Module, name: str) -> str | None:
    """Return why the parameter `name` cannot be quantised, or None if it can."""
    weight = module._parameters.get(name)
    if weight is None:
        return f"its {name} is computed, not a Parameter"
    if nn.parameter.is_lazy(weight):
        return "it is lazy; run a batch through the model, then convert"
    if weight.dtype not in LAYER_DTYPES:
        return f"its {name} is {weight.dtype}"
    if type(weight) not in (nn.Parameter, Fp8Weight) and not _is_gathered_by_fsdp(module, weight):
        return f"its {name} is a {type(weight).__name__}"
    return None


def _is_gathered_by_fsdp(module: nn.Module, weight: torch.Tensor) -> bool:
    """Whether `weight` is a DTensor of FSDP2's. Those are plain in forward, unlike tensor-parallel ones."""
    return type(weight).__name__ == "DTensor" and not getattr(module, "_distribute_module_applied", False)
