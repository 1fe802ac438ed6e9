"""The three GEMMs of a 2-D or 3-D convolution, transposed or not, as two registered ops.

`linear.py` says why each pass is one op.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandPlan, OperandSpec, plan_for
from octavo.kernels.common.convolution import (
    OPERANDS,
    ConvolutionGemm,
    Geometry,
    Window,
    empty_result,
    pixel_matrix,
)
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand
from octavo.kernels.reference import convolution as definition
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import kernels_of, load_backend, op_module
from octavo.kernels.runtime.registry import Entry, Kernel
from octavo.ops import casts, self_check
from octavo.ops.casts import cast_state, empty_as_none, none_as_empty
from octavo.ops.library import Arguments, register
from octavo.ops.quantize import cast_matrix
from octavo.ops.weight_cache import is_reusable, reused


def convolution_backend(name: str) -> Any:
    """Return the back end's convolution module, which has `adapted` and `describe`."""
    return op_module(name, "convolution")


def convolve(backend: str, gemm: ConvolutionGemm, lhs: Operand, rhs: Operand, bias: Tensor | None) -> Tensor:
    """Run one GEMM with the registry's kernel for it."""
    device, geometry = lhs.device, gemm.geometry
    if 0 in geometry.x or 0 in geometry.g:
        zeros = gemm.empty_result(device).zero_()
        return zeros if bias is None else zeros.add_(bias.view(-1, *[1] * (zeros.ndim - 2)))
    channels = tuple(
        [_check_channels(count // geometry.groups) for count in (geometry.x[1], geometry.out_channels)]
    )
    bias_dtype = None if bias is None else bias.dtype
    subject = (
        gemm.role,
        geometry.window,
        channels,
        *gemm[3:],
        bias_dtype,
        *["transposed"] * geometry.transposed,
    )

    def describe() -> Entry:
        fallback = functools.partial(definition.convolve, load_backend(backend).values)
        sample = gemm._replace(geometry=_check_geometry(geometry, *channels))
        check = functools.partial(_check, backend, sample, bias_dtype, device)
        fast = ", fast" * gemm.specs[0].product.fast_accumulate
        variant = f"{backend}, {subject}, {gemm.specs[0]} by {gemm.specs[1]}{fast}"
        kernels = kernels_of(backend, "convolution", gemm, device)
        return Entry("convolution", variant, device, kernels, fallback, check)

    return registry.run((convolve, backend, gemm.specs, subject, device), describe, gemm, lhs, rhs, bias)


def _check_channels(count: int) -> int:
    """Return a small number of channels that takes the same path through a kernel as `count`."""
    return count if count <= 32 else 64 + math.gcd(count, 16)


def _check_geometry(geometry: Geometry, in_channels: int, out_channels: int) -> Geometry:
    window, groups = geometry.window, min(geometry.groups, 2)
    extents = [
        extra + 2 * padding // stride + 1
        if geometry.transposed
        else dilation * (size - 1) + stride * extra + 2
        for size, stride, padding, dilation, extra in zip(
            *window, (1, 3, 5)[-len(window.size) :], strict=True
        )
    ]
    x = (3, groups * in_channels, *extents)
    return geometry._replace(x=x, out_channels=groups * out_channels, groups=groups)


def _check(
    backend: str, gemm: ConvolutionGemm, bias_dtype: torch.dtype | None, device: torch.device, kernel: Kernel
) -> None:
    ops, operands = load_backend(backend), []
    for name, spec in zip(OPERANDS[gemm.role], gemm.specs, strict=True):
        rows, cols = gemm.geometry.matrix_shape(name)
        # A self-check's first 32 columns start with zeros, which could be all of a small weight.
        matrix = self_check.check_matrix(rows, cols + 32, torch.float32, device, spread=1)[
            :, 32:
        ].contiguous()
        request = CastRequest((spec,), torch.float32, gemm.plain)
        operands += ops.reference_cast(matrix, request, self_check.check_state(0.0, device))[0]
    bias = None
    if bias_dtype is not None:
        bias = self_check.check_matrix(33, gemm.geometry.out_channels, bias_dtype, device)[-1].clone()
    a, b = (tensor.cpu() for tensor in definition.rounded_tensors(ops.values, gemm, *operands))
    addend = None if bias is None else bias.cpu()
    expected = definition.float32_convolution(gemm, a, b, addend)
    size = definition.float32_convolution(gemm, a.abs(), b.abs(), None if addend is None else addend.abs())
    # Tensor cores add 8-bit GEMMs with about 14 bits.
    allowed = size * 2**-9 + expected.abs() * torch.finfo(gemm.dtype).eps + torch.finfo(gemm.dtype).tiny
    self_check.require_close("sums", kernel(gemm, *operands, bias).cpu().float(), expected, allowed)


def _geometry(x_shape: Any, out_channels: int, options: Sequence[int]) -> Geometry:
    """Read `options`: the window's size, stride, padding and dilation, one number an axis, then the groups.

    A transposed convolution's output padding follows.
    """
    axes = len(x_shape) - 2
    window = Window(*[tuple(options[field * axes : (field + 1) * axes]) for field in range(4)])
    return Geometry(tuple(x_shape), out_channels, options[4 * axes], window, tuple(options[4 * axes + 1 :]))


def _forward_geometry(x: Tensor, w: Tensor, options: Sequence[int]) -> Geometry:
    geometry = _geometry(x.shape, w.shape[0], options)
    return geometry._replace(out_channels=w.shape[1] * geometry.groups) if geometry.transposed else geometry


@dataclass
class _Pass:
    """The casts and GEMMs of one pass of one layer. The back end may adapt the operand specs."""

    plan: OperandPlan
    backend: str
    dtype: torch.dtype
    state: CastState
    geometry: Geometry
    channels_last: bool
    device: torch.device

    @property
    def _plain(self) -> torch.dtype:
        return self.plan.dtype or casts.source_dtype(self.dtype)

    def _adapted(self, *specs: OperandSpec) -> Any:
        return tuple([convolution_backend(self.backend).adapted(spec, self.device) for spec in specs])

    def cast(self, x: Tensor, specs: tuple[OperandSpec, ...], sums: torch.dtype | None = None) -> CastResult:
        # Only the CPU has a quicker way to the matrix than PyTorch's copy.
        matrix = casts.as_source(getattr(convolution_backend(self.backend), "pixel_matrix", pixel_matrix)(x))
        request = CastRequest(self._adapted(*specs), matrix.dtype, self._plain, sums)
        return cast_matrix(self.backend, matrix, request, self.state)

    def cast_weight(self, w: Tensor, spec: OperandSpec) -> Operand:
        matrix = casts.as_source(self.geometry.tap_matrix(w))
        request = CastRequest(self._adapted(spec), matrix.dtype, self._plain)
        cast = functools.partial(cast_matrix, self.backend, matrix, request, self.state)
        # A transposed convolution may share its weight with an ordinary one, and casts another matrix of it.
        purpose = self.backend, request, self.geometry.transposed, matrix.shape
        operands, _ = reused(purpose, (w,), self.state, cast) if is_reusable(request) else cast()
        return operands[0]

    def restore(self, saved: list[Tensor], spec: OperandSpec) -> Operand:
        if spec.cast is None:
            return self.cast(saved[0], (spec,))[0][0]
        shape, (spec,) = self.geometry.matrix_shape("x"), self._adapted(spec)
        restore = load_backend(self.backend).restorer(shape, spec, self._plain, self.device)
        return restore(*casts.made_contiguous(empty_as_none(saved)))

    def convolve(
        self,
        role: str,
        operands: tuple[Operand, Operand],
        specs: tuple[OperandSpec, OperandSpec],
        dtype: torch.dtype,
        bias: Tensor | None = None,
    ) -> Tensor:
        channels_last = self.channels_last and role != "grad_weight"
        gemm = ConvolutionGemm(role, self._adapted(*specs), self.geometry, self._plain, dtype, channels_last)
        return convolve(self.backend, gemm, *operands, bias)


def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str,
    backend: str,
    options: list[int],
    channels_last: bool,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return y and, with `keep`, the codes, scales and tensor scale of x for the weight gradient."""
    plan, geometry = plan_for(recipe), _forward_geometry(x, w, options)
    run = _Pass(plan, backend, dtype, cast_state(scales, amax, rng), geometry, channels_last, x.device)
    x_cast, _ = run.cast(x, (plan.x_forward, plan.x_for_weight) if keep else (plan.x_forward,))
    operands = (x_cast[0], run.cast_weight(w, plan.w_forward))
    y = run.convolve("forward", operands, (plan.x_forward, plan.w_forward), dtype, bias)
    return none_as_empty((y, *(casts.flat_parts(x_cast[1].parts) if keep else (None,) * 3)), x)


def _backward(
    g: Tensor,
    w: Tensor | None,
    saved: list[Tensor],
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str,
    backend: str,
    options: list[int],
    channels_last: bool,
    x_shape: list[int],
    x_dtype: torch.dtype,
    w_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, w and the bias.

    Each is computed only if `w`, `saved` (x or its codes) or `bias_dtype` is given, in that order.
    """
    plan, geometry = plan_for(recipe), _geometry(x_shape, g.shape[1], options)
    run = _Pass(plan, backend, g.dtype, cast_state(scales, amax, rng), geometry, channels_last, g.device)
    g_specs = (plan.g_for_input,) * (w is not None) + (plan.g_for_weight,) * bool(saved)
    g_cast, grad_bias = run.cast(g, g_specs, sums=bias_dtype)
    grad_x = grad_w = None
    if saved:  # first, so that its operand is gone before the input's gradient is allocated
        operands = (g_cast.pop(), run.restore(saved, plan.x_for_weight))
        grad_w = run.convolve("grad_weight", operands, (plan.g_for_weight, plan.x_for_weight), w_dtype)
    if w is not None:
        operands = (g_cast.pop(), run.cast_weight(w, plan.w_for_input))
        grad_x = run.convolve("grad_input", operands, (plan.g_for_input, plan.w_for_input), x_dtype)
    if training:
        casts.count_backward(run.state)
    return none_as_empty((grad_x, grad_w, grad_bias), g)


def _forward_shapes(op: Arguments) -> Any:
    x, parts = op.x, None
    geometry = _forward_geometry(x, op.w, op.options)
    if op.keep:
        spec = convolution_backend(op.backend).adapted(plan_for(op.recipe).x_for_weight, x.device)
        parts = load_backend(op.backend).empty_saved(geometry.matrix_shape("x"), spec, x.device)
    return empty_result(geometry.g, op.dtype, x.device, op.channels_last), *none_as_empty(
        parts or (None,) * 3, x
    )


def _backward_shapes(op: Arguments) -> Any:
    g, geometry = op.g, _geometry(op.x_shape, op.g.shape[1], op.options)
    grad_x = None if op.w is None else empty_result(geometry.x, op.x_dtype, g.device, op.channels_last)
    grad_w = g.new_empty(geometry.w, dtype=op.w_dtype) if op.saved else None
    return none_as_empty((grad_x, grad_w, op.bias_dtype and g.new_empty(g.shape[1], dtype=op.bias_dtype)), g)


forward = register("convolution_forward_v3", _forward, _forward_shapes, ("amax",))
backward = register("convolution_backward_v3", _backward, _backward_shapes, ("amax", "rng"))
