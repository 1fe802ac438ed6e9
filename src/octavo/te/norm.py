"""`LayerNorm` and `RMSNorm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo.nn
from octavo.core.errors import UsageError
from octavo.nn.autograd import autocast_dtype
from octavo.te.module import Module, place


class _Norm(Module):
    weight: Any

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        sm_margin: object = 0,
    ) -> None:
        if (normalized_shape is None) == (hidden_size is None):
            raise UsageError(f"{type(self).__name__} takes one of normalized_shape and hidden_size.")
        shape, base = hidden_size if normalized_shape is None else normalized_shape, super().__init__
        base(shape, eps, zero_centered=zero_centered_gamma, **place(device, dtype or params_dtype))

    def forward(self, input: Tensor) -> Tensor:
        """The output has the weight's type, or autocast's."""
        y = super().forward(input)
        return y.to(autocast_dtype(y.device) or self.weight.dtype)


class LayerNorm(_Norm, octavo.nn.LayerNorm):  # type: ignore[misc]
    pass


class RMSNorm(_Norm, octavo.nn.RMSNorm):  # type: ignore[misc]
    pass
