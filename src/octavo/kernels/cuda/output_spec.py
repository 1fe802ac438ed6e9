"""What the Triton kernels are compiled for: flat constants, derived from a spec and its layout."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.core.formats import E4M3, Format
from octavo.core.plan import OperandSpec
from octavo.kernels.cuda.layout import Layout

_TILE_SIDES = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class OutputSpec:
    """One output of the cast kernel. It is hashed by identity, since Triton hashes it at every launch."""

    element: Format
    rule: str
    target: float
    stochastic: bool
    rotate: bool
    transposed: bool
    salt: int
    slot: int
    # "tile": the block fits the tile. "tensor", "row", "grid": a pass before finds it. "history". "none".
    amax_from: str
    block_rows: int
    block_cols: int
    may_rescale: bool
    layout: Layout
    arch: int
    e4m3: Format = E4M3

    @property
    def needs_first_pass(self) -> bool:
        return self.amax_from in ("tensor", "row", "grid") or self.rule == "e4m3"

    @property
    def needs_second_look(self) -> bool:
        """A delayed cast whose result depends on the whole tensor's amax after all."""
        return self.amax_from == "history" and (self.may_rescale or self.element.nan_code is None)


@functools.cache
def output_spec(spec: OperandSpec, layout: Layout, arch: int) -> OutputSpec:
    cast = layout.cast
    rows, cols = cast.block or (1, 1)
    if cast.block is None:
        amax_from = "history" if cast.delayed else "none" if cast.scale == "none" else "tensor"
    else:
        amax_from = "row" if cols == -1 else "tile" if rows in _TILE_SIDES and cols in _TILE_SIDES else "grid"
    return OutputSpec(
        element=cast.element,
        rule=cast.scale,
        target=cast.target,
        stochastic=cast.stochastic,
        rotate=spec.product.rotate,
        transposed=spec.axis == 0,
        salt=spec.salt,
        slot=spec.slot or 0,
        amax_from=amax_from,
        block_rows=rows,
        block_cols=cols,
        may_rescale=cast.delayed is not None and cast.delayed.overflow == "rescale",
        layout=layout,
        arch=arch,
    )


class Outputs(NamedTuple):
    """The tensors of one side."""

    data: Any
    pitch: int
    scales: Any
    tensor_scale: Any
    found: (
        Any  # int32 bits: the tensor's amax, its largest finite magnitude, two spare, then each block's amax
    )


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.cols}, {self.warps} warps"
