"""The precision plugin for Lightning."""

import contextlib
from typing import Any

import torch
from torch import nn

from octavo.core.errors import UsageError, require_choice
from octavo.core.recipe import Recipe
from octavo.integrations.recipe_state import Conversion, RecipeState

try:
    from lightning.pytorch.plugins.precision import Precision
except ImportError as error:
    raise UsageError(
        'OctavoPrecision needs Lightning: run pip install ".[lightning]" in a clone of Octavo.'
    ) from error

_KEY = "octavo"


class OctavoPrecision(Precision):
    """A Lightning plugin that converts the module and saves its recipes and scaling state in checkpoints.

    Args:
        recipe: The recipe to convert to. With None, the module stays as it is, or is converted as the
            checkpoint that it resumes from says.
        precision: "32-true" or "bf16-mixed", for all that is not converted. It replaces the Trainer's own
            flag.
        **options: Keywords of `octavo.convert`. They need a `recipe`.

    Raises:
        UsageError: If the recipe, the precision or an option is unknown. Also at the first forward pass, if
            there is no recipe and the module is still not converted.
    """

    def __init__(
        self, recipe: str | Recipe | None = None, *, precision: str = "32-true", **options: Any
    ) -> None:
        require_choice("precision", precision, ("32-true", "bf16-mixed"))
        super().__init__()
        self.precision = precision
        self._conversion = Conversion(recipe, options)
        self._module: Any = None
        self._saved: RecipeState | None = None
        self._checked = False

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Convert the module in place, and return it."""
        self._module, self._saved, self._checked = module, self._conversion.apply(module), False
        return module

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """Return the autocast context for `precision`."""
        if not self._checked:  # not earlier, since loading a checkpoint may still convert the module
            self._conversion.require_converted(self._module, type(self).__name__)
            self._checked = True
        if self.precision == "32-true":
            return contextlib.nullcontext()
        return torch.autocast(self._module.device.type, torch.bfloat16)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the recipes and scaling state to the checkpoint."""
        if self._saved is not None:
            checkpoint[_KEY] = self._saved.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the recipes and scaling state, if the checkpoint has them."""
        if self._saved is not None and _KEY in checkpoint:
            self._saved.load_state_dict(checkpoint[_KEY])
