"""The Triton kernel of FP8 attention: out = softmax(q · kᵀ · scale + mask) · v, with both GEMMs in E4M3.

q, k and v have a row for each token of each head, and out is [batch, queries, heads, width]. As in
FlashAttention, a program keeps a band of queries in registers and walks over the keys with a running maximum
and sum, so the scores never reach memory. Scores and sums are float32. The probabilities are rounded to E4M3
before the second GEMM, and the output once at the end.
"""

import torch
import triton
import triton.language as tl

from octavo.core.formats import E4M3
from octavo.kernels.common import fused
from octavo.kernels.common.operands import Quantized, ceil_div
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.elements import Tensor, round_to
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.softmax import mask_arguments, under_mask
from octavo.kernels.reference import attention as definition

_PROBABILITY_BITS = tl.constexpr(fused.PROBABILITY_BITS)
_BELOW_ANY_SCORE = tl.constexpr(-1e38)
WIDEST = 256


@triton.jit
def _codes(matrix: Tensor, row: Tensor, live: Tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> Tensor:
    """Load rows of E4M3 codes, padded with zeros to the power of two that `tl.dot` needs."""
    col = tl.arange(0, PADDED)[None, :]
    codes = tl.load(matrix + row[:, None] * WIDTH + col, live[:, None] & (col < WIDTH), 0)
    return codes.to(tl.float8e4nv, bitcast=True)


@triton.jit(do_not_specialize=["queries", "keys"])
def attention_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    out: Tensor,
    head_counts: tl.tuple,
    queries: Tensor,
    keys: Tensor,
    scale: Tensor,
    CAUSAL: tl.constexpr,
    ELEMENT: tl.constexpr,
    ARCH: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A program takes `ROWS` queries of one head, `COLS` keys at a time. Operands are (codes, scales)."""
    heads, shared_heads = head_counts
    bands = tl.cdiv(queries, ROWS)
    # The longest causal bands start first.
    own, band = (tl.program_id(0) // bands).to(tl.int64), bands - 1 - tl.program_id(0) % bands
    sample, head, query = own // heads, own % heads, band * ROWS + tl.arange(0, ROWS)
    # With grouped queries, several heads read the same keys and values.
    first_key = (sample * shared_heads + head // (heads // shared_heads)) * keys
    q_codes = _codes(q[0], own * queries + query, query < queries, KEY_WIDTH, PADDED)
    query_scale = tl.load(q[1] + own * queries + query, query < queries, 0.0) * scale
    row_max, total = tl.full((ROWS,), _BELOW_ANY_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, PADDED), tl.float32)
    for left in range(0, tl.minimum(keys, (band + 1) * ROWS) if CAUSAL else keys, COLS):
        key = left + tl.arange(0, COLS)
        scores = tl.dot(q_codes, tl.trans(_codes(k[0], first_key + key, key < keys, KEY_WIDTH, PADDED)))
        scores = scores * query_scale[:, None] * tl.load(k[1] + first_key + key, key < keys, 0.0)[None, :]
        visible = (query[:, None] < queries) & (key[None, :] < keys)
        if CAUSAL:
            visible &= key[None, :] <= query[:, None]
        place = (sample, head, query[:, None].to(tl.int64))
        # Scores are taken to base 2, which the hardware's exponential uses.
        bits = under_mask(scores, mask, place, key[None, :], visible) * 1.4426950408889634
        # A whole-number maximum makes each correction a power of two, so it changes no rounding.
        new_max = tl.maximum(row_max, tl.ceil(tl.max(bits, 1)))
        weights = tl.exp2(bits - new_max[:, None] + _PROBABILITY_BITS)
        codes, rounded = round_to(weights, None, ELEMENT, ARCH)
        values = _codes(v[0], first_key + key, key < keys, VALUE_WIDTH, PADDED)
        correction = tl.exp2(row_max - new_max)
        # As an fma, the block's GEMM is not folded into the tensor cores' own, coarser sum.
        sums = tl.fma(sums, correction[:, None], tl.dot(codes.to(tl.float8e4nv, bitcast=True), values))
        total, row_max = total * correction + tl.sum(rounded, 1), new_max
    result = sums * (tl.where(total == 0, 0.0, 1 / total) * tl.load(v[1]))[:, None]
    col = tl.arange(0, PADDED)[None, :]
    target = out + ((sample * queries + query[:, None]) * heads + head) * VALUE_WIDTH + col
    tl.store(target, result.to(out.dtype.element_ty), (query[:, None] < queries) & (col < VALUE_WIDTH))


def forward(
    q: Quantized,
    k: Quantized,
    v: Quantized,
    mask: torch.Tensor | None,
    extents: tuple[int, int, int],
    scale: float,
    causal: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    (batch, heads, shared_heads), arch = extents, gpu.architecture(q.device)
    padded = max(32, triton.next_power_of_2(max(q.shape[1], v.shape[1])))
    if arch < gpu.ADA or padded > WIDEST:  # no FP8 instructions, or too few registers
        return definition.forward(q, k, v, mask, extents, scale, causal, dtype)
    queries, keys = q.shape[0] // (batch * heads), k.shape[0] // (batch * shared_heads)
    out = q.codes.new_empty((batch, queries, heads, v.shape[1]), dtype=dtype)
    # The float32 sums are [rows, padded], so wider heads and masks leave registers for fewer keys.
    rows, cols = (128, 64) if padded <= 64 and mask is None else (128, 32) if padded <= 128 else (64, 32)
    operands = [(part.codes, part.scales) for part in (q, k, v)]
    arguments = *operands, mask_arguments(mask), out, (heads, shared_heads), queries, keys, scale
    constants = causal, E4M3, arch, q.shape[1], v.shape[1], padded, rows, cols
    run = launcher(attention_kernel, q.device, *constants, num_warps=8, num_stages=2, maxnreg=255)
    run(batch * heads * ceil_div(queries, rows), *arguments)
    return out
