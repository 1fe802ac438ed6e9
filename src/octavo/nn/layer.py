"""What every low-precision layer has: a recipe, and state that follows the layer around."""

import copy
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
            if not torch.compiler.is_compiling() and clock.weight_changed(self, weight):
                if not self.training:  # an evaluation, perhaps with borrowed weights, must leave no trace
                    return scaling.without_scales()
                clock.start_afresh(self)
        return scaling

    def _settled_scaling(self) -> Scaling:
        """The state as the next training pass will find it, for saving or copying."""
        if not clock.weight_changed(self, clock.own_weight(self)):
            return self._scaling
        scaling = copy.deepcopy(self._scaling)
        scaling.forget()
        scaling.advance_forward_stream()
        return scaling

    def _follow_weight(self) -> None:
        if (weight := clock.own_weight(self)) is not None:
            self._scaling.move_to(weight.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        accounted_for = not clock.weight_changed(self, clock.own_weight(self))
        super()._apply(*args, **kwargs)
        self._follow_weight()
        if accounted_for:  # a move may put the same values in a new tensor
            clock.accept_weight(self)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._follow_weight()
        # Even a layer whose own weight is not among those loaded now sees other inputs.
        clock.start_afresh(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_scaling": self._settled_scaling()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach(self._scaling)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
