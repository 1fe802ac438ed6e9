"""The registered ops of FP8 attention. `kernels/reference/attention.py` has the formula."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import codes_spec
from octavo.kernels import reference
from octavo.kernels.common.operands import CastRequest, CastState, Quantized
from octavo.kernels.common.precision import autocast_disabled
from octavo.kernels.common.sdpa import stock_attention
from octavo.kernels.runtime.registry import Kernel
from octavo.kernels.runtime.torch_internals import run_with_autograd
from octavo.ops.casts import as_source
from octavo.ops.fused import run
from octavo.ops.library import Arguments, register
from octavo.ops.quantize import cast_matrix, dequantize_matrix
from octavo.ops.self_check import random_like
from octavo.ops.softmax import spread_mask

# A scale must be constant along the summed axis: the width for queries and keys, and tokens for values.
_CASTS = {True: Cast("e4m3", block=(1, -1)), False: Cast("e4m3")}


def _cast(x: Tensor, by_row: bool, backend: str) -> tuple[Tensor, Tensor]:
    """Return the E4M3 codes of `x` and their scales: one for each row, or one for the tensor."""
    rows, spec = as_source(x).flatten(0, -2), codes_spec(_CASTS[by_row], 1)
    (matrix,), _ = cast_matrix(backend, rows, CastRequest((spec,), rows.dtype, rows.dtype), CastState())
    codes, scales, _ = matrix.parts
    assert scales is not None
    return codes.view(x.shape), scales.view(x.shape[:-1]) if by_row else scales


def _matrix(codes: Tensor, scales: Tensor) -> Quantized:
    rows, by_row = codes.contiguous().flatten(0, -2), scales.ndim > 0
    own = scales.contiguous().view(-1, 1) if by_row else scales
    return Quantized(rows, own, None, _CASTS[by_row], tuple(rows.shape), 1)


def _values(codes: Tensor, scales: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    return dequantize_matrix(backend, _matrix(codes, scales)).view(codes.shape).to(dtype)


def _forward(
    parts: list[Tensor], mask: Tensor | None, scale: float, causal: bool, dtype: torch.dtype, backend: str
) -> Tensor:
    """Return [batch, queries, heads, width]. `parts` are the codes and scales of q, k and v."""
    (q, k, v), matrices = parts[::2], map(_matrix, parts[::2], parts[1::2])
    if 0 in (q.numel(), k.numel(), v.numel()):
        return _empty_output(parts, dtype).zero_()
    mask, extents = spread_mask(mask, (*q.shape[:3], k.shape[2])), (*q.shape[:2], k.shape[1])
    variant, arguments = (q.shape[3], v.shape[3], causal, dtype), (mask, extents, scale, causal, dtype)
    return run(("attention", "forward"), backend, q, variant, _check, *matrices, *arguments)


def _backward(
    g: Tensor, parts: list[Tensor], mask: Tensor | None, scale: float, causal: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, from unquantised attention over the values of their codes."""

    def differentiate() -> Any:
        with autocast_disabled():
            pairs = zip(parts[::2], parts[1::2], strict=True)
            q, k, v = [_values(*pair, g.dtype, backend).requires_grad_() for pair in pairs]
            out = stock_attention(q, k, v, mask, scale, causal)
            return torch.autograd.grad(out, (q, k, v), g.transpose(1, 2), materialize_grads=True)

    # PyTorch offers its fused attention backward kernels only through autograd.
    grads = run_with_autograd(differentiate, g.device)
    dq, dk, dv = [grad.transpose(1, 2).contiguous().transpose(1, 2) for grad in grads]
    return dq, dk, dv


def _check(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    *given, mask, _, _, causal, dtype = arguments
    tokens, matrices = 70, []
    for salt, (matrix, heads) in enumerate(zip(given, (2, 1, 1), strict=True)):
        values = random_like(matrix.scales, heads * tokens, matrix.shape[1], salt=salt)
        matrices.append(reference.quantize(values, codes_spec(matrix.cast, 1), CastState()))
    scale = 0.5 / math.sqrt(given[0].shape[1])
    sample = (*matrices, random_like(mask, 1, 2, tokens, tokens), (1, 2, 1), scale, causal, dtype)
    actual, expected = kernel(*sample).float(), fallback(*sample).float()
    # Tensor cores add with about 14 bits, which tips some probabilities to the next code.
    if not (actual - expected).norm() <= 0.01 * expected.norm() or not (actual - expected).abs().max() <= 0.3:
        raise AssertionError("the output differs from the reference")


def _cast_shapes(op: Arguments) -> Any:
    scales = op.x.new_empty(op.x.shape[:-1] if op.by_row else (), dtype=torch.float32)
    return op.x.new_empty(op.x.shape, dtype=torch.uint8), scales


def _empty_output(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    batch, heads, queries, _ = parts[0].shape
    return parts[0].new_empty((batch, queries, heads, parts[4].shape[3]), dtype=dtype)


def _backward_shapes(op: Arguments) -> Any:
    return tuple([op.g.new_empty(codes.transpose(1, 2).shape).transpose(1, 2) for codes in op.parts[::2]])


cast = register("attention_cast_v1", _cast, _cast_shapes)
values = register(
    "attention_values_v1", _values, lambda op: op.codes.new_empty(op.codes.shape, dtype=op.dtype)
)
forward = register("attention_forward_v1", _forward, lambda op: _empty_output(op.parts, op.dtype))
backward = register("attention_backward_v1", _backward, _backward_shapes)
