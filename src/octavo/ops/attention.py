"""FP8 attention's registered ops: casting an operand, reading one back, and the two passes."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import codes_spec
from octavo.kernels import reference
from octavo.kernels.common.operands import CastRequest, CastState, Quantized
from octavo.kernels.common.sdpa import stock_attention
from octavo.kernels.runtime.registry import Kernel
from octavo.ops.casts import as_source
from octavo.ops.fused import noise, run
from octavo.ops.library import register
from octavo.ops.quantize import cast_matrix, dequantize_matrix
from octavo.ops.softmax import spread_mask

# A scale must be constant along the summed axis: the width for queries and keys, and tokens for values.
_CASTS = {True: Cast("e4m3", block=(1, -1)), False: Cast("e4m3")}


def _cast(x: Tensor, by_row: bool, backend: str) -> tuple[Tensor, Tensor]:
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


def _attend(parts: list[Tensor], mask: Tensor | None, *rest: Any) -> Tensor:
    """`parts` are the codes and scales of queries, keys and values. Gives [batch, queries, heads, width]."""
    *options, backend = rest
    (q, k, v), matrices = parts[::2], map(_matrix, parts[::2], parts[1::2])
    if 0 in (q.numel(), k.numel(), v.numel()):
        return _shapes(parts, mask, *rest).zero_()
    mask, extents = spread_mask(mask, (*q.shape[:3], k.shape[2])), (*q.shape[:2], k.shape[1])
    variant = (q.shape[3], v.shape[3], *options[1:])
    return run(("attention", "forward"), backend, q, variant, _check, *matrices, mask, extents, *options)


def _differentiate(g: Tensor, parts: list[Tensor], mask: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    scale, causal, backend = rest
    # PyTorch offers its fused backward passes only through autograd, which an op normally runs beneath.
    with _with_autograd(), torch._C._DisableAutocast():
        pairs = zip(parts[::2], parts[1::2], strict=True)
        inputs = [_values(*pair, g.dtype, backend).requires_grad_() for pair in pairs]
        out = stock_attention(inputs[0], inputs[1], inputs[2], mask, scale, causal)
        grads = torch.autograd.grad(out, inputs, g.transpose(1, 2), materialize_grads=True)
    return tuple([grad.transpose(1, 2).contiguous().transpose(1, 2) for grad in grads])


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def _check(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    *given, mask, _, _, causal, dtype = arguments
    tokens, matrices = 70, []
    for salt, (matrix, heads) in enumerate(zip(given, (2, 1, 1), strict=True)):
        values = noise(matrix.scales, heads * tokens, matrix.shape[1], salt=salt)
        matrices.append(reference.quantize(values, codes_spec(matrix.cast, 1), CastState()))
    scale = 0.5 / math.sqrt(given[0].shape[1])
    sample = (*matrices, noise(mask, 1, 2, tokens, tokens), (1, 2, 1), scale, causal, dtype)
    actual, expected = kernel(*sample).float(), fallback(*sample).float()
    # Tensor cores add with about 14 bits, which tips some probabilities to the next code.
    if not (actual - expected).norm() <= 0.01 * expected.norm() or not (actual - expected).abs().max() <= 0.3:
        raise AssertionError("the output differs from the reference")


def _cast_shapes(x: Tensor, by_row: bool, _: str) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(x.shape[:-1] if by_row else (), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.uint8), scales


def _shapes(parts: list[Tensor], *rest: Any) -> Tensor:
    batch, heads, queries, _ = parts[0].shape
    return parts[0].new_empty((batch, queries, heads, parts[4].shape[3]), dtype=rest[-2])


def _gradient_shapes(g: Tensor, parts: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple([g.new_empty(codes.transpose(1, 2).shape).transpose(1, 2) for codes in parts[::2]])


backward = register(
    "attention_backward_v1",
    "(Tensor g, Tensor[] parts, Tensor? mask, float scale, bool causal, str backend)"
    " -> (Tensor, Tensor, Tensor)",
    _differentiate,
    _gradient_shapes,
)
cast = register(
    "attention_cast_v1", "(Tensor x, bool by_row, str backend) -> (Tensor, Tensor)", _cast, _cast_shapes
)
values = register(
    "attention_values_v1",
    "(Tensor codes, Tensor scales, ScalarType dtype, str backend) -> Tensor",
    _values,
    lambda codes, _, dtype, __: codes.new_empty(codes.shape, dtype=dtype),
)
forward = register(
    "attention_forward_v1",
    "(Tensor[] parts, Tensor? mask, float scale, bool causal, ScalarType dtype, str backend) -> Tensor",
    _attend,
    _shapes,
)
