"""Stores a model's recipes and scaling state as JSON values, which any trainer's checkpoint can hold."""

import base64
import glob
import inspect
import json
import warnings
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from octavo.conversion import convert, revert
from octavo.conversion.fusion.fusion_plan import FusionOptions, fusion_options_of
from octavo.conversion.fusion.module import FusedModule
from octavo.conversion.survey import survey
from octavo.core import presets
from octavo.core.errors import OctavoError, UsageError, require_choice
from octavo.core.recipe import Recipe
from octavo.nn.module_names import named_modules
from octavo.nn.scaling.model_state import load_scaling_state, recipe_layers, scaling_state
from octavo.ops.fp8_weight import reads_fp8_weights

FORMAT, VERSION = "octavo recipe state", 2
# Version 1 of the format lacks these options.
_OFF_IN_VERSION_1 = {"merge_projections": False, "keep_weight_casts": False}


class RecipeState:
    """Saves and restores what `model.state_dict()` leaves out: recipes, fusion and scaling state.

    Restore it after the weights, since loading weights empties the amax history.

    Args:
        model: The model whose state this reads and writes.

    Raises:
        UsageError: If `model` is not a module.
    """

    def __init__(self, model: nn.Module) -> None:
        named_modules(model)  # raises unless it is a module
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        """Return the model's present state as a dict that holds only JSON values."""
        indices: dict[str, int] = {}
        layers = {
            name: indices.setdefault(recipe.to_json(), len(indices))
            for name, recipe in self._recipes().items()
        }
        tensors = {key: tensor.cpu() for key, tensor in scaling_state(self._model).items()}
        return {
            "format": FORMAT,
            "version": VERSION,
            "recipes": [json.loads(text) for text in indices],
            "layers": layers,
            "fusion": self._fusion(),
            "scaling": base64.b64encode(safetensors.torch.save(tensors)).decode(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved state. A plain model is first converted as the saved one was.

        A converted model keeps its recipes. If they differ from the saved ones, it warns and ignores the
        state.

        Args:
            state: What `state_dict` returned.

        Raises:
            UsageError: If the state is damaged, is from a newer Octavo or does not fit the model.
        """
        stored, fusion, scaling = _read(state)
        own = self._recipes()
        if own and own != stored:
            name = min(name for name in own.keys() | stored.keys() if own.get(name) != stored.get(name))
            warnings.warn(
                f"The checkpoint ran {name!r} in {stored.get(name, 'full precision')}, but the model runs "
                f"it in {own.get(name, 'full precision')}. The model keeps its recipes, and the saved "
                "scaling state is not used; to go on as before, convert nothing and give no recipe.",
                stacklevel=2,
            )
        elif own:
            load_scaling_state(self._model, scaling)
        elif stored:
            self._convert(stored, fusion, scaling)

    def _recipes(self) -> dict[str, Recipe]:
        return {name: layer.recipe for layer, name in recipe_layers(self._model).items()}

    def _fusion(self) -> dict[str, Any]:
        """Return the names of the fused modules, and the options of `convert` that fuse them."""
        fused = [name for name, module in named_modules(self._model) if isinstance(module, FusedModule)]
        return {"modules": fused, **fusion_options_of(self._model)._asdict()}

    def _convert(
        self, recipes: dict[str, Recipe], fusion: dict[str, Any], scaling: dict[str, Tensor]
    ) -> None:
        """Convert exactly the saved modules and load their scaling state, or revert if that fails."""
        layers = survey(self._model, all_convolutions=True)
        convertible = {layer.name for layer in layers if layer.adapter and not layer.obstacle}
        if missing := recipes.keys() - convertible:
            raise UsageError(
                f"The checkpoint has a recipe for {min(missing)!r}, which is no convertible layer of this "
                "model; build the model as the saved one was built."
            )
        overrides = {glob.escape(name): recipe for name, recipe in recipes.items()}
        names = {*recipes, *fusion["modules"]}
        changed = {module for name, module in named_modules(self._model) if name in names}
        # `convert` leaves heads and routers alone by itself, and then gives their role as the reason.
        changed |= {layer.module for layer in layers if layer.role}
        flags = {flag: fusion[flag] for flag in FusionOptions._fields}
        flags["all_convolutions"] = True
        if any(map(reads_fp8_weights, recipes.values())):
            flags["weights"] = "fp8"
        convert(self._model, overrides=overrides, skip=lambda _, module: module not in changed, **flags)
        try:
            load_scaling_state(self._model, scaling)
        except BaseException:
            revert(self._model)
            raise


def _read(state: Any) -> tuple[dict[str, Recipe], dict[str, Any], dict[str, Tensor]]:
    """Validate a saved state, and return its recipes by layer, its fusion options and its scaling state."""
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise UsageError("This is not what RecipeState.state_dict() gives.")
    if (version := state.get("version")) not in (1, VERSION):
        raise UsageError(
            f"This state has format version {version!r}; this Octavo reads 1 to {VERSION}, so upgrade Octavo."
        )
    try:
        recipes = dict(enumerate(Recipe.from_json(json.dumps(entry)) for entry in state["recipes"]))
        scaling = safetensors.torch.load(base64.b64decode(state["scaling"], validate=True))
        stored = _OFF_IN_VERSION_1 | state["fusion"] if version == 1 else state["fusion"]
        fusion: dict[str, Any] = {flag: bool(stored[flag]) for flag in FusionOptions._fields}
        fusion["modules"] = set(state["fusion"]["modules"])
        return {name: recipes[index] for name, index in state["layers"].items()}, fusion, scaling
    except OctavoError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        raise UsageError(
            f"The recipe state is damaged ({error!r}); resume from another checkpoint."
        ) from error


class Conversion:
    """The conversion that a trainer's callback or plugin will apply. Its arguments are checked at once."""

    def __init__(self, recipe: str | Recipe | None, options: dict[str, Any]) -> None:
        for option in options:
            require_choice("option of convert", option, list(inspect.signature(convert).parameters)[2:])
        if recipe is None and options:
            raise UsageError(f"{min(options)}= is passed on to convert, so it needs a recipe such as 'fp8'.")
        self._recipe, self._options = None if recipe is None else presets.recipe(recipe), options

    def apply(self, model: nn.Module) -> RecipeState:
        if self._recipe is not None:
            convert(model, self._recipe, **self._options)
        return RecipeState(model)

    def require_converted(self, model: nn.Module, owner: str) -> None:
        """Raise UsageError, naming the class `owner`, if nothing has converted the model."""
        if self._recipe is None and not recipe_layers(model):
            raise UsageError(
                f"{owner} has no recipe, the model is not converted, and no checkpoint names one; "
                f"write {owner}('fp8'), or call octavo.convert first."
            )
