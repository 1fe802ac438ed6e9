"""`octavo.matmul`: a matrix multiplication under a recipe, for users' own layers."""

import dataclasses
import functools
import operator
from typing import Any

import torch
from torch import Tensor

from octavo.core import presets
from octavo.core.cast import Cast, Delayed
from octavo.core.errors import TensorError
from octavo.core.operand_plan import plan_for
from octavo.core.recipe import Product, Recipe
from octavo.nn.autograd import linear
from octavo.nn.grouped import grouped_matmul
from octavo.nn.scaling.state import Scaling

_PARTS = (Recipe, Product, Cast, Delayed)
_FIELDS = {part: [field.name for field in dataclasses.fields(part)] for part in _PARTS}


def matmul(a: Tensor, b: Tensor, recipe: str | Recipe = "fp8") -> Tensor:
    """Compute `torch.matmul`, and its gradients, under a recipe.

    It keeps no state: a delayed cast uses the tensor's own amax, and stochastic rounding draws its seed from
    PyTorch's generator.

    Args:
        a: The left operand, [..., m, k], which is cast as an activation.
        b: The right operand, [..., k, n], which is cast as a weight.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.

    Returns:
        A tensor with the shape and type that `torch.matmul` gives.

    Raises:
        OctavoError: If the recipe is unknown, or the operands do not fit in shape, type or device.
    """
    _check(a, b)
    scaling = _StatelessScaling(recipe, a.device)
    if b.ndim == 1:
        return linear(a, b.unsqueeze(0), None, scaling, False).squeeze(-1)
    if b.ndim == 2:
        return linear(a, b.T, None, scaling, False)
    rows = a.unsqueeze(0) if a.ndim == 1 else a
    batch, (m, k), n = torch.broadcast_shapes(rows.shape[:-2], b.shape[:-2]), rows.shape[-2:], b.shape[-1]
    x, weight = rows.expand(*batch, m, k).flatten(0, -2), b.mT.expand(*batch, n, k).flatten(0, -3)
    if weight.shape[0] == 0:
        y = linear(x, weight.sum(0), None, scaling, False)
    else:
        y = grouped_matmul(x, weight, torch.full(weight.shape[:1], m, device=a.device), scaling, False)
    return y.view(*batch, n) if a.ndim == 1 else y.view(*batch, m, n)


def _check(a: Tensor, b: Tensor) -> None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise TensorError(f"matmul takes two tensors, not {type(a).__name__} and {type(b).__name__}.")
    batches = zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False)
    if (
        min(a.ndim, b.ndim) == 0
        or a.shape[-1] != b.shape[-min(b.ndim, 2)]
        or any(left != right and left != 1 and right != 1 for left, right in batches)
    ):
        raise TensorError(
            f"Cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}; as in torch.matmul, they must be "
            "[..., m, k] and [..., k, n], with batch axes that broadcast."
        )


class _StatelessScaling(Scaling):
    """Scaling state with no history and a new seed. Unlike a layer's, torch.compile can trace its making."""

    def __init__(self, recipe: str | Recipe, device: torch.device) -> None:
        self.recipe_json, self.plain_dtype, self.keeps_codes, stochastic = _recipe_constants(
            _as_constants(recipe)
        )
        self.tensors = {}
        if stochastic:
            rng = torch.randint(2**31, (2,), device=device)
            self.tensors = {"forward_stream": rng, "backward_stream": rng.clone()}


def _as_constants(part: Any) -> Any:
    """Return a recipe as nested constants, which is all that torch 2.11's compiler can pass to a function."""
    if not torch.compiler.is_compiling():
        return part
    if isinstance(part, tuple):
        return tuple([_as_constants(each) for each in part])
    if not isinstance(part, _PARTS):  # under dynamic shapes a number is a symbol, until it is an index
        return operator.index(part) if isinstance(part, int) and not isinstance(part, bool) else part
    fields = [(name, _as_constants(getattr(part, name))) for name in _FIELDS[type(part)]]
    return {"part": _PARTS.index(type(part)), **dict(fields)}


def _from_constants(part: Any) -> Any:
    if not isinstance(part, dict) or "part" not in part:
        return part
    return _PARTS[part["part"]](
        **{name: _from_constants(each) for name, each in part.items() if name != "part"}
    )


def _recipe_constants(recipe: Any) -> tuple[Any, ...]:
    return _derive(presets.recipe(_from_constants(recipe)))


# As `torch.compiler.assume_constant_result` would, without importing the compiler.
_recipe_constants._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _derive(recipe: Recipe) -> tuple[Any, ...]:
    text = recipe.to_json()
    plan = plan_for(text)
    return text, plan.dtype, plan.x_for_weight.cast is not None, plan.random_forward or plan.random_backward
