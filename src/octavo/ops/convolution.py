"""The three GEMMs of a 2-D convolution, as two registered ops; `linear.py` says why they are opaque."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.operand_plan import OperandSpec, plan_for
from octavo.kernels.common.convolution import Geometry, Task, Window, empty_result, pixel_matrix, tap_matrix
from octavo.kernels.common.operands import CastResult, Operand
from octavo.kernels.runtime.backends import load_backend
from octavo.ops.casts import Casts, as_saved, as_source, count_backward, filled
from octavo.ops.convolution_gemm import convolution_backend, convolve
from octavo.ops.library import register


def _geometry(x_shape: Any, out_channels: int, options: Sequence[int]) -> Geometry:
    window = Window(*[(options[index], options[index + 1]) for index in (0, 2, 4, 6)])
    return Geometry(tuple(x_shape), out_channels, options[8], window)


class _Pass:
    """The ops, bound to one pass of one layer. The back end may adapt the operand specs."""

    def __init__(self, casts: Casts, geometry: Geometry, channels_last: bool, device: torch.device) -> None:
        self.casts, self.geometry, self.channels_last, self.device = casts, geometry, channels_last, device

    def _adapted(self, *specs: OperandSpec) -> Any:
        return tuple([convolution_backend(self.casts.backend).adapted(spec, self.device) for spec in specs])

    def cast(self, x: Tensor, specs: tuple[OperandSpec, ...], sums: torch.dtype | None = None) -> CastResult:
        # Only the CPU has a quicker way to it than PyTorch's copy.
        as_matrix = getattr(convolution_backend(self.casts.backend), "pixel_matrix", pixel_matrix)
        return self.casts.cast(as_source(as_matrix(x)), self._adapted(*specs), sums)

    def cast_weight(self, w: Tensor, spec: OperandSpec) -> Operand:
        return self.casts.cast_weight(w, as_source(tap_matrix(w)), *self._adapted(spec))

    def restore(self, saved: list[Tensor], spec: OperandSpec) -> Operand:
        if spec.cast is None:
            return self.cast(saved[0], (spec,))[0][0]
        return self.casts.restore(saved, self.geometry.matrix_shape("x"), *self._adapted(spec))

    def convolve(
        self,
        product: str,
        operands: tuple[Operand, Operand],
        specs: tuple[OperandSpec, OperandSpec],
        dtype: torch.dtype,
        bias: Tensor | None = None,
    ) -> Tensor:
        channels_last = self.channels_last and product != "grad_weight"
        task = Task(product, self._adapted(*specs), self.geometry, self.casts.plain, dtype, channels_last)
        return convolve(self.casts.backend, task, *operands, bias)


def convolution_forward(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """y and, with `keep`, the codes, scales and tensor scale of x for the weight gradient."""
    *state, recipe, backend, options, channels_last, dtype, keep = rest
    plan = plan_for(recipe)
    run = _Pass(
        Casts(plan, backend, dtype, *state), _geometry(x.shape, len(w), options), channels_last, x.device
    )
    x_cast, _ = run.cast(x, (plan.x_forward, plan.x_for_weight) if keep else (plan.x_forward,))
    operands = (x_cast[0], run.cast_weight(w, plan.w_forward))
    y = run.convolve("forward", operands, (plan.x_forward, plan.w_forward), dtype, bias)
    return y, *as_saved(x_cast[1].parts if keep else None, x)


def convolution_backward(g: Tensor, w: Tensor | None, saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    """The gradients of x if `w` is given, of w if `saved` holds x or its codes, and of a typed bias."""
    *state, recipe, backend, options, channels_last, x_shape, x_dtype, w_dtype, bias_dtype, training = rest
    plan = plan_for(recipe)
    geometry = _geometry(x_shape, g.shape[1], options)
    run = _Pass(Casts(plan, backend, g.dtype, *state), geometry, channels_last, g.device)
    g_specs = (plan.g_for_input,) * (w is not None) + (plan.g_for_weight,) * bool(saved)
    g_cast, grad_bias = run.cast(g, g_specs, sums=bias_dtype)
    grad_x = grad_w = None
    if saved:  # first, so that its operand is gone before the input's gradient takes room
        operands = (g_cast.pop(), run.restore(saved, plan.x_for_weight))
        grad_w = run.convolve("grad_weight", operands, (plan.g_for_weight, plan.x_for_weight), w_dtype)
    if w is not None:
        operands = (g_cast.pop(), run.cast_weight(w, plan.w_for_input))
        grad_x = run.convolve("grad_input", operands, (plan.g_for_input, plan.w_for_input), x_dtype)
    if training:
        count_backward(run.casts.state)
    return filled((grad_x, grad_w, grad_bias), g)


def _forward_shapes(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, recipe, backend, options, channels_last, dtype, keep = rest
    geometry, parts = _geometry(x.shape, w.shape[0], options), None
    if keep:
        spec = convolution_backend(backend).adapted(plan_for(recipe).x_for_weight, x.device)
        parts = load_backend(backend).empty_saved(geometry.matrix_shape("x"), spec, x.device)
    return empty_result(geometry.g, dtype, x.device, channels_last), *filled(parts or (None,) * 3, x)


def _backward_shapes(g: Tensor, w: Tensor | None, saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    *_, options, channels_last, x_shape, x_dtype, w_dtype, bias_dtype, _ = rest
    geometry = _geometry(x_shape, g.shape[1], options)
    grad_x = None if w is None else empty_result(geometry.x, x_dtype, g.device, channels_last)
    grad_w = g.new_empty(geometry.w, dtype=w_dtype) if saved else None
    grad_bias = None if bias_dtype is None else g.new_empty(g.shape[1], dtype=bias_dtype)
    return filled((grad_x, grad_w, grad_bias), g)


# `options` is the window's size, stride, padding and dilation, two numbers each, and then the groups.
forward = register(
    "convolution_forward_v2",
    "(Tensor x, Tensor w, Tensor? bias, Tensor? scales, Tensor? amax, Tensor? rng,"
    " str recipe, str backend, int[] options, bool channels_last, ScalarType dtype, bool keep)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    convolution_forward,
    _forward_shapes,
)
backward = register(
    "convolution_backward_v2",
    "(Tensor g, Tensor? w, Tensor[] saved, Tensor? scales, Tensor(a!)? amax,"
    " Tensor(b!)? rng, str recipe, str backend, int[] options, bool channels_last, SymInt[] x_shape,"
    " ScalarType x_dtype, ScalarType w_dtype, ScalarType? bias_dtype, bool training)"
    " -> (Tensor, Tensor, Tensor)",
    convolution_backward,
    _backward_shapes,
)
