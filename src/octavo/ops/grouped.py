"""The three GEMMs of a grouped linear layer, as two registered ops; `linear.py` says why they are opaque.

x is [rows, in] in consecutive groups, w is [groups, out, in] and g is [rows, out].
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.errors import TensorError
from octavo.core.plan import OperandPlan, OperandSpec, plan_for
from octavo.kernels import reference
from octavo.kernels.common.grouped import GroupedOperand, Groups, Task, padded_height
from octavo.kernels.common.operands import HADAMARD_SIZE, round_up
from octavo.kernels.runtime.backends import load_backend
from octavo.ops import grouped_gemm
from octavo.ops.casts import Casts, as_saved, as_source, count_backward, filled
from octavo.ops.library import register

_TILE_ROWS = 128


@dataclass(frozen=True)
class _GroupedPlan:
    plan: OperandPlan
    # No padding can restart a block that spans all rows. Such a spec only rounds; its cast here scales first.
    column_casts: dict[OperandSpec, Cast]
    row_multiple: int
    weight_multiple: int


@functools.cache
def _grouped_plan(recipe: str, backend: str) -> _GroupedPlan:
    plan, column_casts = plan_for(recipe), {}

    def only_rounding(spec: OperandSpec) -> Cast | None:
        spans_groups = spec.cast and spec.axis == 0 and spec.cast.block == (1, -1)
        return replace(spec.cast, block=None, scale="none") if spec.cast and spans_groups else spec.cast

    for names in (("g_for_input", "w_for_input"), ("g_for_weight", "x_for_weight")):
        pair = [getattr(plan, name) for name in names]
        product = replace(pair[0].product, lhs=only_rounding(pair[0]), rhs=only_rounding(pair[1]))
        for name, spec, cast in zip(names, pair, (product.lhs, product.rhs), strict=True):
            # A Hadamard transform comes before the scales, so the cast that rounds must not repeat it.
            rotate = product.rotate and cast == spec.cast
            derived = replace(spec, product=replace(product, rotate=rotate), cast=cast)
            plan = replace(plan, **{name: derived})
            if cast != spec.cast:
                column_casts[derived] = spec.cast
    original = plan_for(recipe)
    by_row = (original.x_forward, original.x_for_weight, original.g_for_input, original.g_for_weight)
    by_weight = (original.w_forward, original.w_for_input)
    return _GroupedPlan(plan, column_casts, _multiple(by_row, backend), _multiple(by_weight, backend))


def _multiple(specs: tuple[OperandSpec, ...], backend: str) -> int:
    heights = [abs(spec.cast.block[1 - spec.axis]) for spec in specs if spec.cast and spec.cast.block]
    heights += [HADAMARD_SIZE for spec in specs if spec.product.rotate and spec.axis == 0]
    # A GPU's tile must lie in one group. Random bits depend on the index, so there all back ends pad alike.
    if backend == "cuda" or any(spec.cast and spec.cast.stochastic for spec in specs):
        heights.append(_TILE_ROWS)
    return math.lcm(*heights)


class _Pass:
    def __init__(
        self, recipe: str, backend: str, dtype: torch.dtype, state: list[Any], sizes: Tensor, *shape: int
    ) -> None:
        """`shape` is rows, out features and in features."""
        self.grouped, self.original = _grouped_plan(recipe, backend), plan_for(recipe)
        self.plan, self.backend = self.grouped.plan, backend
        self.casts = Casts(self.plan, backend, dtype, *state)
        rows, self.out_features, self.in_features = shape
        self.groups = Groups(sizes.contiguous(), rows, self.grouped.row_multiple)
        self.pitch = round_up(self.out_features, self.grouped.weight_multiple)

    def cast_rows(self, x: Tensor, specs: tuple[OperandSpec, ...]) -> list[GroupedOperand]:
        """Only the last spec, that of the weight gradient, can have scales by column."""
        padded = grouped_gemm.pad_groups(self.backend, as_source(x), self.groups)
        by_column = [spec for spec in specs if spec in self.grouped.column_casts]
        ordinary, _ = self.casts.cast(padded, specs[: len(specs) - len(by_column)])
        rotate = self.original.x_for_weight.product.rotate
        return [GroupedOperand(operand) for operand in ordinary] + [
            self._cast_by_column(padded, self.groups, spec, rotate) for spec in by_column
        ]

    def cast_weight(self, w: Tensor, spec: OperandSpec) -> GroupedOperand:
        padding = self.pitch - self.out_features
        stacked = as_source(torch.nn.functional.pad(w, (0, 0, 0, padding)) if padding else w).flatten(0, 1)
        if spec not in self.grouped.column_casts:
            return GroupedOperand(self.casts.cast_weight(w, stacked, spec))
        sizes = torch.full_like(self.groups.sizes, self.pitch)
        groups = Groups(sizes, len(stacked), self.grouped.weight_multiple)
        return self._cast_by_column(stacked, groups, spec, self.original.w_for_input.product.rotate)

    def _cast_by_column(
        self, padded: Tensor, groups: Groups, spec: OperandSpec, rotate: bool
    ) -> GroupedOperand:
        source = reference.hadamard(padded, 0) if rotate else padded
        scaled, scales = grouped_gemm.scale_groups(
            self.backend, source, groups, self.grouped.column_casts[spec]
        )
        return GroupedOperand(self.casts.cast(scaled, (spec,))[0][0], scales)

    def restore(self, saved: list[Tensor]) -> GroupedOperand:
        spec = self.plan.x_for_weight
        if spec.cast is None:
            return self.cast_rows(saved[0], (spec,))[0]
        matrix = self.casts.restore(saved[:3], (self.groups.height, self.in_features), spec)
        return GroupedOperand(matrix, saved[3].contiguous() if spec in self.grouped.column_casts else None)

    def matmul(self, product: str, names: tuple[str, str], *rest: Any) -> Tensor:
        lhs, rhs, dtype = rest
        specs = (getattr(self.plan, names[0]), getattr(self.plan, names[1]))
        rotated = getattr(self.original, names[0]).product.rotate
        features = (self.out_features, self.in_features, self.pitch)
        task = Task(product, specs, rotated, self.groups, *features, self.casts.plain, dtype)
        return grouped_gemm.matmul(self.backend, task, lhs, rhs)


def grouped_forward(x: Tensor, w: Tensor, sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """y and, with `keep`, x's codes, scales, tensor scale and scales by column, for the weight gradient."""
    *state, recipe, backend, dtype, keep = rest
    if sizes.is_cpu:
        require_sizes(sizes.tolist(), len(x))
    run = _Pass(recipe, backend, dtype, state, sizes, len(x), *w.shape[1:])
    plan = run.plan
    x_cast = run.cast_rows(x, (plan.x_forward, plan.x_for_weight) if keep else (plan.x_forward,))
    y = run.matmul(
        "forward", ("x_forward", "w_forward"), x_cast[0], run.cast_weight(w, plan.w_forward), dtype
    )
    parts, by_column = (x_cast[1].matrix.parts, x_cast[1].scales) if keep else (None, None)
    return y, *as_saved(parts, x), *filled([by_column], x)


def grouped_backward(
    g: Tensor, w: Tensor | None, saved: list[Tensor], sizes: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """The gradient of x if `w` is given, and of w if `saved` holds x or its codes."""
    *state, recipe, backend, in_features, x_dtype, w_dtype, training = rest
    run = _Pass(recipe, backend, g.dtype, state, sizes, *g.shape, in_features)
    plan = run.plan
    g_cast = run.cast_rows(g, (plan.g_for_input,) * (w is not None) + (plan.g_for_weight,) * bool(saved))
    grad_x = grad_w = None
    if w is not None:
        w_cast = run.cast_weight(w, plan.w_for_input)
        grad_x = run.matmul("grad_input", ("g_for_input", "w_for_input"), g_cast[0], w_cast, x_dtype)
    if saved:
        x_cast = run.restore(saved)
        grad_w = run.matmul("grad_weight", ("g_for_weight", "x_for_weight"), g_cast[-1], x_cast, w_dtype)
    if training:
        count_backward(run.casts.state)
    return filled((grad_x, grad_w), g)


def require_sizes(sizes: list[int], rows: int) -> None:
    if sum(sizes) != rows or min(sizes) < 0:
        raise TensorError(
            f"The group sizes add up to {sum(sizes)} and the least is {min(sizes)}, but the input has {rows} "
            "rows; give each group's number of rows, not its offset."
        )


def _forward_shapes(x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, recipe, backend, dtype, keep = rest
    grouped = _grouped_plan(recipe, backend)
    spec, shape = (
        grouped.plan.x_for_weight,
        (padded_height(x.shape[0], w.shape[0], grouped.row_multiple), x.shape[1]),
    )
    parts = load_backend(backend).empty_saved(shape, spec, x.device) if keep else (None,) * 3
    by_column = keep and spec in grouped.column_casts
    scales = x.new_empty((w.shape[0], x.shape[1]), dtype=torch.float32) if by_column else None
    return x.new_empty((x.shape[0], w.shape[1]), dtype=dtype), *filled((*parts, scales), x)


def _backward_shapes(
    g: Tensor, w: Tensor | None, saved: list[Tensor], sizes: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    *_, in_features, x_dtype, w_dtype, _ = rest
    grad_x = None if w is None else g.new_empty((g.shape[0], in_features), dtype=x_dtype)
    grad_w = g.new_empty((sizes.shape[0], g.shape[1], in_features), dtype=w_dtype) if saved else None
    return filled((grad_x, grad_w), g)


forward = register(
    "grouped_forward_v2",
    "(Tensor x, Tensor w, Tensor sizes, Tensor? scales, Tensor? amax, Tensor? rng,"
    " str recipe, str backend, ScalarType dtype, bool keep) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    grouped_forward,
    _forward_shapes,
)
backward = register(
    "grouped_backward_v2",
    "(Tensor g, Tensor? w, Tensor[] saved, Tensor sizes, Tensor? scales, Tensor(a!)? amax,"
    " Tensor(b!)? rng, str recipe, str backend, SymInt in_features, ScalarType x_dtype,"
    " ScalarType w_dtype, bool training) -> (Tensor, Tensor)",
    grouped_backward,
    _backward_shapes,
)
