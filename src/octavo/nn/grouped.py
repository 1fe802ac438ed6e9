"""A linear layer with one weight for each group of rows, as in a mixture of experts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core import presets
from octavo.core.errors import TensorError, require_integer
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.autograd import output_dtype, refuse_second_derivative
from octavo.nn.layer import RecipeLayer
from octavo.nn.linear import seed_from_generator
from octavo.nn.operands import require_dense, require_one_device
from octavo.nn.scaling.state import Scaling
from octavo.ops import grouped as grouped_ops
from octavo.ops.grouped import require_sizes


class _GroupedFunction(torch.autograd.Function):
    """Saves the input's codes and the weight itself, which backward casts again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        sizes: Tensor,
        scaling: Scaling,
        dtype: torch.dtype,
        training: bool,
        needs_grad: tuple[bool, bool],
    ) -> Tensor:
        ctx.names = (scaling.recipe_json, backend_name(x.device))
        state, keep = scaling.op_state("forward", training, x.is_meta), needs_grad[1] and scaling.keeps_codes
        y, *saved = grouped_ops.forward(x, weight, sizes, *state, *ctx.names, dtype, keep)
        if not keep:
            saved = [x.to(scaling.plain_dtype or dtype)] if needs_grad[1] else []
        ctx.save_for_backward(sizes, weight if needs_grad[0] else None, *saved)
        ctx.state, ctx.wanted = scaling.op_state("backward", training, x.is_meta), needs_grad
        ctx.options = (x.shape[1], x.dtype, weight.dtype, training)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        sizes, weight, *saved = ctx.saved_tensors
        grads = grouped_ops.backward(g, weight, saved, sizes, *ctx.state, *ctx.names, *ctx.options)
        grads = [grad if wanted else None for grad, wanted in zip(grads, ctx.wanted, strict=True)]
        return *grads, *[None] * 5


def grouped_matmul(x: Tensor, weight: Tensor, sizes: Tensor, scaling: Scaling, training: bool) -> Tensor:
    """Compute `grouped_linear` with no bias, for sizes that are on x's device and add up to its rows."""
    dtype = output_dtype(x, weight)
    require_dense(x)
    require_one_device(x, weight)
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[2] or weight.shape[0] == 0:
        raise TensorError(
            f"An input of shape {tuple(x.shape)} does not fit a weight of shape {tuple(weight.shape)}; "
            "they must be [rows, in] and [groups, out, in]."
        )
    grad = torch.is_grad_enabled()
    needs_grad = (grad and x.requires_grad, grad and weight.requires_grad)
    y: Tensor = _GroupedFunction.apply(x, weight, sizes, scaling, dtype, training, needs_grad)
    return y


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sizes: Tensor | Sequence[int],
    scaling: Scaling,
    training: bool,
) -> Tensor:
    """Multiply the next `sizes[i]` rows of x by `weight[i]`, [out, in], and add `bias[i]`, for each i."""
    if bias is not None and (bias.shape != weight.shape[:2] or bias.device != weight.device):
        raise TensorError(
            f"The bias is {tuple(bias.shape)} on {bias.device}, but the weight needs "
            f"{tuple(weight.shape[:2])} on {weight.device}."
        )
    sizes = _checked_sizes(sizes, x, weight.shape[0])
    y = grouped_matmul(x, weight, sizes, scaling, training)
    if bias is None:
        return y
    rows = torch.arange(x.shape[0], device=x.device)
    return add_group_bias(y, bias, torch.searchsorted(sizes.cumsum(0), rows, right=True))


def add_group_bias(y: Tensor, bias: Tensor, group_of_row: Tensor) -> Tensor:
    """Add each row's bias. It passes through float32, so that backward sums each group's rows in that."""
    wide = bias.to(torch.promote_types(bias.dtype, torch.float32))
    return y + nn.functional.embedding(group_of_row, wide).to(y.dtype)


def _checked_sizes(sizes: Tensor | Sequence[int], x: Tensor, count: int) -> Tensor:
    if isinstance(sizes, list | tuple) and all(isinstance(size, int | torch.SymInt) for size in sizes):
        sizes = torch.tensor(sizes, dtype=torch.int64, device="cpu")
    if (
        not isinstance(sizes, Tensor)
        or sizes.dtype not in (torch.int32, torch.int64)
        or sizes.shape != (count,)
    ):
        given = f"{sizes.dtype} {tuple(sizes.shape)}" if isinstance(sizes, Tensor) else repr(sizes)
        raise TensorError(
            f"sizes must be {count} integers, one for each group, in a list or tensor; got {given}."
        )
    if x.is_cpu or x.ndim != 2:  # the op itself looks at sizes on a CPU
        return sizes.to(x.device)
    if sizes.is_cpu and not torch.compiler.is_compiling():
        require_sizes(sizes.tolist(), x.shape[0])
    else:  # reading them would wait for the device, so it checks them itself, as it does an index
        fit = (sizes.sum() == x.shape[0]) & (sizes.min() >= 0)
        torch._assert_async(fit, "The group sizes must be at least 0 and add up to the input's rows.")
    return sizes.to(x.device, non_blocking=True)


class PlainGroupedLinear(nn.Module):
    """The unquantised layer that `revert` and `skip` make of a `GroupedLinear`."""

    weight: Tensor

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_integer("num_groups", num_groups, 1, 2**31 - 1)
        require_integer("in_features", in_features, 0, 2**31 - 1)
        require_integer("out_features", out_features, 0, 2**31 - 1)
        super().__init__()
        self.num_groups, self.in_features, self.out_features = num_groups, in_features, out_features
        shape = (num_groups, out_features, in_features)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        biases = nn.Parameter(torch.empty(shape[:2], device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", biases)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each group as `nn.Linear` would."""
        bound = 1 / math.sqrt(max(self.in_features, 1))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, sizes: Tensor | Sequence[int]) -> Tensor:
        parts = input.split(sizes.tolist() if isinstance(sizes, Tensor) else list(sizes))
        biases: Any = [None] * self.num_groups if self.bias is None else self.bias
        return torch.cat(
            [nn.functional.linear(*each) for each in zip(parts, self.weight, biases, strict=True)]
        )

    def extra_repr(self) -> str:
        sizes = (
            f"num_groups={self.num_groups}, in_features={self.in_features}, out_features={self.out_features}"
        )
        return f"{sizes}, bias={self.bias is not None}"


class GroupedLinearForward(RecipeLayer):
    bias: Any

    def forward(self, input: Tensor, sizes: Tensor | Sequence[int]) -> Tensor:
        """Apply each group's weight and bias to its rows.

        Args:
            input: A matrix [rows, in_features], with the rows of each group together and the groups in order.
            sizes: The number of rows in each group. A tensor on the GPU is never read back to the host.

        Returns:
            A matrix [rows, out_features].

        Raises:
            OctavoError: If a shape, type or device is wrong, or sizes on the host do not add up to the rows.
                Wrong sizes on a GPU trigger a device-side assertion.
        """
        weight = self.weight
        return grouped_linear(input, weight, self.bias, sizes, self._scaling_for(weight), self.training)


class GroupedLinear(GroupedLinearForward, PlainGroupedLinear):
    """Several linear layers of one shape, such as experts, that run as one grouped GEMM under a recipe.

    Call it as `layer(x, sizes)`. The weight is [num_groups, out_features, in_features].

    Args:
        num_groups: The number of layers.
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether each group has a bias.
        device: Where to create the parameters.
        dtype: The parameters' type.
        recipe: A name from `octavo.RECIPES`, or a `Recipe`.

    Raises:
        OctavoError: If a size or the recipe is invalid.
    """

    _octavo_original = PlainGroupedLinear

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "fp8",
    ) -> None:
        chosen = presets.recipe(recipe)
        super().__init__(num_groups, in_features, out_features, bias, device, dtype)
        self._attach(Scaling(chosen, seed_from_generator(self.weight.device), self.weight.device))
