"""The norm layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import require_choice
from octavo.nn.fused.consumers import Feeding, exposed, is_unwatched
from octavo.nn.fused.norm import NormKind, normalise

Device = torch.device | str | int | None


class FusedNorm(nn.Module):
    """A mixin that goes before PyTorch's norm."""

    _centred: bool
    normalized_shape: tuple[int, ...]
    eps: Any
    weight: Any
    zero_centered = False
    exact_activations = True

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.zero_centered and self.weight is not None:
            nn.init.zeros_(self.weight)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, *, _feeding: Feeding | None = None
    ) -> Any:
        """With a `residual`, gives the norm of the sum and the sum."""
        kind = NormKind(self.normalized_shape, self.eps, self._centred, self.zero_centered)
        feeding = _feeding or Feeding(compact=not self.exact_activations)
        both = normalise(input, residual, self.weight, getattr(self, "bias", None), kind, feeding)
        return both[0] if residual is None else both

    def extra_repr(self) -> str:
        return super().extra_repr() + ", zero_centered=True" * self.zero_centered


class LayerNorm(FusedNorm, nn.LayerNorm):
    """`torch.nn.LayerNorm` in one pass. A `zero_centered` weight starts at zero and has one added."""

    _centred = True

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
        exact_activations: bool = True,
    ) -> None:
        self.zero_centered, self.exact_activations = zero_centered, exact_activations
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]


class RMSNorm(FusedNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm` in one pass, with `LayerNorm`'s options."""

    _centred = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered: bool = False,
        exact_activations: bool = True,
    ) -> None:
        self.zero_centered, self.exact_activations = zero_centered, exact_activations
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]


def named_norm(name: str, width: int, eps: float, bias: bool, zero_centered: bool, **place: Any) -> FusedNorm:
    require_choice("norm", name, ("layernorm", "rmsnorm"))
    if name == "rmsnorm":
        return RMSNorm(width, eps, zero_centered=zero_centered, **place)
    return LayerNorm(width, eps, bias=bias, zero_centered=zero_centered, **place)


def norm_into(norm: nn.Module, x: Tensor, residual: Tensor | None, feeding: Feeding) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual` for the layers of `feeding`, and that sum. `norm` may have been replaced."""
    if type(norm).forward is not FusedNorm.forward or "forward" in vars(norm):
        total = x if residual is None else x + residual
        return norm(total), total
    result = norm(x, residual, _feeding=feeding if is_unwatched(norm) else exposed(feeding, True))
    return (result, x) if residual is None else result
