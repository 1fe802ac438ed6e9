"""Forward passes for other libraries' and users' layers that compute one linear map in their own way."""

from typing import Any

from torch import Tensor

from octavo.nn.autograd import linear
from octavo.nn.layer import RecipeLayer


class TransposedLinearForward(RecipeLayer):
    """The forward pass of GPT-2's `Conv1D`, whose weight is [in, out]."""

    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return linear(x, weight.T, self.bias, self._scaling_for(weight), self.training)


class SubclassLinearForward(RecipeLayer):
    """The forward pass of a subclass of `nn.Linear` that computes the same, under any argument name."""

    bias: Any

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        weight = self.weight
        return linear(x, weight, self.bias, self._scaling_for(weight), self.training)


class CastingLinearForward(RecipeLayer):
    """The forward pass of a subclass of `nn.Linear` that first converts its weight to the input's type."""

    bias: Any

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        weight = self.weight
        return linear(x, weight.to(x.dtype), self.bias, self._scaling_for(weight), self.training)
