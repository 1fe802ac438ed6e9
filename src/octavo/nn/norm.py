"""LayerNorm and RMSNorm as modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import require_choice
from octavo.nn.fused.consumers import Consumers, behind_other_code, runs_own_forward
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
        self, input: Tensor, residual: Tensor | None = None, *, _consumers: Consumers | None = None
    ) -> Any:
        """Normalise `input` over its last axes.

        Args:
            input: A floating-point tensor that ends in `normalized_shape`.
            residual: Added to `input` before the norm, in the same pass.

        Returns:
            The normalised tensor or, with a `residual`, the pair of that and `input + residual`.

        Raises:
            OctavoError: If a tensor has the wrong shape, type or device.
        """
        kind = NormKind(self.normalized_shape, self.eps, self._centred, self.zero_centered)
        consumers = _consumers or Consumers(save_fp8=not self.exact_activations)
        both = normalise(input, residual, self.weight, getattr(self, "bias", None), kind, consumers)
        return both[0] if residual is None else both

    def extra_repr(self) -> str:
        return super().extra_repr() + ", zero_centered=True" * self.zero_centered


class LayerNorm(FusedNorm, nn.LayerNorm):
    """A `torch.nn.LayerNorm` that takes one pass over memory, and can add a residual on the way.

    Args:
        normalized_shape: The last axes of the input, which are normalised together.
        eps: Added to the variance.
        elementwise_affine: Whether the layer has a weight.
        bias: Whether it also has a bias.
        device: Where to create the parameters.
        dtype: The parameters' type.
        zero_centered: Whether the gain is `1 + weight`, with a weight that starts at zero.
        exact_activations: Whether to save the input for backward. If False, the normalised values are saved
            in E4M3 instead.
    """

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
    """A `torch.nn.RMSNorm` that takes one pass over memory, and can add a residual on the way.

    Args:
        normalized_shape: The last axes of the input, which are normalised together.
        eps: Added to the mean square. None means the epsilon of float32, or of float64 for such an input.
        elementwise_affine: Whether the layer has a weight.
        device: Where to create the parameters.
        dtype: The parameters' type.
        zero_centered: Whether the gain is `1 + weight`, with a weight that starts at zero.
        exact_activations: Whether to save the input for backward. If False, the normalised values are saved
            in E4M3 instead.
    """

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


def norm_into(
    norm: nn.Module, x: Tensor, residual: Tensor | None, consumers: Consumers
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, cast for `consumers`, and that sum. `norm` may be any module."""
    if type(norm).forward is not FusedNorm.forward or "forward" in vars(norm):
        total = x if residual is None else x + residual
        return norm(total), total
    result = norm(
        x, residual, _consumers=consumers if runs_own_forward(norm) else behind_other_code(consumers, True)
    )
    return (result, x) if residual is None else result
