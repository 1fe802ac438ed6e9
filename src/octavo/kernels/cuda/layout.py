"""Picks the kind of tensor-core GEMM for a `Product`, and the layout in which it wants its operands."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec
from octavo.core.recipe import Product
from octavo.kernels.common.operands import Parts, ceil_div, codes_dtype, round_up, scales_dtype
from octavo.kernels.common.precision import gemm_fits_bf16
from octavo.kernels.cuda import gpu

FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
WHOLE = (None, (1, -1))  # blocks that span the summed axis
PROMOTED_BLOCK = 128


class Route(enum.Enum):
    """The kinds of GEMM."""

    PLAIN = "nothing is quantised"
    SCALED = "8-bit codes with float32 scales for a tensor, a row or 128 elements"
    BLOCK_SCALED = "Blackwell's block-scaled instructions"
    EMULATED = "the rounded values, in a wider type"


@functools.cache
def route_for(product: Product, arch: int) -> Route:
    """Return the kind of GEMM that multiplies these casts on the architecture `arch`."""
    casts = [cast for cast in (product.lhs, product.rhs) if cast]
    if len(casts) < 2:
        return Route.EMULATED if casts else Route.PLAIN
    formats, blocks = {cast.format for cast in casts}, {cast.block for cast in casts}
    scales = {cast.scale.removesuffix("-floor") for cast in casts}
    has_instructions = (
        arch >= gpu.AMPERE if formats == {"int8"} else arch >= gpu.ADA and formats <= {*FP8_DTYPES}
    )
    if (
        has_instructions
        and scales <= {"none", "float32", "pow2"}
        and blocks <= {*WHOLE, (1, 128), (128, 128)}
    ):
        return Route.SCALED
    is_mx = scales == {"e8m0"} and blocks <= {(1, 32), (32, 32)} and "int8" not in formats
    is_nvfp4 = scales == {"e4m3"} and blocks <= {(1, 16), (16, 16)} and formats == {"e2m1"}
    return Route.BLOCK_SCALED if arch >= gpu.BLACKWELL and (is_mx or is_nvfp4) else Route.EMULATED


def emulation_dtype(product: Product, plain: torch.dtype | None, arch: int) -> torch.dtype:
    """Return the type in which rounded values are multiplied when no instruction takes their codes."""
    return torch.bfloat16 if arch >= gpu.AMPERE and gemm_fits_bf16(product, plain) else torch.float32


@dataclass(frozen=True)
class Layout:
    """How a cast matrix lies in memory, with the summed axis last. Padding is zeros, in the scales too."""

    cast: Cast
    content: str = "codes"  # "e4m3": narrower codes widened without loss; "values": floats
    values_dtype: torch.dtype | None = None
    row_multiple: int = 1
    col_multiple: int = 1
    scale_row_multiple: int = 1
    scale_col_multiple: int = 1
    scale_order: str = "rows"  # or "columns", or Blackwell's "swizzled"
    for_gemm: bool = False  # the tensor scale multiplies, and `scale="none"` has a scale of one

    @functools.cached_property
    def outer_scaled(self) -> bool:
        """Whether `scales` is constant along the sum, and so multiplies the finished GEMM."""
        return self.cast.block in WHOLE and scales_dtype(self.cast) == torch.float32

    @property
    def has_scales(self) -> bool:
        if self.content == "values":
            return self.outer_scaled and self.cast.scale != "none"
        return self.for_gemm or self.cast.scale != "none"

    @property
    def rows_per_scale(self) -> int:
        """Block-scaled instructions read a scale for each row, so for them a square tile's is repeated."""
        return 1 if self.cast.block is None or self.scale_order == "swizzled" else self.cast.block[0]

    @property
    def cols_per_scale(self) -> int:
        """The length of a block, or 0 if one scale spans the row."""
        return 0 if self.cast.block is None else max(self.cast.block[1], 0)

    @functools.cached_property
    def gemm_dtype(self) -> torch.dtype:
        """The type that a GEMM reads the data as."""
        name = "e4m3" if self.content == "e4m3" else self.cast.format
        return self.values_dtype or FP8_DTYPES.get(name) or codes_dtype(self.cast)

    def padded(self, rows: int, cols: int) -> tuple[int, int]:
        return round_up(rows, self.row_multiple), round_up(cols, self.col_multiple)

    def scale_grid(self, rows: int, cols: int) -> tuple[int, int]:
        blocks = ceil_div(cols, self.cols_per_scale) if self.cols_per_scale else 1
        bands = ceil_div(rows, self.rows_per_scale)
        return round_up(bands, self.scale_row_multiple), round_up(blocks, self.scale_col_multiple)

    def extent(self, rows: int, cols: int) -> tuple[int, int]:
        """Return the rows and columns that a kernel must pass over to write all the padding."""
        (height, width), (bands, blocks) = self.padded(rows, cols), self.scale_grid(rows, cols)
        return max(height, (bands - 1) * self.rows_per_scale + 1), max(
            width, (blocks - 1) * self.cols_per_scale + 1
        )

    def buffers(self, rows: int, cols: int) -> "BufferSpec":
        height, width = self.padded(rows, cols)
        if self.content == "codes":
            width = self.cast.element.packed_bytes(width)
        grid = () if self.cast.block is None else self.scale_grid(rows, cols)
        scales = (grid[::-1] if self.scale_order == "columns" else grid, scales_dtype(self.cast))
        return BufferSpec(
            ((height, width), self.values_dtype or codes_dtype(self.cast)),
            scales if self.has_scales else None,
            ((), torch.float32) if self.cast.scale == "e4m3" else None,
        )

    @functools.cached_property
    def _hash(self) -> int:
        return hash(repr(self))

    def __hash__(self) -> int:
        """Launchers are found by their constants, of which this is one."""
        return self._hash


class BufferSpec(NamedTuple):
    """The shape and dtype of each part of a cast matrix."""

    data: tuple[tuple[int, ...], torch.dtype]
    scales: tuple[tuple[int, ...], torch.dtype] | None
    tensor_scale: tuple[tuple[int, ...], torch.dtype] | None

    def empty(self, device: torch.device) -> Parts:
        data, others = self.data, (self.scales, self.tensor_scale)
        scales, tensor_scale = [
            part and torch.empty(part[0], dtype=part[1], device=device) for part in others
        ]
        return torch.empty(data[0], dtype=data[1], device=device), scales, tensor_scale


@functools.cache
def layout_for(spec: OperandSpec, plain: torch.dtype | None, arch: int) -> Layout:
    """Return the layout that an operand's GEMM wants. That of a saved operand does not depend on `plain`."""
    cast, product = spec.cast, spec.product
    assert cast is not None
    route = route_for(product, arch)
    if route is Route.PLAIN:
        return Layout(cast)
    # cuBLASLt takes only sizes that are multiples of 16, which also keeps rows 16-byte aligned.
    options: dict[str, Any] = {"row_multiple": 16, "col_multiple": 16, "for_gemm": True}
    if route is Route.EMULATED:
        options["col_multiple"] = 64  # so that rows of packed 6-bit codes are 16-byte aligned too
    if route is Route.BLOCK_SCALED:
        # Blackwell reads scales in tiles of 128 rows by 4 blocks.
        options |= {
            "col_multiple": 128,
            "scale_row_multiple": 128,
            "scale_col_multiple": 128 // Layout(cast).cols_per_scale,
            "scale_order": "swizzled",
        }
    elif cast.block == (1, -1):
        options |= {"scale_row_multiple": 16}
    elif route is Route.SCALED and cast.block == (1, PROMOTED_BLOCK):
        # cuBLASLt reads the scales of 1×128 blocks with the rows adjacent in memory.
        options |= {"scale_row_multiple": 16, "scale_order": "columns"}
    elif route is Route.SCALED and cast.block is not None:
        # cuBLASLt wants each row of 128×128 scales to fill whole runs of 16 bytes.
        options |= {"scale_col_multiple": 4}
    if not spec.keep:
        options |= content_for(cast, product, plain, arch)
    return Layout(cast, **options)


def content_for(cast: Cast, product: Product, plain: torch.dtype | None, arch: int) -> dict[str, Any]:
    """Return the layout fields of what the GEMM reads in place of codes that it cannot read."""
    route = route_for(product, arch)
    if route is Route.EMULATED:
        return {"content": "values", "values_dtype": emulation_dtype(product, plain, arch)}
    all_fp4 = all(each and each.format == "e2m1" for each in (product.lhs, product.rhs))
    # Neither PyTorch nor Triton reaches the FP6 instructions, but E4M3 holds every narrower value.
    return (
        {"content": "e4m3"} if route is Route.BLOCK_SCALED and cast.element.bits < 8 and not all_fp4 else {}
    )


class GemmOperand(NamedTuple):
    """A cast matrix in a `Layout`. `shape` is without the padding."""

    data: Tensor
    scales: Any
    tensor_scale: Any
    layout: Layout
    shape: tuple[int, ...]

    @property
    def axis(self) -> int:
        return 1

    @property
    def parts(self) -> Parts:
        return self[:3]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def outer_scale(self) -> Tensor | None:
        """The scale that multiplies the finished GEMM: one number, or one for each row."""
        return self.scales if self.layout.outer_scaled else self.tensor_scale

    @property
    def typed(self) -> Tensor:
        return self.data.view(self.layout.gemm_dtype)


def gemm_shape(shape: tuple[int, ...], spec: OperandSpec) -> tuple[int, int]:
    """Return an operand's shape with the summed axis last, padded for a Hadamard transform."""
    rows, cols = shape if spec.axis == 1 else shape[::-1]
    return rows, round_up(cols, 16) if spec.product.rotate else cols
