"""The three GEMMs of a grouped linear layer, as two registered ops. `linear.py` says why each pass is one op.

x is [rows, in] in consecutive groups, w is [groups, out, in] and g is [rows, out]. A pass pads each group,
casts the padded matrix as a whole, and runs one GEMM for all groups. Each `plan_*` function takes one call's
arguments, and its result serves all calls with the same shapes and types.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.errors import TensorError
from octavo.core.operand_plan import OperandPlan, OperandSpec, plan_for
from octavo.kernels import reference
from octavo.kernels.common.grouped import GroupedGemm, GroupedOperand, Groups, padded_height
from octavo.kernels.common.operands import HADAMARD_SIZE, CastRequest, CastState, round_up
from octavo.kernels.reference import grouped as definition
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import kernels_of, load_backend
from octavo.kernels.runtime.registry import Entry, Kernel
from octavo.ops import casts, self_check
from octavo.ops.casts import cast_state, empty_as_none, none_as_empty
from octavo.ops.library import Arguments, register
from octavo.ops.quantize import plan_cast
from octavo.ops.weight_cache import is_reusable, is_reusing, reused

_CHECK_SIZES = (130, 0, 7)


def _planned(key: Hashable, describe: Callable[[], Entry], *arguments: Any) -> Kernel:
    kernel: Any = registry.lookup(key, describe)
    return kernel.plan(*arguments) if hasattr(kernel, "plan") else kernel


def plan_padding(backend: str, x: Tensor, groups: Groups) -> Kernel:
    if groups.multiple == 1:
        return lambda x, _: x
    if x.numel() == 0:
        return lambda x, groups: x.new_zeros((groups.height, x.shape[1]))
    subject = (x.dtype, groups.multiple, _check_width(x.shape[1]))

    def describe() -> Entry:
        check = functools.partial(_check_pad, *subject, x.device)
        kernels = kernels_of(backend, "grouped", "pad")
        variant = f"{backend}, {subject}"
        return Entry("pad groups", variant, x.device, kernels, definition.pad_groups, check, same_bits=True)

    return _planned((plan_padding, backend, subject, x.device), describe, x, groups)


def plan_scaling(backend: str, padded: Tensor, groups: Groups, cast: Cast) -> Kernel:
    if padded.numel() == 0:
        shape = len(groups.sizes), padded.shape[1]
        return lambda padded, *_: (padded.float(), padded.new_ones(shape, dtype=torch.float32))
    device, subject = padded.device, (padded.dtype, groups.multiple, _check_width(padded.shape[1]))

    def describe() -> Entry:
        check = functools.partial(_check_scale, *subject, cast, device)
        kernels, variant = kernels_of(backend, "grouped", "scale", cast), f"{backend}, {subject}, {cast}"
        return Entry("scale groups", variant, device, kernels, definition.scale_groups, check, same_bits=True)

    return _planned((plan_scaling, backend, subject, cast, device), describe, padded, groups, cast)


def plan_matmul(backend: str, gemm: GroupedGemm, lhs: GroupedOperand, rhs: GroupedOperand) -> Kernel:
    device = lhs.matrix.device
    if 0 in (gemm.groups.rows, gemm.out_features, gemm.in_features):
        return lambda gemm, *_: torch.zeros(gemm.result_shape, dtype=gemm.dtype, device=device)
    widths = (_check_width(gemm.out_features), _check_width(gemm.in_features))
    scaled = (lhs.scales is not None, rhs.scales is not None)
    subject = (gemm.role, gemm.hadamard, gemm.plain, gemm.dtype, gemm.groups.multiple, widths, scaled)

    def describe() -> Entry:
        fallback = functools.partial(definition.matmul, load_backend(backend).values)
        check = functools.partial(_check_matmul, backend, gemm, widths, scaled, device)
        fast = ", fast" * gemm.specs[0].product.fast_accumulate
        variant = f"{backend}, {subject}, {gemm.specs[0]} by {gemm.specs[1]}{fast}"
        kernels = kernels_of(backend, "grouped", "matmul", gemm, device)
        return Entry("grouped GEMM", variant, device, kernels, fallback, check)

    return _planned((plan_matmul, backend, gemm.specs, subject, device), describe, gemm, lhs, rhs)


def _check_width(width: int) -> int:
    return self_check.check_width(math.gcd(width, 16))


def _check_groups(multiple: int, device: torch.device) -> Groups:
    return Groups(torch.tensor(_CHECK_SIZES, device=device), sum(_CHECK_SIZES), multiple)


def _check_pad(dtype: torch.dtype, multiple: int, cols: int, device: torch.device, kernel: Kernel) -> None:
    groups = _check_groups(multiple, device)
    x = self_check.check_matrix(groups.rows, cols, dtype, device)
    expected = definition.pad_groups(x, groups)
    self_check.require_close("values", kernel(x, groups), expected, torch.zeros_like(expected))


def _check_scale(
    dtype: torch.dtype, multiple: int, cols: int, cast: Cast, device: torch.device, kernel: Kernel
) -> None:
    groups = _check_groups(multiple, device)
    x = self_check.check_matrix(groups.rows, cols, dtype, device)
    x[40, 70], x[-1, -1], x[:, 3] = math.nan, -math.inf, 0
    arguments = (definition.pad_groups(x, groups), groups, cast)
    for actual, expected in zip(kernel(*arguments), definition.scale_groups(*arguments), strict=True):
        self_check.require_close("scaled values or scales", actual, expected, torch.zeros_like(expected))


def _check_matmul(
    backend: str,
    gemm: GroupedGemm,
    widths: tuple[int, int],
    scaled: tuple[bool, bool],
    device: torch.device,
    kernel: Kernel,
) -> None:
    ops, (outs, ins), groups = load_backend(backend), widths, _check_groups(gemm.groups.multiple, device)
    count, pitch = len(_CHECK_SIZES), round_up(outs, 128)
    gemm = gemm._replace(groups=groups, out_features=outs, in_features=ins, pitch=pitch)

    def matrix(rows: int, cols: int) -> Tensor:
        return self_check.check_matrix(rows, cols, torch.float32, device, spread=1)

    x, g = (definition.pad_groups(matrix(groups.rows, cols), groups) for cols in (ins, outs))
    w = torch.nn.functional.pad(matrix(count * outs, ins).view(count, outs, ins), (0, 0, 0, pitch - outs))
    sources = {"forward": (x, w.flatten(0, 1)), "grad_input": (g, w.flatten(0, 1)), "grad_weight": (g, x)}
    operands = []
    for source, spec, has_scales in zip(sources[gemm.role], gemm.specs, scaled, strict=True):
        request = CastRequest((spec,), torch.float32, gemm.plain)
        (operand,), _ = ops.reference_cast(source, request, self_check.check_state(0.0, device))
        scales = matrix(35, source.shape[1])[-count:].abs() if has_scales else None
        operands.append(GroupedOperand(operand, scales))
    exact = gemm._replace(dtype=torch.float32)
    expected = definition.matmul(ops.values, exact, *operands)
    size = definition.matmul(lambda operand: ops.values(operand).abs(), exact, *operands)
    # Tensor cores add 8-bit GEMMs with about 14 bits.
    allowed = size * 2**-9 + expected.abs() * torch.finfo(gemm.dtype).eps
    self_check.require_close("sums", kernel(gemm, *operands).float(), expected, allowed)


_TILE_ROWS = 128


@dataclass(frozen=True)
class _GroupedRecipe:
    """A recipe's operand plan as a grouped layer runs it, and the multiples that it pads to."""

    plan: OperandPlan
    # Padding cannot restart a block that spans a whole column. So such an operand is scaled group by group,
    # under the cast given here, and its spec only rounds.
    column_casts: dict[OperandSpec, Cast]
    row_multiple: int
    weight_multiple: int


@functools.cache
def _grouped_recipe(recipe: str, backend: str) -> _GroupedRecipe:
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
    return _GroupedRecipe(plan, column_casts, _multiple(by_row, backend), _multiple(by_weight, backend))


def _multiple(specs: tuple[OperandSpec, ...], backend: str) -> int:
    """Return the number of rows that each group must be padded to a multiple of."""
    heights = [abs(spec.cast.block[1 - spec.axis]) for spec in specs if spec.cast and spec.cast.block]
    heights += [HADAMARD_SIZE for spec in specs if spec.product.rotate and spec.axis == 0]
    # A GPU's tile must lie in one group. Random bits depend on the index, so there all back ends pad alike.
    if backend == "cuda" or any(spec.cast and spec.cast.stochastic for spec in specs):
        heights.append(_TILE_ROWS)
    return math.lcm(*heights)


class _LayerProblem(NamedTuple):
    recipe: str
    backend: str
    device: torch.device
    rows: int
    groups: int
    out_features: int
    in_features: int
    dtype: torch.dtype  # of y and g


class _Lazy:
    """An op that is planned from the arguments of its first call."""

    def __init__(self, planner: Callable[..., Kernel], *leading: Any) -> None:
        self._planner = functools.partial(planner, *leading)
        self.run: Kernel = self._first_run

    def _first_run(self, *arguments: Any) -> Any:
        self.run = self._planner(*arguments)
        return self.run(*arguments)


class _Pass:
    """The recipe and sizes that the casts and GEMMs of one pass share."""

    def __init__(self, problem: _LayerProblem) -> None:
        self.problem, self.backend = problem, problem.backend
        self.grouped = _grouped_recipe(problem.recipe, problem.backend)
        self.original = plan_for(problem.recipe)
        self.specs = self.grouped.plan
        self.plain = self.specs.dtype or casts.source_dtype(problem.dtype)
        self.pitch = round_up(problem.out_features, self.grouped.weight_multiple)

    def plan_cast(self, specs: tuple[OperandSpec, ...], x: Tensor, _: CastState) -> Kernel:
        request = CastRequest(specs, x.dtype, self.plain)
        return plan_cast(self.backend, request, (len(x),), x.shape[1], x.device, x.dtype)

    def plan_gemm(self, role: str, names: tuple[str, str], dtype: torch.dtype) -> Kernel:
        specs = (getattr(self.specs, names[0]), getattr(self.specs, names[1]))
        hadamard = getattr(self.original, names[0]).product.rotate
        shared = (self.problem.out_features, self.problem.in_features, self.pitch, self.plain, dtype)
        matmul = _Lazy(plan_matmul, self.backend)
        return lambda groups, lhs, rhs: matmul.run(
            GroupedGemm(role, specs, hadamard, groups, *shared), lhs, rhs
        )


class _ColumnCast:
    """Casts a matrix with a scale for each column of each group."""

    def __init__(self, shared: _Pass, spec: OperandSpec, rotate: bool) -> None:
        self._scales_as, self._hadamard = shared.grouped.column_casts[spec], rotate
        self._scale = _Lazy(plan_scaling, shared.backend)
        self._round = _Lazy(shared.plan_cast, (spec,))

    def __call__(self, padded: Tensor, groups: Groups, state: CastState) -> GroupedOperand:
        source = reference.hadamard(padded, 0) if self._hadamard else padded
        scaled, scales = self._scale.run(source, groups, self._scales_as)
        return GroupedOperand(self._round.run(scaled, state)[0][0], scales)


class _RowsCast:
    """Pads and casts x or g. Only its last spec, the weight gradient's, can have column scales."""

    def __init__(self, shared: _Pass, specs: tuple[OperandSpec, ...]) -> None:
        self._by_column = None
        if specs and specs[-1] in shared.grouped.column_casts:
            self._by_column = _ColumnCast(shared, specs[-1], shared.original.x_for_weight.product.rotate)
            specs = specs[:-1]
        self._pad = _Lazy(plan_padding, shared.backend)
        self._cast = _Lazy(shared.plan_cast, specs)

    def __call__(self, x: Tensor, groups: Groups, state: CastState) -> list[GroupedOperand]:
        padded = self._pad.run(casts.as_source(x), groups)
        operands = list(map(GroupedOperand, self._cast.run(padded, state)[0]))
        return operands if self._by_column is None else [*operands, self._by_column(padded, groups, state)]


class _WeightCast:
    """Stacks and casts the groups' weights."""

    def __init__(self, shared: _Pass, spec: OperandSpec, dtype: torch.dtype) -> None:
        self._pitch, self._multiple = shared.pitch, shared.grouped.weight_multiple
        self._cast, self._by_column = _Lazy(shared.plan_cast, (spec,)), None
        request = CastRequest((spec,), casts.source_dtype(dtype), shared.plain)
        self._purpose = (shared.backend, request) if is_reusable(request) else None
        if spec in shared.grouped.column_casts:
            self._by_column = _ColumnCast(shared, spec, shared.original.w_for_input.product.rotate)

    def __call__(self, w: Tensor, groups: Groups, state: CastState) -> GroupedOperand:
        if self._by_column is not None:
            own = Groups(torch.full_like(groups.sizes, self._pitch), len(w) * self._pitch, self._multiple)
            return self._by_column(self._stacked(w), own, state)
        if self._purpose and is_reusing():
            operands, _ = reused(self._purpose, (w,), state, lambda: self._cast.run(self._stacked(w), state))
        else:
            operands, _ = self._cast.run(self._stacked(w), state)
        return GroupedOperand(operands[0])

    def _stacked(self, w: Tensor) -> Tensor:
        padding = self._pitch - w.shape[1]
        return casts.as_source(torch.nn.functional.pad(w, (0, 0, 0, padding)) if padding else w).flatten(0, 1)


@registry.planner
def _plan_forward(fields: tuple[Any, ...], x_dtype: torch.dtype, w_dtype: torch.dtype, keep: bool) -> Kernel:
    """Plan the forward pass. `fields` are a `_LayerProblem`'s, and `x_dtype` only keys the cache."""
    shared = _Pass(problem := _LayerProblem(*fields))
    cast_input = _RowsCast(shared, (shared.specs.x_forward, shared.specs.x_for_weight)[: 1 + keep])
    cast_weight = _WeightCast(shared, shared.specs.w_forward, w_dtype)
    forward_gemm = shared.plan_gemm("forward", ("x_forward", "w_forward"), problem.dtype)

    def forward(x: Tensor, w: Tensor, sizes: Tensor, state: CastState) -> tuple[Tensor, ...]:
        groups = Groups(sizes, problem.rows, shared.grouped.row_multiple)
        x_cast = cast_input(x, groups, state)
        y = forward_gemm(groups, x_cast[0], cast_weight(w, groups, state))
        parts, by_column = (x_cast[1].matrix.parts, x_cast[1].scales) if keep else (None, None)
        return y, *casts.as_saved(parts, x), *none_as_empty([by_column], x)

    return forward


@registry.planner
def _plan_backward(
    fields: tuple[Any, ...],
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype,
    saved_dtype: torch.dtype | None,
) -> Kernel:
    """Plan backward. x needs no gradient if `x_dtype` is None, and w none if `saved_dtype` is."""
    shared = _Pass(problem := _LayerProblem(*fields))
    specs, multiple = shared.specs, shared.grouped.row_multiple
    cast_gradient = _RowsCast(
        shared, (specs.g_for_input,) * bool(x_dtype) + (specs.g_for_weight,) * bool(saved_dtype)
    )
    if x_dtype:
        cast_weight = _WeightCast(shared, specs.w_for_input, w_dtype)
        input_gemm = shared.plan_gemm("grad_input", ("g_for_input", "w_for_input"), x_dtype)
    if saved_dtype:
        restore = _plan_restoring(shared)
        weight_gemm = shared.plan_gemm("grad_weight", ("g_for_weight", "x_for_weight"), w_dtype)

    def backward(g: Tensor, w: Tensor, saved: Sequence[Tensor], sizes: Tensor, state: CastState) -> Any:
        groups = Groups(sizes, problem.rows, multiple)
        g_cast = cast_gradient(g, groups, state)
        grad_x = input_gemm(groups, g_cast[0], cast_weight(w, groups, state)) if x_dtype else None
        return grad_x, weight_gemm(groups, g_cast[-1], restore(saved, groups, state)) if saved_dtype else None

    return backward


def _plan_restoring(shared: _Pass) -> Kernel:
    """Return a function that makes the weight gradient's operand from what forward saved of x."""
    spec, problem = shared.specs.x_for_weight, shared.problem
    if spec.cast is None:
        cast = _RowsCast(shared, (spec,))
        return lambda saved, groups, state: cast(saved[0], groups, state)[0]
    shape = padded_height(problem.rows, problem.groups, shared.grouped.row_multiple), problem.in_features
    restore = load_backend(shared.backend).restorer(shape, spec, shared.plain, problem.device)
    by_column = spec in shared.grouped.column_casts
    return lambda saved, *_: GroupedOperand(
        restore(*casts.made_contiguous(empty_as_none(saved[:3]))),
        saved[3].contiguous() if by_column else None,
    )


def _forward(
    x: Tensor,
    w: Tensor,
    sizes: Tensor,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str,
    backend: str,
    dtype: torch.dtype,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return y and, with `keep`, x's codes, scales, tensor scale and column scales for backward."""
    if sizes.is_cpu:
        require_sizes(sizes.tolist(), len(x))
    plan = _plan_forward((recipe, backend, x.device, x.shape[0], *w.shape, dtype), x.dtype, w.dtype, keep)
    return plan(x, w, sizes.contiguous(), cast_state(scales, amax, rng))


def _backward(
    g: Tensor,
    w: Tensor | None,
    saved: list[Tensor],
    sizes: Tensor,
    scales: Tensor | None,
    amax: Tensor | None,
    rng: Tensor | None,
    recipe: str,
    backend: str,
    in_features: int,
    x_dtype: torch.dtype,
    w_dtype: torch.dtype,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradient of x if `w` is given, and that of w if `saved` holds x or its codes."""
    fields = (recipe, backend, g.device, g.shape[0], sizes.shape[0], g.shape[1], in_features, g.dtype)
    plan = _plan_backward(fields, None if w is None else x_dtype, w_dtype, saved[0].dtype if saved else None)
    grads = plan(g, w, saved, sizes.contiguous(), state := cast_state(scales, amax, rng))
    if training:
        casts.count_backward(state)
    return none_as_empty(grads, g)


def require_sizes(sizes: list[int], rows: int) -> None:
    if sum(sizes) != rows or min(sizes) < 0:
        raise TensorError(
            f"The group sizes add up to {sum(sizes)} and the least is {min(sizes)}, but the input has {rows} "
            "rows; give each group's number of rows, not its offset."
        )


def _forward_shapes(op: Arguments) -> Any:
    x, w, grouped = op.x, op.w, _grouped_recipe(op.recipe, op.backend)
    spec, height = grouped.plan.x_for_weight, padded_height(x.shape[0], w.shape[0], grouped.row_multiple)
    parts = load_backend(op.backend).empty_saved((height, x.shape[1]), spec, x.device) if op.keep else None
    by_column = op.keep and spec in grouped.column_casts
    scales = x.new_empty((w.shape[0], x.shape[1]), dtype=torch.float32) if by_column else None
    return none_as_empty(
        (x.new_empty((x.shape[0], w.shape[1]), dtype=op.dtype), *(parts or (None,) * 3), scales), x
    )


def _backward_shapes(op: Arguments) -> Any:
    g, cols = op.g, op.in_features
    grad_x = None if op.w is None else g.new_empty((g.shape[0], cols), dtype=op.x_dtype)
    grad_w = g.new_empty((op.sizes.shape[0], g.shape[1], cols), dtype=op.w_dtype) if op.saved else None
    return none_as_empty((grad_x, grad_w), g)


forward = register("grouped_forward_v3", _forward, _forward_shapes, ("amax",))
backward = register("grouped_backward_v3", _backward, _backward_shapes, ("amax", "rng"))
