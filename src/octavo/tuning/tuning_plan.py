"""The plan that `tune` returns: how it is applied to a model, saved and loaded."""

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from octavo.conversion.convert import SKIPPED, Model, convert
from octavo.conversion.fp8_weights import require_ordinary_weights
from octavo.conversion.fusion.fusion_plan import fusion_options_of
from octavo.conversion.fusion.module import REFUSAL_ATTRIBUTE
from octavo.conversion.summary import REASON_ATTRIBUTE
from octavo.conversion.survey import NOT_REQUESTED, LayerInfo, survey
from octavo.core.errors import OctavoError, UsageError
from octavo.core.files import atomic_write
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.registry import use_choices
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.layer import RecipeLayer
from octavo.nn.scaling.model_state import is_ordinary_linear
from octavo.tuning.attention_order import BACKENDS, prefer

FORMAT, VERSION = "octavo tuning plan", 3

Value = TypeVar("Value")


@dataclass(frozen=True)
class Choice:
    """The plan's entry for one layer: its weight's shape, and a recipe or the reason why it has none."""

    shape: tuple[int, ...]
    recipe: Recipe | None
    reason: str | None = None


def is_open_to_choice(layer: LayerInfo) -> bool:
    """Whether a plan has an entry for this layer, because it is converted or could be."""
    return isinstance(layer.module, RecipeLayer) or (layer.adapter is not None and layer.obstacle is None)


@dataclass(frozen=True, repr=False)
class TuningPlan:
    """The choices of `octavo.tune` for one model: a recipe or none for each layer, and a kernel for each op.

    Get one from `octavo.tune` or `TuningPlan.load`, and use it with `apply`. Its properties serve a call of
    `octavo.convert` that you write yourself.
    """

    _layers: dict[str, Choice]
    _kernels: dict[str, str]
    _fuse: bool = False
    _attention: str | None = None
    _keep_weight_casts: bool = False

    @property
    def overrides(self) -> dict[str, Recipe | None]:
        """The `overrides` for `octavo.convert`: each layer's recipe, or None to leave it unconverted.

        If they name 3-D or transposed convolutions, pass `all_convolutions=True` too.
        """
        return {glob.escape(name): choice.recipe for name, choice in self._layers.items()}

    @property
    def fuse(self) -> bool:
        """The `fuse` argument for `octavo.convert`."""
        return self._fuse

    @property
    def keep_weight_casts(self) -> bool:
        """The `keep_weight_casts` argument for `octavo.convert`."""
        return self._keep_weight_casts

    @property
    def attention(self) -> str | None:
        """The attention back end to try first: "cudnn", "flash", "efficient", or None for no preference."""
        return self._attention

    def apply(self, model: Model) -> Model:
        """Convert `model` as planned, in place.

        The chosen kernels and attention back end apply to the whole process from now on. Fusion options that
        the model already has are kept.

        Args:
            model: The tuned model, or another with the same layer names and shapes.

        Returns:
            `model` itself.

        Raises:
            UsageError: If the plan was made for another model. Nothing is changed then.
        """
        layers = {own.name: own for own in survey(model, all_convolutions=True) if is_open_to_choice(own)}
        # A 3-D or transposed convolution is in the plan only if it was converted when the model was tuned.
        optional = [own.name for own in survey(model) if own.obstacle == NOT_REQUESTED]
        unrequested = {name: layers.pop(name).module for name in optional if name not in self._layers}
        # A plan may be older than a layer's adapter. That layer was timed unconverted, and stays so.
        unplanned = {
            layer.module
            for name, layer in layers.items()
            if name not in self._layers and not is_ordinary_linear(layer.module)
        }
        self._require_fit({name: layer for name, layer in layers.items() if layer.module not in unplanned})
        left = {glob.escape(name): None for name, layer in layers.items() if layer.module in unplanned}
        require_ordinary_weights(model, "A tuning plan")
        earlier = fusion_options_of(model)
        recipes = [choice.recipe for choice in self._layers.values() if choice.recipe]
        packed = any(isinstance(module, PackedLayer) for module in model.modules())
        converted = any(isinstance(module, RecipeLayer) for module in model.modules())
        fuse, keep = self._fuse or earlier.fuse, self._keep_weight_casts or earlier.keep_weight_casts
        if recipes or self._fuse or converted or not packed:  # a packed model gets only the kernels
            convert(
                model,
                recipes[0] if recipes else "fp32",  # this decides whether fused ops save in FP8
                skip=lambda _, module: vars(module).get(REFUSAL_ATTRIBUTE, ())[1:] == (SKIPPED,),
                overrides=left | dict.fromkeys(map(glob.escape, unrequested)) | self.overrides,
                all_convolutions=True,
                **earlier._replace(fuse=fuse, keep_weight_casts=keep)._asdict(),
            )
            for module in unrequested.values():
                vars(module).pop(REASON_ATTRIBUTE, None)
        for module in unplanned:
            vars(module)[REASON_ATTRIBUTE] = "the tuning plan does not know it; tune again"
        for name, choice in self._layers.items():
            if choice.reason:
                vars(layers[name].module)[REASON_ATTRIBUTE] = choice.reason
        use_choices(self._kernels)
        if self._attention:
            with torch.cuda.device_of(next(model.parameters())):  # `prefer` uses the current GPU
                prefer(self._attention)
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. A failure leaves an earlier file at `path` intact.

        Args:
            path: The file to write.

        Raises:
            UsageError: If `path` is not a path or cannot be written.
        """
        target = _as_path(path)
        try:
            with atomic_write(target) as draft:
                draft.path.write_text(json.dumps(plan_fields(self), indent=2) + "\n")
        except OSError as error:
            raise UsageError(f"Cannot save the plan as {target}: {error.strerror or error}.") from error

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "TuningPlan":
        """Read a plan that `save` wrote.

        Args:
            path: The file to read.

        Returns:
            The plan.

        Raises:
            UsageError: If the file cannot be read, is damaged, is not a plan or is from a newer Octavo.
        """
        try:
            return plan_from_fields(json.loads(_as_path(path).read_bytes()))
        except OSError as error:
            raise UsageError(f"Cannot read the plan {path}: {error.strerror or error}.") from error
        except OctavoError as error:
            raise UsageError(f"Cannot use the plan {path}. {error}") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"The plan {path} is cut short or is not JSON; run octavo.tune again."
            ) from error

    def __repr__(self) -> str:
        converted = sum(choice.recipe is not None for choice in self._layers.values())
        return (
            f"<TuningPlan: {converted} of {len(self._layers)} layers converted, {len(self._kernels)} kernels>"
        )

    def _require_fit(self, layers: dict[str, LayerInfo]) -> None:
        """Raise UsageError unless `layers` have exactly the plan's names and shapes."""
        for name in (*self._layers, *layers):
            if name not in layers:
                problem = f"this one has no convertible layer {name!r}"
            elif name not in self._layers:
                problem = f"it does not know the layer {name!r}"
            elif (shape := tuple(layers[name].weights[0].shape)) != self._layers[name].shape:
                problem = f"the weight of {name!r} has shape {shape}, not {self._layers[name].shape}"
            else:
                continue
            raise UsageError(f"The plan was made for another model: {problem}. Run octavo.tune on this one.")


def plan_fields(plan: TuningPlan) -> dict[str, Any]:
    """Return the plan as JSON values. Each recipe is stored once, and layers refer to it by index."""
    indices: dict[str, int] = {}
    layers = {
        name: {
            "shape": list(choice.shape),
            "recipe": choice.recipe and indices.setdefault(choice.recipe.to_json(), len(indices)),
            "reason": choice.reason,
        }
        for name, choice in plan._layers.items()
    }
    recipes = [json.loads(text) for text in indices]
    # Training checkpoints hold a hash of these fields, so a plan uses the lowest version that can express it.
    version = 3 if plan._attention or plan._keep_weight_casts else 2 if plan._fuse else 1
    fields = {"format": FORMAT, "version": version, "recipes": recipes, "layers": layers}
    fields["kernels"] = plan._kernels
    if version >= 2:
        fields["fuse"] = plan._fuse
    if version >= 3:
        fields |= {"attention": plan._attention, "keep_weight_casts": plan._keep_weight_casts}
    return fields


def plan_from_fields(fields: Any) -> TuningPlan:
    """Validate what `plan_fields` returned, and build the plan. It raises UsageError for anything else."""
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise UsageError("It is not a plan that octavo.tune made.")
    if (version := fields.get("version")) not in (1, 2, VERSION):
        raise UsageError(
            f"It has format version {version!r} and this Octavo reads up to {VERSION}; upgrade Octavo."
        )
    try:
        recipes = dict(enumerate(Recipe.from_json(json.dumps(entry)) for entry in fields["recipes"]))
        layers = {name: _read_choice(recipes, **entry) for name, entry in fields["layers"].items()}
        kernels = {key: _typed(name, str) for key, name in fields["kernels"].items()}
        fuse = version >= 2 and _typed(fields["fuse"], bool)
        attention = fields["attention"] if version >= 3 else None
        if attention is not None and attention not in BACKENDS:
            raise KeyError(attention)
        keep = version >= 3 and _typed(fields["keep_weight_casts"], bool)
        return TuningPlan(layers, kernels, fuse, attention, keep)
    except (KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"It is damaged ({error!r}); run octavo.tune again.") from error


def _read_choice(recipes: dict[int, Recipe], shape: Any, recipe: Any, reason: Any) -> Choice:
    sizes = tuple(_typed(size, int) for size in shape)
    if recipe is None:
        return Choice(sizes, None, _typed(reason, str))
    return Choice(sizes, recipes[_typed(recipe, int)])


def _typed(value: Any, kind: type[Value]) -> Value:
    if type(value) is not kind:
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A plan's path is text or a Path, not {type(path).__name__}.")
    return Path(path)
