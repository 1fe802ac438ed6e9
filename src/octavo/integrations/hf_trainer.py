"""The callback for Hugging Face's `Trainer`."""

from typing import Any

from octavo.core.errors import UsageError
from octavo.core.recipe import Recipe
from octavo.integrations.recipe_state import Conversion, RecipeState

try:
    from transformers.trainer_callback import ExportableState, TrainerCallback
except ImportError as error:
    raise UsageError(
        'OctavoCallback needs transformers: run pip install ".[hf]" in a clone of Octavo.'
    ) from error

_KEY = "octavo"


class OctavoCallback(TrainerCallback, ExportableState):
    """A `Trainer` callback that converts the model and saves its recipes and scaling state in checkpoints.

    The state goes into each checkpoint's `trainer_state.json`, and is restored when training resumes.

    Args:
        recipe: The recipe to convert to. With None, the model stays as it is, or is converted as the
            checkpoint that it resumes from says.
        **options: Keywords of `octavo.convert`. They need a `recipe`.

    Raises:
        UsageError: If the recipe or an option is unknown. Also when training begins, if there is no recipe
            and the model is still not converted.
    """

    def __init__(self, recipe: str | Recipe | None = None, **options: Any) -> None:
        self._conversion = Conversion(recipe, options)
        self._saved: RecipeState | None = None

    def state(self) -> dict[str, Any]:
        """Return what `Trainer` saves. It may rebuild the callback from `args`, after the conversion."""
        return {"args": {}, "attributes": {}, _KEY: self._saved and self._saved.state_dict()}

    def on_init_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        """Convert the model before `Trainer` wraps it."""
        self._saved = self._conversion.apply(model)

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        """Convert the model if that is still needed, and restore the state of a resumed run."""
        # `model_init` makes a new model for each run, and a callback can be added late.
        self._saved = self._conversion.apply(model)
        entry = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if state.global_step > 0 and entry.get(_KEY) is not None:
            self._saved.load_state_dict(entry[_KEY])
        self._conversion.require_converted(model, type(self).__name__)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Store the final state for `trainer.save_state()`, which does not ask the callbacks for theirs."""
        state.stateful_callbacks[type(self).__name__] = self.state()
