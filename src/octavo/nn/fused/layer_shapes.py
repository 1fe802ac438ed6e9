"""The options of a decoder layer's half blocks, and checks that its tensors fit them."""

from typing import Any, NamedTuple

import torch

from octavo.kernels.common.fused import Norm
from octavo.nn.fused.activation import GATED
from octavo.nn.fused.norm import NormKind, epsilon
from octavo.ops.half_block import NormProblem

# The seven linear layers are q, k, v, o, gate, up and down. Each of these groups shares an input.
SIBLINGS = ((0, 1, 2), (3,), (4, 5), (6,))
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Options(NamedTuple):
    """What a layer's plan depends on, apart from its tensors."""

    norms: tuple[NormKind, NormKind]
    activation: str
    save_fp8: tuple[bool, bool, bool]  # for the two norms and the activation
    merged: tuple[bool, bool]  # q, k and v; gate and up
    head_size: int
    # A layer may have one weight for q, k and v, and one for gate and up or for an activation with no gate.
    siblings: tuple[tuple[int, ...], ...] = SIBLINGS
    widths: tuple[int, ...] | None = (
        None  # of the parts of the first GEMM's output, if not its weights' heights
    )
    dropout: float = 0.0  # before each residual addition
    any_tables: bool = False  # RoPE's result keeps its input's type, whatever that of the tables


class TensorInfo(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def grouped(tensors: Any) -> tuple[Any, Any, Any, Any]:
    """Split a layer's tensors into the norms' parameters, the weights, the biases and the last three."""
    end = (len(tensors) + 1) // 2
    return tensors[:4], tensors[4:end], tensors[end:-3], tensors[-3:]


def is_one_layer(infos: list[Any], options: Options) -> bool:
    """Whether the tensors have the shapes of a layer, on one device.

    They are each norm's weight and bias, the weights, their biases, RoPE's two tables and the input.
    """
    norms, weights, biases, (_, _, x) = grouped(infos)
    given = [own for own in infos if own]
    if any(own.device != x.device or own.dtype not in _DTYPES or 0 in own.shape for own in given):
        return False
    if len(x.shape) != 3 or not all(weight and len(weight.shape) == 2 for weight in weights):
        return False
    qkv, (o,), up, (down,) = ([weights[index].shape for index in own] for own in options.siblings)
    width, inner = x.shape[2], down[1] * (1 + (options.activation in GATED)) // len(up)
    shapes = [(own[0], width) for own in qkv] + [(width, (qkv[0][0] if len(qkv) > 1 else o[1]))]
    shapes += [(inner, width)] * len(up) + [(width, down[1])]
    return (
        [weight.shape for weight in weights] == shapes
        and all(not bias or bias.shape == shape[:1] for bias, shape in zip(biases, shapes, strict=True))
        and all(shape == (width,) for shape in [own.shape for own in (*options.norms, *norms) if own])
    )


def tables_fit(
    cos: TensorInfo, sin: TensorInfo | None, x: TensorInfo, weights: list[Any], options: Options
) -> bool:
    """Whether the fused RoPE can take these cosine and sine tables."""
    size, (batch, tokens, _) = options.head_size, x.shape
    q, k, *_ = options.widths or [own.shape[0] for own in weights]
    return (
        cos == sin
        and not cos.requires_grad
        and size > 0
        and size % 2 == q % size == k % size == 0
        and cos.shape[:-1] in ((1, tokens), (batch, tokens))
        and cos.shape[-1] in (size, size // 2)
    )


def norm_problem(
    infos: list[Any], options: Options, index: int, dtype: torch.dtype, save_fp8: bool
) -> NormProblem:
    """Describe the layer's norm 0 or 1, whose output has `dtype`."""
    kind, (gain, shift) = options.norms[index], infos[2 * index : 2 * index + 2]
    return NormProblem(
        Norm(epsilon(kind, infos[-1].dtype), kind.centred, kind.zero_centred, dtype, save_fp8),
        (gain and gain.dtype, shift and shift.dtype),
        tuple([own.dtype if own and own.requires_grad else None for own in (gain, shift)]),  # type: ignore[arg-type]
    )
