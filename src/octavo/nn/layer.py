"""What every low-precision layer has: a recipe, and state that follows the layer around."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo.core.recipe import Recipe
from octavo.nn.scaling import step_hook
from octavo.nn.scaling.state import Scaling


class RecipeLayer(nn.Module):
    """A mixin that goes before the PyTorch class whose weights it casts."""

    weight: Tensor
    sets_own_recipe = False  # `convert` and `revert` leave such a layer alone
    _scalings: tuple[Scaling, ...]  # one for each of `_linear_maps`

    @classmethod
    def _linear_maps(cls, layer: nn.Module) -> dict[str, str]:
        """Names each linear map of a layer, converted or not, and gives the parameter that it reads.

        The name goes into the keys of the scaling state; a layer's only map needs none.
        """
        return {"": "weight"}

    @property
    def _scaling(self) -> Scaling:
        return self._scalings[0]

    @property
    def recipe(self) -> Recipe:
        return self._scalings[0].recipe

    def _attach(self, *scalings: Scaling) -> None:
        step_hook.unwatch(self)
        self._scalings = scalings
        for scaling in scalings:
            scaling.ran = False  # a copy has run no pass of its own
        if scalings[0].follows_steps:
            step_hook.watch(self)

    def _detach(self) -> None:
        step_hook.unwatch(self)
        del self._scalings

    def _scaling_for(self, weight: Tensor, index: int = 0) -> Scaling:
        """The state to cast with in this forward pass. `weight` is the whole parameter of map `index`."""
        scaling = self._scalings[index]
        if scaling.tensors:
            # FSDP and Accelerate move parameters without calling `.to()` on the module.
            scaling.move_to(weight.device)
            if torch.compiler.is_compiling():
                return scaling
            scaling.ran |= self.training
            if step_hook.weight_changed(self, weight, index):
                if not self.training:  # an evaluation, perhaps with borrowed weights, must leave no trace
                    return scaling.without_scales()
                step_hook.start_afresh(self)
        return scaling

    def _settled_scalings(self) -> tuple[Scaling, ...]:
        """The state as the next training pass will find it, for saving or copying."""
        if not step_hook.own_weights_changed(self):
            return self._scalings
        scalings = copy.deepcopy(self._scalings)
        for scaling in scalings:
            scaling.forget()
            scaling.advance_forward_stream()
        return scalings

    def _follow_weights(self) -> None:
        for scaling, weight in zip(self._scalings, step_hook.own_weights(self), strict=True):
            if weight is not None:
                scaling.move_to(weight.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        accounted_for = not step_hook.own_weights_changed(self)
        super()._apply(*args, **kwargs)
        self._follow_weights()
        if accounted_for:  # a move may put the same values in a new tensor
            step_hook.accept_weight(self)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._follow_weights()
        # Even a layer whose own weight is not among those loaded now sees other inputs.
        step_hook.start_afresh(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_scalings": self._settled_scalings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        only = vars(self).pop("_scaling", None)  # as the first release pickled it
        self._attach(*self._scalings if only is None else (only,))

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"recipe={self.recipe}")))
