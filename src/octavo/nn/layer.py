"""What every low-precision layer has: a recipe, and state that follows the layer around."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo.core.recipe import Recipe
from octavo.nn import clock
from octavo.nn.scaling import Scaling


class RecipeLayer(nn.Module):
    """A mixin that goes before the PyTorch class whose weight it casts."""

    weight: Tensor
    _scaling: Scaling

    @property
    def recipe(self) -> Recipe:
        return self._scaling.recipe

    def _attach(self, scaling: Scaling) -> None:
        self._scaling = scaling
        clock.unwatch(self)
        if scaling.follows_steps:
            clock.watch(self)

    def _detach(self) -> None:
        clock.unwatch(self)
        del self._scaling

    def _scaling_for(self, weight: Tensor) -> Scaling:
        """The state to cast with in this forward pass."""
        scaling = self._scaling
        if scaling.tensors:
            # FSDP and Accelerate move parameters without calling `.to()` on the module.
            scaling.move_to(weight.device)
            if not torch.compiler.is_compiling():
                clock.forget_if_weight_was_written(self, weight)
        return scaling

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._scaling.move_to(self.weight.device)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        # Even a layer whose own weight is not among those loaded now sees other inputs.
        self._scaling.forget()
        self._scaling.move_to(self.weight.device)
        clock.accept_weight(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach(self._scaling)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
