"""Implements `fuse_wgrad_accumulation`, which sums a weight's gradients in its `main_grad` attribute."""

from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import UsageError
from octavo.nn.scaling.state import Scaling


class _IntoMainGrad(torch.autograd.Function):
    """Stands between a weight and its GEMM, and takes the weight's gradient away from autograd."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, wide_grads: list[Tensor], overwrite: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.wide_grads, ctx.overwrite = weight, wide_grads, overwrite
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, grad = ctx.weight, ctx.wide_grads.pop() if ctx.wide_grads else g
        if grad is None:
            return None, None, None
        if hasattr(weight, "__fsdp_param__"):  # Megatron's FSDP allocates it on demand
            weight.main_grad = weight.get_main_grad()
        if getattr(total := getattr(weight, "main_grad", None), "shape", None) != weight.shape:
            raise UsageError(
                f"fuse_wgrad_accumulation=True needs a main_grad of shape {tuple(weight.shape)}; "
                "set weight.main_grad = torch.zeros(weight.shape, device=weight.device) before backward."
            )
        if ctx.overwrite or getattr(weight, "overwrite_main_grad", False):
            total.copy_(grad)  # type: ignore[union-attr]
        else:
            total.add_(grad)  # type: ignore[union-attr]
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None, None, None
        # Megatron's DDP starts its reduction from a hook, which needs some gradient to arrive.
        weight.grad_added_to_main_grad = True
        return grad.new_zeros((), dtype=weight.dtype).expand(weight.shape), None, None


@torch.compiler.disable
def into_main_grad(weight: Tensor, scaling: Scaling | None, overwrite: bool) -> Tensor:
    """Return an alias of `weight` whose gradient goes to `weight.main_grad`.

    The next GEMM under `scaling` hands over that gradient in float32, which autograd would round.
    """
    wide_grads: list[Tensor] = []
    if scaling is not None:
        scaling.wide_grads = wide_grads if weight.element_size() < 4 else None
    return _IntoMainGrad.apply(weight, wide_grads, overwrite)
