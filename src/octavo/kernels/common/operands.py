"""The arguments and results of a cast, which all back ends share."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.operand_plan import OperandSpec, Slot

HADAMARD_SIZE = 16
HADAMARD_SIGNS = tuple(1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--")
NEGATIVE_SIGN_BITS = sum(1 << index for index, sign in enumerate(HADAMARD_SIGNS) if sign < 0)
FLOAT32_MAX = torch.finfo(torch.float32).max
FLOAT32_TINY = torch.finfo(torch.float32).tiny
NO_MEMORY = (
    "This tensor's memory was freed or offloaded, as FSDP frees a weight between passes; gather or load it "
    "first."
)
# A scale search sums squared errors as integers, so that the order of the sum cannot change its choice.
SEARCH_ERROR_UNIT, SEARCH_ERROR_LIMIT = 2.0**16, 2.0**24
# The least and the greatest scale code that a search may choose.
SEARCH_CODES = {"e4m3": (1, 0x7E), "e8m0": (0, 253)}
_SCALE_DTYPES = {"e8m0": torch.uint8, "e8m0-floor": torch.uint8, "e4m3": torch.float8_e4m3fn}


Parts = tuple[Tensor, Tensor | None, Tensor | None]  # the codes, the scales and the tensor scale


class Operand(Protocol):
    """A matrix that a GEMM sums along `axis`, in whatever layout its back end chose."""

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
    """A quantised tensor, as `octavo.quantize` returns it: codes, and the scales that restore the values.

    It is a plain container, not a tensor subclass. A value is `code · scale / tensor_scale`.

    Args:
        codes: The elements' bit patterns, packed along the last axis. They are int8 for INT8, else uint8.
        scales: One scale for each block, or None for `scale="none"`.
        tensor_scale: NVFP4's second-level scale, or None.
        cast: The cast that made it.
        shape: The shape of the values.
        axis: The axis along which the blocks run.
    """

    codes: Tensor
    scales: Tensor | None
    tensor_scale: Tensor | None
    cast: Cast
    shape: tuple[int, ...]
    axis: int

    @property
    def parts(self) -> Parts:
        """The codes, the scales and the tensor scale."""
        return self.codes, self.scales, self.tensor_scale

    @property
    def device(self) -> torch.device:
        """The device of the codes."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and all scales take."""
        return sum(part.nbytes for part in self.parts if part is not None)

    def dequantize(self) -> Tensor:
        """Return the values that the codes stand for, in float32.

        Raises:
            OctavoError: If the codes or scales do not have the size, type or device that the cast needs.
        """
        # The ops are built on this module, so they are imported only now.
        return importlib.import_module("octavo.ops.quantize").dequantize(self)


@dataclass(frozen=True, eq=False)
class Dense:
    """An operand of floating-point values, which a GEMM sums along `axis`.

    The GEMM's result must still be multiplied by `scale`: one number, or one for each index of the other
    axis.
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
    wide_grads: list[Tensor] | None = None  # receives the weight's gradient in float32, in autograd's place

    @property
    def amaxes(self) -> tuple[Tensor, ...]:
        """All the vectors in which a cast records its amax."""
        return () if self.amax is None else (self.amax, *self.sibling_amaxes)

    @property
    def known_scales(self) -> Tensor | None:
        """The delayed scales to cast with. Merged layers take their least, which is 0 if any is unset."""
        return (
            None if self.scales is None else functools.reduce(torch.minimum, self.sibling_scales, self.scales)
        )


NO_STATE = CastState()


# The name of an attribute on a vector of delayed scales, with a bit for each slot that the host knows to be
# set. Reading the scales would wait for the GPU, so without the bit a cast must allow for an empty history.
FILLED_SLOTS = "_octavo_filled_slots"


class CastRequest(NamedTuple):
    """The operands to make from one read of a matrix: rowwise, columnwise or both."""

    specs: tuple[OperandSpec, ...]
    source_dtype: torch.dtype
    plain_dtype: torch.dtype  # what a spec without a cast is rounded to
    sums_dtype: torch.dtype | None = None  # asks for the column sums, which are a bias's gradient

    @property
    def requantizes(self) -> bool:
        """Whether an operand is cast from rounded values, which takes more than one kernel."""
        return any(spec.rounded_by for spec in self.specs)


CastResult = tuple[list[Operand], Tensor | None]  # an operand for each spec, and the column sums


Restorer = Callable[[Tensor, Tensor | None, Tensor | None], Operand]


class DelayedScales(NamedTuple):
    """One layer's delayed casts. Each has an entry in the three vectors, and a history, newest first."""

    slots: tuple[Slot, ...]
    scales: Tensor
    forward_amax: Tensor
    backward_amax: Tensor
    histories: tuple[Tensor, ...]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.scales, self.forward_amax, self.backward_amax, *self.histories


def sharing_groups(specs: Sequence[OperandSpec]) -> list[Sequence[OperandSpec]]:
    """Group a matrix's specs, of which a pass has at most two, so that one cast serves each group."""
    if len(specs) == 2 and specs[0].shares_codes_with(specs[1]):
        return [specs]
    return [[spec] for spec in specs]


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def hadamard_shape(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """Return the shape after a Hadamard transform, which pads `axis` and spreads values into the padding."""
    rows, cols = shape
    return (round_up(rows, HADAMARD_SIZE), cols) if axis == 0 else (rows, round_up(cols, HADAMARD_SIZE))


def block_extent(cast: Cast, shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """Return the rows and columns of a matrix that one block covers."""
    across, along = cast.block or (-1, -1)
    extents = (across, along) if axis == 1 else (along, across)
    rows, cols = (
        max(1, size if extent == -1 else min(extent, size))
        for extent, size in zip(extents, shape, strict=True)
    )
    return rows, cols


def scales_shape(cast: Cast, shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    if cast.block is None:
        return ()
    extents = cast.block if axis == 1 else cast.block[::-1]
    return tuple(
        1 if extent == -1 else ceil_div(size, extent) for extent, size in zip(extents, shape, strict=True)
    )


def codes_dtype(cast: Cast) -> torch.dtype:
    return torch.int8 if cast.element.is_integer else torch.uint8


def scales_dtype(cast: Cast) -> torch.dtype:
    return _SCALE_DTYPES.get(cast.scale, torch.float32)


def empty_scales(
    cast: Cast, shape: tuple[int, ...], axis: int, device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    """Allocate a matrix's `scales` and `tensor_scale`."""
    if cast.scale == "none":
        return None, None
    scales = torch.empty(scales_shape(cast, shape, axis), dtype=scales_dtype(cast), device=device)
    return scales, torch.empty((), dtype=torch.float32, device=device) if cast.scale == "e4m3" else None


def empty_codes(cast: Cast, shape: tuple[int, ...], device: torch.device) -> Tensor:
    rows, cols = shape
    return torch.empty((rows, cast.element.packed_bytes(cols)), dtype=codes_dtype(cast), device=device)


def rows_of(matrix: Quantized, start: int, stop: int) -> Quantized:
    """Return some rows of a matrix with rowwise blocks. A cut through a tile repeats its scale."""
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
    """Return the same matrix with each tile's scale repeated for each of its rows."""
    block, scales = matrix.cast.block, matrix.scales
    if block is None or scales is None or block[0] == 1:
        return matrix
    repeated = scales.view(torch.uint8).repeat_interleave(block[0], 0)[: matrix.shape[0]].view(scales.dtype)
    return replace(matrix, scales=repeated, cast=replace(matrix.cast, block=(1, block[1])))


def without_scales(matrix: Quantized) -> Quantized:
    """Return the matrix whose values are the codes themselves."""
    return replace(matrix, scales=None, tensor_scale=None, cast=_unscaled(matrix.cast.format))


@functools.cache
def _unscaled(element: str) -> Cast:
    return Cast(element, scale="none")
