"""The CPU kernel of RoPE. `kernels/reference/rotary.py` has the formula.

It takes one pass over [batch, tokens, heads, width], in float32, and rounds each result once.
"""

import torch
from torch import Tensor

from octavo.kernels.cpu import simd
from octavo.kernels.cpu.arithmetic import multiply_add
from octavo.kernels.cpu.launch import Kernel, TaskRange
from octavo.kernels.cpu.rows import Rows, as_float32, kernel_dtype, spans
from octavo.kernels.cpu.simd import LANES, Value


@Kernel
def _rope(variant: tuple[torch.dtype, bool, bool], assigned: TaskRange, *arguments: Value) -> None:
    dtype, ragged, transposed = variant
    heads, half, table_rows, table_halves = arguments[:4]
    x, y = (Rows(address, dtype, half) for address in arguments[4:6])  # a row is half of a head
    cos, sin = (Rows(address, torch.float32, half) for address in arguments[6:])
    for token in simd.loop(assigned.first, assigned.last):
        low = token % table_rows * table_halves
        high = low + table_halves - 1
        for head in simd.loop(token * heads, (token + 1) * heads):
            for span in spans(half, ragged):
                first, second = x.load(head * 2, span), x.load(head * 2 + 1, span)
                sin_low, sin_high = 0.0 - sin.load(low, span), sin.load(high, span)
                if transposed:
                    sin_low, sin_high = sin_high, sin_low
                y.store(head * 2, span, multiply_add(first, cos.load(low, span), second * sin_low))
                y.store(head * 2 + 1, span, multiply_add(second, cos.load(high, span), first * sin_high))


def forward(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    (batch, tokens, heads, width), source = x.shape, x.to(kernel_dtype(x.dtype))
    half, y = width // 2, torch.empty_like(source)
    variant = source.dtype, half % LANES != 0, transposed
    sizes, tables = (heads, half, len(cos) * tokens, cos.shape[2] // half), map(as_float32, (cos, sin))
    _rope.over_rows(variant, batch * tokens, heads * width, *sizes, source, y, *tables)
    return y.to(x.dtype)


backward = forward  # called with `transposed=True`
