"""One adapter for each kind of layer: which modules it takes, and why it refuses one."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import parametrize

from octavo.nn.autograd import LAYER_DTYPES
from octavo.nn.layer import RecipeLayer
from octavo.nn.linear import LinearForward


@dataclass(frozen=True)
class Adapter:
    """`base` is a qualified name, so that other libraries' layers match without being imported."""

    base: str
    mixin: type[RecipeLayer]

    def matched_class(self, module: nn.Module) -> type[nn.Module] | None:
        return next((cls for cls in type(module).__mro__ if qualified_name(cls) == self.base), None)

    def refusal(self, module: nn.Module) -> str | None:
        base = self.matched_class(module)
        assert base is not None
        if type(module).forward not in (base.forward, self.mixin.forward):
            return f"{type(module).__name__} has its own forward"
        if "forward" in vars(module) and not is_accelerate_hooked(module):
            return "its forward was replaced on the instance"
        if parametrize.is_parametrized(module):
            return "its weight is parametrized"
        weight = module._parameters.get("weight")
        if weight is None:
            return "its weight is computed, not a Parameter"
        if nn.parameter.is_lazy(weight):
            return "it is lazy; run a batch through the model, then convert"
        if weight.dtype not in LAYER_DTYPES:
            return f"its weight is {weight.dtype}"
        if type(weight) is not nn.Parameter and not _is_gathered_by_fsdp(module, weight):
            return f"its weight is a {type(weight).__name__}"
        return None


ADAPTERS = (Adapter("torch.nn.modules.linear.Linear", LinearForward),)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def adapter_for(module: nn.Module) -> Adapter | None:
    return next((adapter for adapter in ADAPTERS if adapter.matched_class(module)), None)


def is_accelerate_hooked(module: nn.Module) -> bool:
    inner = getattr(vars(module).get("_old_forward"), "__func__", None)
    return "_hf_hook" in vars(module) and inner is type(module).forward


def _is_gathered_by_fsdp(module: nn.Module, weight: torch.Tensor) -> bool:
    """FSDP2's shards are plain tensors again in forward; tensor parallelism's are not."""
    return type(weight).__name__ == "DTensor" and not getattr(module, "_distribute_module_applied", False)
