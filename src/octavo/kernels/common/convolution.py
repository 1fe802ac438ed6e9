"""A convolution's geometry, and the matrices that its tensors are cast as.

x is [pixels, in channels], g is [pixels, out channels] and w is [taps · out channels, a group's in channels].
Each is cast as a linear layer's would be, and the GEMMs then convolve the rounded values. This holds for
a transposed convolution too, so its blocks also run along the axes that its GEMMs sum over.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec

Shape = tuple[int, ...]
OPERANDS = {"forward": ("x", "w"), "grad_input": ("g", "w"), "grad_weight": ("g", "x")}
RESULTS = {"forward": "g", "grad_input": "x", "grad_weight": "w"}  # y has the shape of g


class Window(NamedTuple):
    """A convolution's window. Each field is ([depth,] height, width), and padding is zeros at both ends."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        """The number of positions in the window."""
        return math.prod(self.size)

    def output_size(self, extents: Sequence[int], output_padding: Sequence[int] = ()) -> list[int]:
        """Return the output's extents. With `output_padding`, they are those of a transposed convolution."""
        sizes = []
        for axis, extent in enumerate(extents):
            lost = self.dilation[axis] * (self.size[axis] - 1) - 2 * self.padding[axis]
            if output_padding:
                sizes.append((extent - 1) * self.stride[axis] + lost + output_padding[axis] + 1)
            else:
                sizes.append((extent - lost - 1) // self.stride[axis] + 1)
        return sizes


class Geometry(NamedTuple):
    """The shapes of a convolution's input x, weight w and output gradient g, as PyTorch has them."""

    x: Shape
    out_channels: int
    groups: int
    window: Window
    output_padding: Shape = ()  # one for each axis of a transposed convolution, and empty for any other

    @property
    def transposed(self) -> bool:
        return len(self.output_padding) > 0

    @property
    def w(self) -> Shape:
        whole, split = (self.x[1], self.out_channels) if self.transposed else (self.out_channels, self.x[1])
        return whole, split // self.groups, *self.window.size

    @property
    def g(self) -> Shape:
        return self.x[0], self.out_channels, *self.window.output_size(self.x[2:], self.output_padding)

    def matrix_shape(self, name: str) -> tuple[int, int]:
        if name == "w":
            return self.window.taps * self.out_channels, self.x[1] // self.groups
        count, channels, *extents = getattr(self, name)
        return count * math.prod(extents), channels

    def from_matrix(self, name: str, matrix: Tensor) -> Tensor:
        """Return a matrix as the tensor "x", "w" or "g". For x and g it may hold any number of samples."""
        if name != "w":
            return matrix.unflatten(0, (-1, *getattr(self, name)[2:])).movedim(-1, 1)
        w = matrix.unflatten(0, (*self.window.size, -1)).movedim((-2, -1), (0, 1))
        return self._channels_swapped(w) if self.transposed else w

    def tap_matrix(self, w: Tensor) -> Tensor:
        """Return a weight as [taps · out channels, a group's in channels]."""
        w = self._channels_swapped(w) if self.transposed else w
        return w.movedim((0, 1), (-2, -1)).contiguous().flatten(0, -2)

    def _channels_swapped(self, w: Tensor) -> Tensor:
        """Turn a transposed weight, [in, a group's out, ...], into [out, a group's in, ...] or back."""
        return w.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)


def pixel_matrix(x: Tensor) -> Tensor:
    """Return [samples, channels, ...] as [pixels, channels]."""
    return x.movedim(1, -1).contiguous().flatten(0, -2)


def channels_last_format(shape: Sequence[int]) -> torch.memory_format:
    return torch.channels_last if len(shape) == 4 else torch.channels_last_3d


def empty_result(shape: Shape, dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    layout = channels_last_format(shape) if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)


class ConvolutionGemm(NamedTuple):
    """One of a convolution's three GEMMs. `plain` is the type of unquantised operands."""

    role: str  # "forward", "grad_input" or "grad_weight"
    specs: tuple[OperandSpec, OperandSpec]
    geometry: Geometry
    plain: torch.dtype
    dtype: torch.dtype
    channels_last: bool

    def empty_result(self, device: torch.device) -> Tensor:
        shape = getattr(self.geometry, RESULTS[self.role])
        return empty_result(shape, self.dtype, device, self.channels_last)
