"""Where the cast's kernel gets its tile: from memory, or from a prologue that computes it in registers.

The prologues of the norm, the activation and RoPE are in those ops' files. A computed tile is rounded to the
op's output type before it is cast. So its codes are those of a plain cast of the op's output, although that
output never has to reach memory.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl

from octavo.core.formats import E4M3, Format
from octavo.kernels.common import fused
from octavo.kernels.cuda import gpu
from octavo.kernels.cuda.elements import (
    Tensor,
    load_inside,
    rounded_to,
    store_rows,
    widened,
)

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass(frozen=True, eq=False)
class Prologue:
    """The compile-time description of a tile's source.

    The last three fields describe the cast of saved activations, in the form that `block_scales` reads.
    """

    op: str  # "read", "stack", "norm", "activation", "activation_gradient" or "rope_gradient"
    dtype: Any  # what the tile is rounded to
    arch: int
    compute: Any = field(repr=False)  # the Triton function, in the op's own file, that gives the tiles
    function: str = ""
    gated: bool = False
    packed: bool = False  # a gated activation's two gradients are the halves of one matrix
    centred: bool = False
    zero_centred: bool = False
    head_size: int = 0
    table_width: int = 0
    rule: str = fused.SAVED_CAST.scale
    element: Format = E4M3
    e4m3: Format = E4M3

    @property
    def cache_key(self) -> str:
        """Triton's disk cache must notice a change to `compute`, which no kernel names in its source."""
        return f"{self!r}{self.compute and self.compute.cache_key}"

    @property
    def tiles(self) -> int:
        return 2 if self.op == "activation_gradient" and self.gated else 1

    @property
    def targets(self) -> int:
        """The number of matrices that the tiles lie in. Triton has no `len` for tuples with None."""
        return 1 if self.packed else self.tiles


_prologue = functools.cache(Prologue)


def prologue_for(
    op: str, dtype: torch.dtype, device: torch.device, compute: Any = None, **options: Any
) -> Prologue:
    return _prologue(op, _DTYPES[dtype], gpu.architecture(device), compute, **options)


@triton.jit
def _load(x: Tensor, pitch: Tensor, at: tl.tuple, ALIGNED: tl.constexpr) -> Tensor:
    row, col, rows, cols = at
    return load_inside(x + row * pitch + col, (row < rows) & (col < cols), ALIGNED)


@triton.jit
def read_tile(x: Tensor, pitch: Tensor, at: tl.tuple, ALIGNED: tl.constexpr) -> Tensor:
    """Load a float32 tile. `at` is its row and column numbers, and the matrix's rows and columns."""
    return widened(_load(x, pitch, at, ALIGNED))


@triton.jit
def _stacked(source: tl.tuple, at: tl.tuple, ALIGNED: tl.constexpr) -> Tensor:
    """Load a tile of matrices that are stacked row-wise, such as the weights of q, k and v.

    Each row picks its own matrix's address, so the matrices are never copied together. The choice is between
    whole addresses, column included: otherwise Triton 3.9 loses their alignment and loads 16 bits at a time.
    """
    matrices, tops = source
    row, col, rows, cols = at
    pointers = matrices[0] + row * cols + col
    for index in tl.static_range(len(tops)):
        below = matrices[index + 1] + (row - tops[index]) * cols + col
        pointers = tl.where(row >= tops[index], below, pointers)
    return load_inside(pointers, (row < rows) & (col < cols), ALIGNED).to(tl.float32)


@triton.jit
def _as_output(
    y: Tensor, at: tl.tuple, DTYPE: tl.constexpr, PROLOGUE: tl.constexpr, ALIGNED: tl.constexpr
) -> Tensor:
    """Round a computed tile to the op's output type, and zero what lies beyond the matrix."""
    row, col, rows, cols = at
    rounded = rounded_to(y, DTYPE, PROLOGUE.arch)
    return rounded if ALIGNED else tl.where((row < rows) & (col < cols), rounded, 0.0)


@triton.jit
def source_tiles(
    source: Tensor,
    place: tl.tuple,
    PROLOGUE: tl.constexpr,
    TILE: tl.constexpr,
    WRITE: tl.constexpr,
    ROUND: tl.constexpr = True,
) -> tl.tuple:
    """Return one float32 tile, or a gated activation's two gradients. Zeros lie beyond the matrix.

    With `WRITE`, an activation also stores its output and its saved inputs, if `source` has buffers for them.
    Without `ROUND`, the tile is left unrounded.
    """
    ALIGNED: tl.constexpr = TILE.aligned
    DTYPE: tl.constexpr = PROLOGUE.dtype if ROUND else tl.float32
    ROWS: tl.constexpr = TILE.rows
    COLS: tl.constexpr = TILE.cols
    top, left, rows, cols = place
    at = (top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLS)[None, :], rows, cols)
    if PROLOGUE.op == "read":
        # Triton's own widening lets it transpose the 16-bit values, which `ldmatrix` does in one go.
        tiles = (_load(source, cols, at, ALIGNED).to(tl.float32),)
        if source.dtype.element_ty != PROLOGUE.dtype:
            tiles = (_as_output(tiles[0], at, DTYPE, PROLOGUE, True),)
    elif PROLOGUE.op == "stack":
        tiles = (_stacked(source, at, ALIGNED),)
    else:
        wide = PROLOGUE.compute(source, (place, at), PROLOGUE, ALIGNED, WRITE)
        tiles = (_as_output(wide[0], at, DTYPE, PROLOGUE, ALIGNED),)
        if PROLOGUE.tiles == 2:
            tiles = (tiles[0], _as_output(wide[1], at, DTYPE, PROLOGUE, ALIGNED))  # type: ignore[assignment]
        if WRITE and PROLOGUE.op == "activation" and source[0] is not None:
            store_rows(source[0], tiles[0].to(PROLOGUE.dtype), at[0], left, rows, cols, ALIGNED)
    return tiles


@triton.jit
def place_of_tile(place: tl.tuple, PART: tl.constexpr, PROLOGUE: tl.constexpr) -> tl.tuple:
    """Return where one of `source_tiles` lies in the matrix that is cast, and that matrix's size."""
    top, left, rows, cols = place
    return (top, left + PART * cols, rows, 2 * cols) if PROLOGUE.packed else place
