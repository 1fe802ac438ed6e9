"""What the fused ops are told, and what they give: the containers that every back end shares."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.formats import E4M3
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand, ceil_div

FUNCTIONS = ("gelu", "gelu_tanh", "relu", "srelu", "silu")
GELU_TANH_SLOPE, GELU_TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

# An activation's input is saved with a scale byte for each block: 1.6% on top of the codes.
SAVED_BLOCK = 64
SAVED_CAST = Cast("e4m3", block=(1, SAVED_BLOCK), scale="e8m0")

# FP8 attention rounds 2^(score - ceil(largest score) + 8), in bits. Only powers of two separate a running
# maximum from the final one, so a kernel that goes block by block rounds as one that sees the whole row.
PROBABILITY_BITS = 8


class Problem(NamedTuple):
    """What a fused op is planned for. A plan is called with its tensors and a `CastState` for each output."""

    shape: tuple[int, int]  # rows, and the width that the op's file names
    device: torch.device
    dtypes: tuple[torch.dtype | None, ...]  # of the tensors; None for one that is left out
    options: Any
    request: CastRequest | None = None  # the cast that the next GEMMs want of each output
    real: bool = True  # whether the outputs themselves are wanted too


class Fused(NamedTuple):
    """What a fused op gives. With no `casts`, the kernel left them to its caller, and `outputs` are there."""

    outputs: tuple[Any, ...]
    extras: tuple[Any, ...] = ()  # what no GEMM reads, such as the tensors saved for backward
    casts: list[CastResult] | None = None
    amax: Tensor | None = None  # the output's amax workspace, if the kernel filled one on its way


class ConsumerCast(NamedTuple):
    """The cast that the next layer would make of an op's output."""

    request: CastRequest
    state: CastState
    real: bool  # whether the output itself is wanted too


class Norm(NamedTuple):
    eps: float
    centred: bool  # LayerNorm, not RMSNorm
    zero_centred: bool  # the weight is stored less one
    dtype: torch.dtype  # of the output in forward, of the input's gradient in backward
    compact: bool  # backward reads the normalised values in E4M3, not the input


class NormGradient(NamedTuple):
    norm: Norm
    weight_dtype: torch.dtype | None  # of each parameter's gradient, if it is wanted
    bias_dtype: torch.dtype | None
    rounds_first: bool = False  # before the residual's gradient is added, as autograd's own sum would


class Normed(NamedTuple):
    """With no `operands`, the back end left the cast to its caller, and `y` is there."""

    y: Tensor | None
    total: Tensor | None  # input plus residual
    moments: Tensor  # [rows, 3]: a rough mean, what is left of the mean, and 1/deviation
    saved: Tensor | None
    operands: list[Operand] | None = None


class Activation(NamedTuple):
    function: str
    gated: bool  # with no second matrix, the first holds the gate's columns and then the others
    compact: bool


class ActivationGradient(NamedTuple):
    how: Activation
    packed: bool  # both gradients lie in one matrix


class Rope(NamedTuple):
    """For matrices of [tokens, heads · head_size] that lie side by side, such as q, k and v."""

    widths: tuple[int, ...]
    rotated: int  # how many of them, from the left, get positions
    head_size: int
    table_width: int  # `head_size`, or half of it


class Activated(NamedTuple):
    y: Tensor | None
    codes: Tensor | None  # [parts, rows, cols]: the gate, then what it multiplies, with their bias
    scales: Tensor | None  # [parts, rows, blocks]
    operands: list[Operand] | None = None


class Targets(NamedTuple):
    ignore_index: int
    smoothing: float
    gradient: bool  # overwrite the logits with each row's gradient


def normalised_scale(width: int) -> float:
    """A normalised value is at most √width, so its codes need no amax."""
    return 2.0 ** math.floor(math.log2(E4M3.largest / math.sqrt(max(width, 1))))


def halves(x: Tensor, up: Tensor | None, gated: bool) -> tuple[Tensor, Tensor | None]:
    if not gated or up is not None:
        return x, up
    cols = x.shape[-1] // 2
    gate, up = x.split_with_sizes((cols, cols), -1)
    return gate, up


def empty_saved_inputs(like: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    rows, cols = like.shape
    codes, scales = (
        like.new_empty((1 + gated, rows, width), dtype=torch.uint8)
        for width in (cols, ceil_div(cols, SAVED_BLOCK))
    )
    return codes, scales


def empty_gradients(g: Tensor, gated: bool, packed: bool) -> tuple[Tensor, Tensor | None]:
    """Buffers for the gradients of an activation's one or two matrices."""
    rows, cols = g.shape
    if gated and not packed:
        return g.new_empty((rows, cols)), g.new_empty((rows, cols))
    return g.new_empty((rows, cols * (1 + gated))), None


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
