"""Implements `LayerNorm` and `RMSNorm`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo.nn
from octavo.core.errors import UsageError
from octavo.nn.autograd import autocast_dtype
from octavo.te.module import Module, materialise, place


class _Norm(Module):
    """Gives one of Octavo's norms the arguments and the output dtype of Transformer Engine's."""

    weight: Any
    sequence_parallel: bool | None = None
    zero_centered_gamma = property(
        lambda self: self.zero_centered, lambda self, value: setattr(self, "zero_centered", value)
    )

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
        self.sequence_parallel = sequence_parallel
        marks = {} if sequence_parallel is None else {"sequence_parallel": sequence_parallel}
        self._marks = {"weight": marks, "bias": marks}
        self._mark_parameters()

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise the parameters again, unless `defer_init`. Those on the meta device first get memory."""
        if not defer_init:
            if self._marks:  # PyTorch's constructor calls this too
                materialise(self)
            super().reset_parameters()  # type: ignore[misc]

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input` over its last axes. The result has the weight's dtype, or that of autocast."""
        y = super().forward(input)
        return y.to(autocast_dtype(y.device) or self.weight.dtype)


class LayerNorm(_Norm, octavo.nn.LayerNorm):  # type: ignore[misc]
    """Layer normalisation, with a weight and a bias.

    Args:
        normalized_shape: The size of the last axis, or the sizes of the last axes.
        eps: The number that is added to the variance.
        sequence_parallel: Set as an attribute on the parameters, for a trainer that sums their gradients.
        params_dtype: The older name of `dtype`.
        zero_centered_gamma: Whether the norm multiplies by 1 + weight, with a weight that starts at zero.
        hidden_size: The older name of `normalized_shape`.
        device: The parameters' device. The default is a GPU if there is one.
        dtype: The parameters' dtype. The default is PyTorch's.
        sm_margin: Ignored.

    Raises:
        UsageError: Unless exactly one of `normalized_shape` and `hidden_size` is given.
    """

    pass


class RMSNorm(_Norm, octavo.nn.RMSNorm):  # type: ignore[misc]
    """Root-mean-square normalisation, with a weight and no bias.

    Args:
        normalized_shape, eps, params_dtype, zero_centered_gamma, hidden_size, device, dtype,
            sequence_parallel: As in `LayerNorm`.
        sm_margin: Ignored.

    Raises:
        UsageError: Unless exactly one of `normalized_shape` and `hidden_size` is given.
    """

    pass
