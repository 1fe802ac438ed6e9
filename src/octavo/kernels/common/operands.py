"""What a cast reads and what it gives: the containers that every back end shares."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec, Slot

HADAMARD_SIZE = 16
HADAMARD_SIGNS = tuple(1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--")
NEGATIVE_SIGN_BITS = sum(1 << index for index, sign in enumerate(HADAMARD_SIGNS) if sign < 0)
FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_TINY = torch.finfo(torch.float32).tiny
_SCALE_DTYPES = {"e8m0": torch.uint8, "e8m0-floor": torch.uint8, "e4m3": torch.float8_e4m3fn}


Parts = tuple[Tensor, Tensor | None, Tensor | None]


class Operand(Protocol):
    """A matrix that a GEMM sums along `axis`, in whatever form a back end chose."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def axis(self) -> int: ...

    @property
    def parts(self) -> Parts: ...

    @property
    def device(self) -> torch.device: ...


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and the scales that turn them back into values.

    `codes` is packed along the last axis. Blocks run along `axis`. `scales` has one entry a block,
    and is None for `scale="none"`. `tensor_scale` is NVFP4's second level, and divides.
    """

    codes: Tensor
    scales: Tensor | None
    tensor_scale: Tensor | None
    cast: Cast
    shape: tuple[int, ...]
    axis: int

    # `ops.quantize` sets it: the back ends that decode are built on this module, so it cannot import them.
    _dequantize: ClassVar[Callable[["Quantized"], Tensor]]

    @property
    def parts(self) -> Parts:
        return self.codes, self.scales, self.tensor_scale

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts if part is not None)

    def dequantize(self) -> Tensor:
        """The values that the codes stand for, in float32."""
        return Quantized._dequantize(self)


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix of plain values that a GEMM sums along `axis`.

    `scale`, one number or one for each index of the other axis, still has to multiply the GEMM.
    """

    values: Tensor
    axis: int
    scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def parts(self) -> Parts:
        return self.values, self.scale, None

    @property
    def device(self) -> torch.device:
        return self.values.device


class CastState(NamedTuple):
    """The part of a layer's scaling state that one pass needs."""

    scales: Tensor | None = None  # float32 [slots]; 0 while the history is empty
    amax: Tensor | None = None  # float32 [slots], maxed in place; None records nothing
    rng: Tensor | None = None  # int64 [2]: seed and counter of stochastic rounding
    rank: int = 0
    sibling_amaxes: tuple[Tensor, ...] = ()  # of the layers that share this cast; recorded like `amax`
    sibling_scales: tuple[Tensor, ...] = ()  # of the layers merged with this one

    @property
    def amaxes(self) -> tuple[Tensor, ...]:
        """All that record."""
        return () if self.amax is None else (self.amax, *self.sibling_amaxes)

    @property
    def known_scales(self) -> Tensor | None:
        """Merged layers cast with the least of their scales, which clips none and is 0 if any is unset."""
        return (
            None if self.scales is None else functools.reduce(torch.minimum, self.sibling_scales, self.scales)
        )


NO_STATE = CastState()


# On a vector of delayed scales: a bit for each slot that the host knows to be set. Without it a GPU must
# allow for an empty history, since reading the scales would wait for the device.
FILLED_SLOTS = "_octavo_filled_slots"


class CastRequest(NamedTuple):
    """What one read of a matrix is to give."""

    specs: tuple[OperandSpec, ...]
    source_dtype: torch.dtype
    plain_dtype: torch.dtype  # what a spec without a cast is rounded to
    sums_dtype: torch.dtype | None = None  # asks for the column sums, which are a bias's gradient


CastResult = tuple[list[Operand], Tensor | None]


Restorer = Callable[[Tensor, Tensor | None, Tensor | None], Operand]


class DelayedScales(NamedTuple):
    """One layer's delayed casts: an entry for each in the vectors, and a history each, newest first."""

    slots: tuple[Slot, ...]
    scales: Tensor
    forward_amax: Tensor
    backward_amax: Tensor
    histories: tuple[Tensor, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.scales, self.forward_amax, self.backward_amax, *self.histories


def sharing_groups(specs: Sequence[OperandSpec]) -> list[Sequence[OperandSpec]]:
    """A matrix has at most two specs in a pass; they form one group if one cast serves both."""
    if len(specs) == 2 and specs[0].shares_codes_with(specs[1]):
        return [specs]
    return [[spec] for spec in specs]


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def hadamard_shape(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """A Hadamard transform spreads values into its padding, so the padding stays."""
    rows, cols = shape
    return (round_up(rows, HADAMARD_SIZE), cols) if axis == 0 else (rows, round_up(cols, HADAMARD_SIZE))


def block_extent(cast: Cast, shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """The rows and columns of a matrix that one block covers."""
    across, along = cast.block or (-1, -1)
    sides = (across, along) if axis == 1 else (along, across)
    rows, cols = (
        max(1, size if side == -1 else min(side, size)) for side, size in zip(sides, shape, strict=True)
    )
    return rows, cols


def scales_shape(cast: Cast, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    if cast.block is None:
        return ()
    sides = cast.block if axis == 1 else cast.block[::-1]
    return tuple(1 if side == -1 else ceil_div(size, side) for side, size in zip(sides, shape, strict=True))


def codes_dtype(cast: Cast) -> torch.dtype:
    return torch.int8 if cast.element.is_integer else torch.uint8


def scales_dtype(cast: Cast) -> torch.dtype:
    return _SCALE_DTYPES.get(cast.scale, torch.float32)


def empty_scales(
    cast: Cast, shape: tuple[int, ...], axis: int, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Buffers for a matrix's `scales` and `tensor_scale`."""
    if cast.scale == "none":
        return None, None
    scales = torch.empty(scales_shape(cast, shape, axis), dtype=scales_dtype(cast), device=device)
    return scales, torch.empty((), dtype=torch.float32, device=device) if cast.scale == "e4m3" else None


def empty_codes(cast: Cast, shape: tuple[int, ...], device: torch.device) -> Tensor:
    rows, cols = shape
    return torch.empty((rows, cast.element.packed_bytes(cols)), dtype=codes_dtype(cast), device=device)


def rows_of(matrix: Quantized, start: int, stop: int) -> Quantized:
    """Some rows of a matrix whose blocks run along them. A cut through a tile gives scales by row."""
    cast, scales = matrix.cast, matrix.scales
    if (start, stop) == (0, matrix.shape[0]):
        return matrix
    if cast.block is not None and scales is not None:
        height = cast.block[0]
        if start % height:
            return rows_of(with_scales_by_row(matrix), start, stop)
        scales = scales[start // height : ceil_div(stop, height)]
    shape = (stop - start, matrix.shape[1])
    return Quantized(matrix.codes[start:stop], scales, matrix.tensor_scale, cast, shape, 1)


def with_scales_by_row(matrix: Quantized) -> Quantized:
    block, scales = matrix.cast.block, matrix.scales
    if block is None or scales is None or block[0] == 1:
        return matrix
    repeated = scales.view(torch.uint8).repeat_interleave(block[0], 0)[: matrix.shape[0]].view(scales.dtype)
    return replace(matrix, scales=repeated, cast=replace(matrix.cast, block=(1, block[1])))
