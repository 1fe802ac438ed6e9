"""Stepping, saving and loading a model's scaling state."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from octavo.core.errors import UsageError
from octavo.nn.layer import RecipeLayer
from octavo.nn.module_names import named_modules, without_peft_wrapper
from octavo.nn.scaling import step_hook
from octavo.ops.weight_cache import drop_weight_casts

STATE_VERSION = 1
_VERSION_KEY = "format_version"


def recipe_layers(model: nn.Module) -> dict[RecipeLayer, str]:
    """Return each low-precision layer once, with its first name."""
    layers: dict[RecipeLayer, str] = {}
    for name, module in named_modules(model):
        if isinstance(module, RecipeLayer):
            layers.setdefault(module, name)
    return layers


def step(model: nn.Module) -> None:
    """Push each recorded amax into its history and set the delayed scales, as an optimizer's step does.

    Call it only if you update the weights without a `torch.optim.Optimizer`. If the weights changed and no
    training pass ran, as in an EMA copy, the histories are emptied.

    Args:
        model: A converted model, or any module that holds converted layers.

    Raises:
        OctavoError: If `model` is not a module.
    """
    layers = list(recipe_layers(model))
    step_hook.notice_update(model, layers)
    step_hook.step_layers(layers)


def is_ordinary_linear(module: nn.Module) -> bool:
    """Whether this is an `nn.Linear` with no forward of its own.

    A stored scaling state or tuning plan must cover all such layers, but may lack those of any other kind.
    """
    subclasses = [cls for cls in type(module).__mro__ if issubclass(cls, nn.Linear) and cls is not nn.Linear]
    return (
        isinstance(module, nn.Linear)
        and not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        and not any("forward" in vars(cls) and not issubclass(cls, RecipeLayer) for cls in subclasses)
    )


def _named_tensors(layers: Mapping[RecipeLayer, str], current: bool = False) -> dict[str, Tensor]:
    """Return the layers' own tensors by key or, with `current`, those that the next pass will find."""
    tensors = {}
    for layer, name in layers.items():
        scalings = layer._current_scalings() if current else layer._scalings
        for linear_map, scaling in zip(layer._linear_maps(layer), scalings, strict=True):
            for part, tensor in scaling.tensors.items():
                tensors[".".join(filter(None, (name, linear_map, part)))] = tensor
    return tensors


def scaling_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a copy of a model's amax histories, delayed scales and RNG state.

    They are not part of `state_dict()`. Save them beside it to resume training with the same bits.

    Args:
        model: A converted model. Wrappers such as DDP and torch.compile do not change the keys.

    Returns:
        A flat dictionary of tensors, with a format version, which safetensors can store.

    Raises:
        OctavoError: If `model` is not a module.
    """
    state = {
        key: tensor.clone() for key, tensor in _named_tensors(recipe_layers(model), current=True).items()
    }
    return {_VERSION_KEY: torch.tensor(STATE_VERSION, device="cpu"), **state}


def merged_scaling_state(states: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Merge several ranks' states: the largest amaxes and counters, and the scales that clip least."""
    merged: dict[str, Tensor] = {}
    for key in dict.fromkeys(key for state in states for key in state):
        stacked = torch.stack([state[key] for state in states if key in state])
        if key.rpartition(".")[2] == "scales":  # zero stands for no scale
            merged[key] = stacked.where(stacked > 0, torch.inf).amin(0).nan_to_num(posinf=0.0)
        else:
            merged[key] = stacked.amax(0)
    return merged


def load_scaling_state(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Restore a model's scaling state. Load the weights first, since that empties the histories.

    Args:
        model: A model that is converted as it was when the state was saved.
        state: What `scaling_state` returned.

    Raises:
        OctavoError: If the state has a newer format, or does not fit the model's layers and recipes. The
            model is then unchanged.
    """
    _check_version(state)
    layers = recipe_layers(model)
    unknown = {layer: name for layer, name in layers.items() if _was_left_alone(layer, name, state)}
    known = {layer: name for layer, name in layers.items() if layer not in unknown}
    live = _named_tensors(known)
    _check_state(_without_wrapped_heads(state, model), live)
    if unknown:
        warnings.warn(
            f"This scaling state has nothing for {min(unknown.values())!r} ({len(unknown)} layers in all), "
            "which will start from an empty history. Skip them in convert to train as when it was saved.",
            stacklevel=2,
        )
    for key, tensor in live.items():
        tensor.data.copy_(state[key])
    for layer in known:
        for scaling in layer._scalings:
            scaling.scales_were_replaced(scaling.tensors["scales"].tolist() if scaling.slots else ())
        step_hook.accept_weight(layer)
    for layer in unknown:
        step_hook.reset_history(layer)
    drop_weight_casts()


def _was_left_alone(layer: RecipeLayer, name: str, state: Mapping[str, Tensor]) -> bool:
    keys = _named_tensors({layer: name}).keys()
    return bool(keys) and not is_ordinary_linear(layer) and keys.isdisjoint(state)


def _without_wrapped_heads(state: Mapping[str, Tensor], model: nn.Module) -> Mapping[str, Tensor]:
    """Drop, with a warning, the state of unconverted layers inside PEFT's wrappers.

    `convert` leaves a wrapped head or router alone by default, but a stored state may have entries for it.
    """
    plain = {
        name
        for name, module in named_modules(model)
        if not isinstance(module, RecipeLayer) and without_peft_wrapper(name) != name
    }
    surplus = {key for key in state if key.rpartition(".")[0] in plain}
    if not surplus or not recipe_layers(model):
        return state
    warnings.warn(
        f"This scaling state has {min(surplus)!r} ({len(surplus)} in all), whose layer is not converted. "
        "Name it in convert's overrides to train as when the state was saved.",
        stacklevel=3,
    )
    return {key: tensor for key, tensor in state.items() if key not in surplus}


def _check_version(state: Mapping[str, Tensor]) -> None:
    version = state.get(_VERSION_KEY) if isinstance(state, Mapping) else None
    if not isinstance(version, Tensor) or version.numel() != 1:
        raise UsageError(
            f"This has no {_VERSION_KEY!r} entry, so it is not what octavo.scaling_state() gives."
        )
    if version.item() != STATE_VERSION:
        raise UsageError(
            f"This scaling state has format version {version.item()} and this Octavo reads {STATE_VERSION}; "
            "upgrade Octavo."
        )


def _check_state(state: Mapping[str, Tensor], live: dict[str, Tensor]) -> None:
    advice = "convert the model with the recipe and options that the state was saved under"
    given = state.keys() - {_VERSION_KEY}
    for problem, keys in (("lacks", live.keys() - given), ("has no place for", given - live.keys())):
        if keys:
            subject = "scaling state" if problem == "lacks" else "model"
            raise UsageError(f"The {subject} {problem} {min(keys)!r} ({len(keys)} in all); {advice}.")
    for key, tensor in live.items():
        stored = state[key]
        if not isinstance(stored, Tensor) or (stored.shape, stored.dtype) != (tensor.shape, tensor.dtype):
            found = (
                f"{stored.dtype} {list(stored.shape)}"
                if isinstance(stored, Tensor)
                else type(stored).__name__
            )
            raise UsageError(
                f"{key!r} is {found}, but the model needs {tensor.dtype} {list(tensor.shape)}; {advice}."
            )
        if not (stored.isfinite() & (stored >= 0)).all():
            raise UsageError(
                f"{key!r} holds a negative or non-finite number, so the state is damaged; load another."
            )
