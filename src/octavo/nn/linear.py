"""The linear layer."""

import itertools
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core import presets
from octavo.core.recipe import Recipe
from octavo.nn.autograd import linear
from octavo.nn.fp8_parameter import Fp8WeightLayer
from octavo.nn.prequantized_input import take_output
from octavo.nn.scaling.state import Scaling

_meta_layers = itertools.count()


class LinearForward(Fp8WeightLayer):
    """`torch.nn.Linear`'s forward pass under a recipe; `convert` mixes it into existing layers."""

    bias: Any  # None, or a Parameter; typed loosely to agree with nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        """Return `input · weightᵀ + bias`, with the shapes and types of `torch.nn.Linear`.

        Raises:
            OctavoError: If `input` has the wrong width, type or device, or is sparse or nested.
        """
        if hasattr(input, "_octavo_outputs") and (y := take_output(input, self)) is not None:
            return y
        weight = self.weight
        return linear(input, weight, self.bias, self._scaling_for(weight), self.training)


class Linear(LinearForward, nn.Linear):
    """A `torch.nn.Linear` whose three GEMMs run under a recipe. Its parameters keep their own type.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether the layer has a bias.
        device: Where to create the parameters.
        dtype: The parameters' type.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.

    Raises:
        OctavoError: If the recipe is unknown.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "fp8",
    ) -> None:
        chosen = presets.recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._attach(Scaling(chosen, seed_from_generator(self.weight.device), self.weight.device))


def seed_from_generator(device: torch.device) -> int:
    """Return a seed for stochastic rounding that follows `manual_seed` and differs for each layer.

    It only reads the generator's state, so the weights that later layers draw stay as they would be.
    """
    if device.type == "meta":  # nothing was drawn, so the generator is the same for every layer
        return next(_meta_layers)
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return zlib.crc32(state.numpy().tobytes())
