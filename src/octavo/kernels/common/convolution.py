"""A convolution's geometry, and the matrices that its tensors are cast as.

x is [pixels, in channels], g is [pixels, out channels] and w is [taps · out channels, a group's in channels].
Each is cast as a linear layer's would be, and the GEMMs then convolve the rounded values.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec

Shape = tuple[int, int, int, int]
OPERANDS = {"forward": ("x", "w"), "grad_input": ("g", "w"), "grad_weight": ("g", "x")}
RESULTS = {"forward": "g", "grad_input": "x", "grad_weight": "w"}  # y has the shape of g


class Window(NamedTuple):
    """A 2-D convolution's window. Each field is (height, width), and padding is zeros at both ends."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @property
    def taps(self) -> int:
        """The number of positions in the window."""
        return math.prod(self.size)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        down, across = (
            (extent + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for extent, size, stride, padding, dilation in zip((height, width), *self, strict=True)
        )
        return down, across


class Geometry(NamedTuple):
    """The shapes of a convolution's input x, weight w and output gradient g, all NCHW."""

    x: Shape
    out_channels: int
    groups: int
    window: Window

    @property
    def w(self) -> Shape:
        return self.out_channels, self.x[1] // self.groups, *self.window.size

    @property
    def g(self) -> Shape:
        return self.x[0], self.out_channels, *self.window.output_size(*self.x[2:])

    def matrix_shape(self, name: str) -> tuple[int, int]:
        count, channels, height, width = getattr(self, name)
        return count * height * width, channels

    def from_matrix(self, name: str, matrix: Tensor) -> Tensor:
        """View a matrix as the tensor "x", "w" or "g". For x and g it may hold any number of samples."""
        count, _, height, width = getattr(self, name)
        if name == "w":
            return matrix.unflatten(0, (height, width, count)).permute(2, 3, 0, 1)
        return matrix.unflatten(0, (-1, height, width)).permute(0, 3, 1, 2)


def pixel_matrix(x: Tensor) -> Tensor:
    """Return an NCHW tensor as [pixels, channels]."""
    return x.permute(0, 2, 3, 1).contiguous().flatten(0, 2)


def tap_matrix(w: Tensor) -> Tensor:
    """Return a weight as [taps · out channels, a group's in channels]."""
    return w.permute(2, 3, 0, 1).contiguous().flatten(0, 2)


def empty_result(shape: Shape, dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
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
