"""`octavo.matmul`: a product under a recipe, for users' own layers."""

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
from octavo.nn.grouped import grouped_product
from octavo.nn.scaling.state import Scaling

_PARTS = (Recipe, Product, Cast, Delayed)
_FIELDS = {part: [field.name for field in dataclasses.fields(part)] for part in _PARTS}


def matmul(a: Tensor, b: Tensor, recipe: str | Recipe = "fp8") -> Tensor:
    """`torch.matmul` and its gradients under `recipe`, with `a` cast as an activation and `b` as a weight.

    It keeps no state: a delayed cast takes the current amax, and random bits follow PyTorch's generator.
    """
    _check(a, b)
    scaling = _OneCall(recipe, a.device)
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
        y = grouped_product(x, weight, torch.full(weight.shape[:1], m, device=a.device), scaling, False)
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


class _OneCall(Scaling):
    """No history, and a fresh seed. Unlike a layer's state, torch.compile can trace its making."""

    def __init__(self, recipe: str | Recipe, device: torch.device) -> None:
        self.recipe_json, self.plain_dtype, self.keeps_codes, stochastic = _facts(_spelled_out(recipe))
        self.tensors = {}
        if stochastic:
            stream = torch.randint(2**31, (2,), device=device)
            self.tensors = {"forward_stream": stream, "backward_stream": stream.clone()}


def _spelled_out(part: Any) -> Any:
    """A recipe as nested constants, which is all that PyTorch 2.11's compiler can hand to `_facts`."""
    if not torch.compiler.is_compiling():
        return part
    if isinstance(part, tuple):
        return tuple([_spelled_out(each) for each in part])
    if not isinstance(part, _PARTS):  # under dynamic shapes a number is a symbol, until it is an index
        return operator.index(part) if isinstance(part, int) and not isinstance(part, bool) else part
    fields = [(name, _spelled_out(getattr(part, name))) for name in _FIELDS[type(part)]]
    return {"part": _PARTS.index(type(part)), **dict(fields)}


def _put_together(part: Any) -> Any:
    if not isinstance(part, dict) or "part" not in part:
        return part
    return _PARTS[part["part"]](
        **{name: _put_together(each) for name, each in part.items() if name != "part"}
    )


def _facts(recipe: Any) -> tuple[Any, ...]:
    return _derived_facts(presets.recipe(_put_together(recipe)))


# As `torch.compiler.assume_constant_result` would, without importing the compiler.
_facts._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _derived_facts(recipe: Recipe) -> tuple[Any, ...]:
    text = recipe.to_json()
    plan = plan_for(text)
    return text, plan.dtype, plan.x_for_weight.cast is not None, plan.random_forward or plan.random_backward
