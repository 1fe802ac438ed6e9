"""The names of a model's modules, as if no wrapper had been put around them."""

import re

from torch import nn

from octavo.core.errors import UsageError

# torch.compile and activation checkpointing add these to module names; state_dict keys may lack them.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return every path to every module, named as if the model were not wrapped."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    while (
        isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
        or "_orig_mod" in model._modules
    ):
        (model,) = model.children()
    return [
        (".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES), module)
        for name, module in model.named_modules(remove_duplicate=False)
    ]


def first_names(model: nn.Module) -> dict[nn.Module, str]:
    """Return each module once, with its first name. The modules come in reverse order."""
    return {module: name for name, module in reversed(named_modules(model))}


def without_peft_wrapper(name: str) -> str:
    """Return the name that a layer had before PEFT put it inside one of its own."""
    return re.sub(r"(\.(base_layer|original_module|modules_to_save\.\w+))+$", "", name)
