"""The options and results of the fused ops, which all back ends share."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.formats import E4M3
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand, ceil_div

FUNCTIONS = ("gelu", "gelu_tanh", "relu", "srelu", "silu")
GELU_TANH_SLOPE, GELU_TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

# An activation's input is saved for backward in E4M3 with a scale byte a block, which adds 1.6%.
SAVED_BLOCK = 64
SAVED_CAST = Cast("e4m3", block=(1, SAVED_BLOCK), scale="e8m0")

# FP8 attention rounds 2^(score - ceil(largest score) + 8) to E4M3, with scores in base 2. The running maximum
# then differs from the final one by a power of two, so a kernel that goes block by block rounds as one that
# sees the whole row.
PROBABILITY_BITS = 8


class FusedProblem(NamedTuple):
    """The shapes, types and options that a fused op is planned for.

    The plan is then called with the op's tensors, and with a `CastState` for each output.
    """

    shape: tuple[int, int]  # the rows, and the width as the op's file defines it
    device: torch.device
    dtypes: tuple[torch.dtype | None, ...]  # of the tensors; None for one that is left out
    options: Any
    request: CastRequest | None = None  # the cast that the next GEMMs want of each output
    materialize: bool = True  # whether to write the unquantised outputs too


class FusedResult(NamedTuple):
    """A fused op's results. If `casts` is None, the kernel wrote `outputs` for its caller to cast."""

    outputs: tuple[Any, ...]
    extras: tuple[Any, ...] = ()  # what no GEMM reads, such as the tensors saved for backward
    casts: list[CastResult] | None = None
    amax: Tensor | None = None  # the output's amax workspace, if the kernel filled one on its way


class ConsumerCast(NamedTuple):
    """The cast that the next layer would make of an op's output, which the op's kernel may make instead."""

    request: CastRequest
    state: CastState
    materialize: bool  # whether to write the unquantised output too


class Norm(NamedTuple):
    """The options of LayerNorm and RMSNorm."""

    eps: float
    centred: bool  # LayerNorm, not RMSNorm
    zero_centred: bool  # the gain is 1 + weight
    dtype: torch.dtype  # of the output in forward, of the input's gradient in backward
    save_fp8: bool  # backward reads the normalised values in E4M3, not the input


class NormGradient(NamedTuple):
    norm: Norm
    weight_dtype: torch.dtype | None  # of each parameter's gradient, if it is wanted
    bias_dtype: torch.dtype | None
    rounds_first: bool = False  # round before adding the residual's gradient, as autograd would


class NormResult(NamedTuple):
    """A norm's results. If `operands` is None, the kernel wrote `y` for its caller to cast."""

    y: Tensor | None
    total: Tensor | None  # input plus residual
    moments: Tensor  # [rows, 3]: the mean's high and low parts, and 1 / standard deviation
    saved: Tensor | None
    operands: list[Operand] | None = None


class Activation(NamedTuple):
    """The options of an activation. With `save_fp8`, backward reads its inputs in E4M3."""

    function: str
    gated: bool  # with no second matrix, the first holds the gate's columns and then the others
    save_fp8: bool


class ActivationGradient(NamedTuple):
    kind: Activation
    packed: bool  # both gradients lie in one matrix


class Rope(NamedTuple):
    """The options of RoPE, for matrices [tokens, heads · head_size] that lie side by side, as q, k and v."""

    widths: tuple[int, ...]
    rope_count: int  # how many of the matrices, from the left, get RoPE
    head_size: int
    table_width: int  # `head_size`, or half of it


class ActivationResult(NamedTuple):
    """An activation's results. `codes` and `scales` are its inputs as they are saved for backward."""

    y: Tensor | None
    codes: Tensor | None  # [parts, rows, cols]: the gate, then what it multiplies, with their bias
    scales: Tensor | None  # [parts, rows, blocks]
    operands: list[Operand] | None = None


class LossOptions(NamedTuple):
    ignore_index: int
    smoothing: float
    gradient: bool  # overwrite the logits with each row's gradient


def normalised_scale(width: int) -> float:
    """Return the fixed E4M3 scale of normalised values. They are at most √width, so need no amax."""
    return 2.0 ** math.floor(math.log2(E4M3.largest / math.sqrt(max(width, 1))))


def halves(x: Tensor, up: Tensor | None, gated: bool) -> tuple[Tensor, Tensor | None]:
    """Return the gate and the matrix that it multiplies, which are x's halves if `up` is None."""
    if not gated or up is not None:
        return x, up
    cols = x.shape[-1] // 2
    gate, up = x.split_with_sizes((cols, cols), -1)
    return gate, up


def empty_saved_inputs(like: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    """Allocate the codes and scales in which an activation saves its inputs."""
    rows, cols = like.shape
    codes, scales = (
        like.new_empty((1 + gated, rows, width), dtype=torch.uint8)
        for width in (cols, ceil_div(cols, SAVED_BLOCK))
    )
    return codes, scales


def empty_gradients(g: Tensor, gated: bool, packed: bool) -> tuple[Tensor, Tensor | None]:
    """Allocate the gradients of an activation's one or two inputs."""
    rows, cols = g.shape
    if gated and not packed:
        return g.new_empty((rows, cols)), g.new_empty((rows, cols))
    return g.new_empty((rows, cols * (1 + gated))), None


def wide(x: Tensor) -> Tensor:
    """Return `x` in float32, unless it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
