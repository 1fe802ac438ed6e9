"""An output head and its cross-entropy as one registered op, a chunk of tokens at a time.

The gradients are worked out while a chunk's logits exist, so no GEMM is done twice. They are those of
the summed loss; backward only scales them.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.kernels.common.fused import Targets
from octavo.kernels.common.precision import has_bf16_instructions
from octavo.kernels.runtime.registry import Kernel
from octavo.ops.casts import filled
from octavo.ops.fused import check_width, noise, require_alike, run
from octavo.ops.library import register

_SMALL_CHUNK = 1 << 21  # logits; fewer are not worth dividing


def chunk_rows(tokens: int, classes: int, width: int) -> int:
    """A chunk passes over the weight's gradient, so it may be as large, up to a quarter of the logits."""
    return max(1, min(width, -(-tokens // 4)), _SMALL_CHUNK // max(classes, 1))


def _head_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """Each token's loss, and the gradients of x, the weight and the bias that are wanted."""
    ignore_index, smoothing, dtype, wanted, backend = rest
    losses, grad_x, grad_w, grad_bias = _buffers(x, weight, dtype, wanted)
    dtype = _gemm_dtype(x, dtype)
    how, step = Targets(ignore_index, smoothing, any(wanted)), chunk_rows(len(x), *weight.shape)
    w, addend, target = weight.to(dtype), None if bias is None else bias.to(dtype), target.contiguous()
    buffer = x.new_empty((min(step, len(x)), len(w)), dtype=dtype)
    for start in range(0, len(x), step):
        chunk = slice(start, start + step)
        rows = x[chunk].to(dtype)
        # Autocast leaves calls with `out=` alone.
        logits = torch.mm(rows, w.T, out=buffer[: len(rows)])
        if addend is not None:
            logits += addend
        variant = (smoothing != 0, how.gradient)
        losses[chunk] = run(
            ("cross_entropy", "forward"), backend, logits, variant, _check, logits, target[chunk], how
        )
        if grad_x is not None:
            torch.mm(logits, w, out=grad_x[chunk])
        if grad_w is not None:
            _add_matmul(grad_w, logits.T, rows)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return filled((losses, grad_x, grad_w, grad_bias), x)


def _gemm_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Without instructions for them, a CPU's 16-bit GEMMs are many times slower than float32 ones."""
    slow = x.is_cpu and (dtype == torch.float16 or (dtype == torch.bfloat16 and not has_bf16_instructions()))
    return torch.float32 if slow else dtype


def _add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.is_cuda:
        total += torch.mm(a, b, out_dtype=total.dtype)
    else:
        total += torch.mm(a, b, out=a.new_empty(total.shape))


def _buffers(x: Tensor, weight: Tensor, dtype: torch.dtype, wanted: list[bool]) -> tuple[Any, ...]:
    sums = torch.promote_types(dtype, torch.float32)
    return (
        x.new_empty(x.shape[0], dtype=sums),
        x.new_empty(x.shape, dtype=_gemm_dtype(x, dtype)) if wanted[0] else None,
        x.new_zeros(weight.shape, dtype=sums) if wanted[1] else None,
        x.new_zeros(weight.shape[0], dtype=sums) if wanted[2] else None,
    )


def _check(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    like, _, how = arguments
    cols = check_width(like.shape[1])
    target = torch.tensor([0, -7, cols - 1, cols // 2], device=like.device)
    actual, expected = noise(like, 4, cols), noise(like, 4, cols)
    how = how._replace(ignore_index=-7)
    require_alike(kernel(actual, target, how), fallback(expected, target, how))
    require_alike(actual, expected)


def _shapes(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return filled(_buffers(x, weight, *rest[-3:-1]), x)


head_loss = register(
    "head_loss_v1",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, float smoothing,"
    " ScalarType dtype, bool[] wanted, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
    _head_loss,
    _shapes,
)
