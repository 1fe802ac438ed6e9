"""Triton: rotary positions in one pass. A program turns some heads of one token."""

import torch
import triton
import triton.language as tl

from octavo.kernels.common.operands import ceil_div
from octavo.kernels.cuda.elements import Tensor
from octavo.kernels.cuda.launch import launch


@triton.jit(do_not_specialize=["table_rows"])
def rotary_kernel(
    x: Tensor,
    y: Tensor,
    tables: tl.tuple,
    table_rows: Tensor,
    heads: Tensor,
    HALF: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEADS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    groups = tl.cdiv(heads, HEADS)
    token, col = (tl.program_id(0) // groups).to(tl.int64), tl.arange(0, COLS)[None, :]
    head = tl.program_id(0) % groups * HEADS + tl.arange(0, HEADS)[:, None]
    place, inside = (token * heads + head) * (2 * HALF) + col, (head < heads) & (col < HALF)
    first, second = (
        tl.load(x + place, inside).to(tl.float32),
        tl.load(x + place + HALF, inside).to(tl.float32),
    )
    low = token % table_rows * TABLE_WIDTH + col
    high = low + (TABLE_WIDTH - HALF)
    cos, sin = tables
    down, up = -tl.load(sin + low, col < HALF).to(tl.float32), tl.load(sin + high, col < HALF).to(tl.float32)
    if TRANSPOSED:
        down, up = up, down
    turned = first * tl.load(cos + low, col < HALF).to(tl.float32) + second * down
    tl.store(y + place, turned.to(y.dtype.element_ty), inside)
    turned = second * tl.load(cos + high, col < HALF).to(tl.float32) + first * up
    tl.store(y + place + HALF, turned.to(y.dtype.element_ty), inside)


def forward(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, transposed: bool) -> torch.Tensor:
    (batch, tokens, heads, width), y = x.shape, torch.empty_like(x)
    cols = triton.next_power_of_2(width // 2)
    together = min(triton.next_power_of_2(heads), max(1, 1024 // cols))
    arguments = (
        x,
        y,
        (cos, sin),
        len(cos) * tokens,
        heads,
        width // 2,
        cos.shape[2],
        transposed,
        together,
        cols,
    )
    programs, warps = batch * tokens * ceil_div(heads, together), min(4, max(1, together * cols // 256))
    launch(rotary_kernel, programs, x.device, *arguments, num_warps=warps, maxnreg=128)
    return y
