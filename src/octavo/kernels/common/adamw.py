"""The arguments of the AdamW kernels, and the storage formats of the moments."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.kernels.common.operands import ceil_div

STATE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.uint8}

# In the "fp8" format, a moment is one byte for each element and then one byte for each block. A block's byte
# is the lowest of the 16 float32 exponents that its codes reach. The first moment has a sign and 3 mantissa
# bits, and its lowest code means zero. The second moment is stored as its square root, which halves its
# range, and has 4 mantissa bits and no zero.
BLOCK = 32
FIRST_MANTISSA_BITS, ROOT_MANTISSA_BITS, BF16_MANTISSA_BITS = 3, 4, 7
HIGHEST_EXPONENT_CODE = 15
LOWEST_ROOT_EXPONENT = 127 - 60  # so that the square is a normal number too
QUIET_NAN = 0x7FC00000


class Formats(NamedTuple):
    """The storage formats that a kernel is compiled for."""

    state_format: str
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype


class ParameterState(NamedTuple):
    """One parameter's tensors, all contiguous and none empty. `first` and `second` are its moments."""

    weight: Tensor
    grad: Tensor
    first: Tensor
    second: Tensor
    step: Tensor  # float32: the steps taken so far
    seed: int  # with `step`, it fixes the random bits, so that replicas on other ranks round alike


class Hyperparameters(NamedTuple):
    """One parameter group's settings. Each tensor is a single float32 on the parameters' device."""

    lr: float | Tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool = False
    grad_scale: Tensor | None = None  # divides the gradients
    found_inf: Tensor | None = None  # unless it is zero, nothing changes

    @property
    def numbers(self) -> tuple[float, ...]:
        """The kernels' floats: lr, the gradient's sign, 1 − beta1, 1 − beta2, beta2, eps and the decay.

        The first is 0 if the learning rate is a tensor.
        """
        lr, sign = 0.0 if isinstance(self.lr, Tensor) else self.lr, -1.0 if self.maximize else 1.0
        return lr, sign, 1 - self.beta1, 1 - self.beta2, self.beta2, self.eps, self.weight_decay

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.lr if isinstance(self.lr, Tensor) else None, self.grad_scale, self.found_inf


@functools.lru_cache(maxsize=4096)
def moment_shape(shape: torch.Size, state_format: str) -> tuple[int, ...]:
    return (shape.numel() + ceil_div(shape.numel(), BLOCK),) if state_format == "fp8" else shape


TABLE_FIELDS = 8


def address_table(batch: Sequence[ParameterState], chunk: int) -> tuple[list[int], int]:
    """Return the table from which one launch updates all parameters, and its number of chunks.

    A parameter's row holds the addresses of its five tensors, its seed, its length and its first chunk.
    """
    table: list[int] = []
    chunks = 0
    for weight, grad, first, second, step, seed in batch:
        length = weight.numel()
        addresses = weight.data_ptr(), grad.data_ptr(), first.data_ptr(), second.data_ptr(), step.data_ptr()
        table += (*addresses, seed, length, chunks)
        chunks += (length + chunk - 1) // chunk
    return table, chunks
