"""A pre-norm transformer layer as two autograd nodes, one on each side of attention."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.operand_plan import plan_for
from octavo.kernels.common.fused import Activation
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name
from octavo.kernels.runtime.torch_internals import direct_apply, in_functorch_transform
from octavo.nn.autograd import autocast_dtype, refuse_second_derivative
from octavo.nn.fused.activation import GATED
from octavo.nn.fused.layer_shapes import (
    SIBLINGS,
    Options,
    TensorInfo,
    grouped,
    is_one_layer,
    norm_problem,
    tables_fit,
)
from octavo.nn.fused.norm import norm_dtype
from octavo.nn.operands import bias_of
from octavo.nn.scaling.state import Scaling
from octavo.ops.fp8_weight import Fp8Weight
from octavo.ops.half_block import AfterAttention, BeforeAttention, LayerPlan, NormProblem, Pass, Siblings
from octavo.ops.library import are_plain, as_one_op
from octavo.ops.linear import plan_linear


class _BeforeFunction(torch.autograd.Function):
    """The half block before attention. It returns x too, so that its norm adds the residual's gradient."""

    @staticmethod
    def forward(ctx: Any, step: "LayerStep", x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        plan, rows = step.plan.before, x.view(*step.plan.before.shape)
        if step.plan.takes_amaxes:
            step.amaxes = as_one_op(step.plan.weight_amaxes, (), *step.weights)
        forward = functools.partial(plan.forward, step.state_of(0, "forward"))
        results, count = as_one_op(forward, (), rows, *tensors), len(plan.widths)
        moments, normed, *codes = results[count:]
        if step.tracked:
            weights = () if plan.consumers.first.keeps_weight_cast else tensors[4 : 4 + plan.consumers.count]
            ctx.save_for_backward(
                normed if plan.save_fp8 else rows, moments, tensors[0], *tensors[2:4], *codes, *weights
            )
            ctx.run = functools.partial(plan.backward, step.state_of(0, "backward"))
        batch, tokens, _ = x.shape
        return x, *[part.view(batch, tokens, -1, *step.head_axis) for part in results[:count]]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        batch, tokens, _ = grads[0].shape
        rows = [grad.reshape(batch * tokens, -1) for grad in grads]
        grad_x, for_gain, for_shift, *for_gemms = as_one_op(ctx.run, grads, *rows, *ctx.saved_tensors)
        return None, grad_x.view_as(grads[0]), for_gain, for_shift, None, None, *for_gemms


class _AfterFunction(torch.autograd.Function):
    """The half block after attention."""

    @staticmethod
    def forward(ctx: Any, step: "LayerStep", attended: Tensor, x: Tensor, *tensors: Any) -> Tensor:
        plan, rows = step.plan.after, attended.flatten(0, -2)
        forward = functools.partial(plan.forward, step.state_of(1, "forward"), x.shape)
        y, amax, normed, moments, *rest = as_one_op(forward, (), rows, x.view(*plan.shape), *tensors)
        if step.tracked:
            saved, codes, last = [normed, moments, tensors[0], *rest[:4]], rest[4:], 3 + plan.consumers.count
            for gemms, weights in (
                (plan.o, tensors[2:3]),
                (plan.consumers, tensors[3:last]),
                (plan.down, tensors[last : last + 1]),
            ):
                keeps_cast = gemms.first.keeps_weight_cast
                made = 3 * gemms.first.keeps_codes + gemms.saved_weights * keeps_cast
                saved += *[rows] * (gemms.saved_input == 1), *codes[:made], *(() if keeps_cast else weights)
                del codes[:made]
            ctx.save_for_backward(*saved)
            ctx.run = functools.partial(plan.backward, step.state_of(1, "backward"), amax)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        grad_attended, grad_x, *for_gemms = as_one_op(ctx.run, (g,), g.flatten(0, -2), *ctx.saved_tensors)
        return None, grad_attended.view(*g.shape[:-1], -1), grad_x.view_as(g), *for_gemms


_apply_before, _apply_after = direct_apply(_BeforeFunction), direct_apply(_AfterFunction)


class LayerStep:
    """One call of one layer: `before`, the caller's attention, and then `after`."""

    head_axis: tuple[int, ...] = ()  # the size of a head, if `before` is to split q, k and v into heads

    def __init__(
        self,
        plan: LayerPlan,
        scalings: Sequence[Scaling],
        training: bool,
        tensors: Sequence[Any],
    ) -> None:
        """`tensors` are three sequences: both norms' weight and bias, the weights, and their biases."""
        self.plan, self.scalings, self._training = plan, scalings, training
        self._norms, self.weights, self._biases = tensors
        self._qkv = plan.before.consumers.count
        self.amaxes: Sequence[Tensor | None] = plan.no_amaxes
        self.tracked = plan.before.consumers.first.input_grad

    def before(self, x: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, ...]:
        """Return x, which `after` must be given, and q, k and v."""
        biases = _gemm_biases(self.plan.before.consumers, self._biases[: self._qkv])
        return _apply_before(self, x, *self._norms[:2], cos, sin, *self.weights[: self._qkv], *biases)

    def fits(self, attended: Tensor, x: Tensor) -> bool:
        """Whether attention's output has the shape, type and device that `after` is planned for."""
        problem = self.plan.after.o.first.problem
        like = (*x.shape[:-1], problem.in_features), problem.x_dtype, problem.device
        return (attended.shape, attended.dtype, attended.device) == like and are_plain(attended)

    def after(self, attended: Tensor, x: Tensor) -> Tensor:
        """Return the layer's output, from that of attention and the x that `before` returned."""
        o, *gate_up, down = self._biases[self._qkv :]
        biases = o, *_gemm_biases(self.plan.after.consumers, gate_up), down
        return _apply_after(
            self, attended.contiguous(), x, *self._norms[2:], *self.weights[self._qkv :], *biases
        )

    def state_of(self, half: int, direction: str) -> Pass:
        """Return the scaling state of half block 0 or 1, for its "forward" or "backward" pass."""
        plan, training = self.plan.after if half else self.plan.before, self._training
        (o, *gate_up, down), count = self.scalings[self._qkv :], len(self.plan.before.consumers.plans)
        first, *others = gate_up if half else self.scalings[: self._qkv]
        if plan.consumers.merged:
            states = [shared := first.cast_state(direction, training, others, True)]
        else:
            states = [scaling.cast_state(direction, training) for scaling in (first, *others)]
            shared = first.cast_state(direction, training, others)
        if half:
            states = [o.cast_state(direction, training), *states, down.cast_state(direction, training)]
        return Pass(states, self.amaxes[count:] if half else self.amaxes, training, shared)


def _gemm_biases(gemms: Siblings, biases: Sequence[Any]) -> Sequence[Any]:
    if not gemms.merged:
        return biases
    return (None if biases[0] is None else torch.cat(list(biases)),)


def layer_step(
    x: Tensor,
    tables: Sequence[Tensor | None],
    norms: Sequence[Tensor | None],
    layers: Sequence[Any],
    options: Options,
) -> LayerStep | None:
    """Return a step of the two half blocks, or None if the modules must run one by one to be right.

    `tables` are RoPE's cosines and sines, or Nones. `norms` is each norm's weight and bias.
    """
    weights = [layer._parameters.get("weight") for layer in layers]
    parameters = norms, weights, [*map(bias_of, layers)]
    if len({layer.training for layer in layers}) > 1:
        return None
    step = planned_step(
        x, tables, parameters, [layer._scalings[0] for layer in layers], layers[0].training, options
    )
    if step is not None and step.scalings[0].tensors:
        step.scalings = [layer._scaling_for(weight) for layer, weight in zip(layers, weights, strict=True)]
    return step


def planned_step(
    x: Tensor,
    tables: Sequence[Tensor | None],
    parameters: tuple[Sequence[Any], Sequence[Any], Sequence[Any]],
    scalings: Sequence[Scaling],
    training: bool,
    options: Options,
) -> LayerStep | None:
    """Return what `layer_step` does, from the norms' parameters, the weights and the biases."""
    (norms, weights, biases), device = parameters, x.device
    tensors = (*norms, *weights, *biases, *tables, x)
    held = type(weights[0]) is Fp8Weight and all(type(own) is Fp8Weight for own in weights)
    if not are_plain(*((*norms, *biases, *tables, x) if held else tensors)) or in_functorch_transform():
        return None
    if [own for own in tensors if own is not None and not own.is_contiguous()]:
        return None
    plan = _plan_layer(
        tuple(
            [own if own is None else (own.shape, own.dtype, own.device, own.requires_grad) for own in tensors]
        ),
        tuple([(own.recipe_json, own.keeps_codes, own.keeps_weight_cast) for own in scalings]),
        options,
        backend_name(device),
        torch.is_grad_enabled(),
        autocast_dtype(device),
        held,
    )
    return None if plan is None else LayerStep(plan, scalings, training, parameters)


@registry.planner
def _plan_layer(
    tensors: tuple[Any, ...],
    scalings: tuple[tuple[str, bool, bool], ...],
    options: Options,
    backend: str,
    grad: bool,
    autocast: torch.dtype | None,
    held: bool,
) -> LayerPlan | None:
    """Return the plan for tensors of these shapes and types, or None if half blocks cannot serve them."""
    infos: list[Any] = [own and TensorInfo(*own)._replace(requires_grad=grad and own[3]) for own in tensors]
    norms, weights, biases, (cos, sin, x) = grouped(infos)
    recipe, dtype = scalings[0][0], autocast or x.dtype
    if not is_one_layer(infos, options) or not _agree(weights, biases, scalings, options.siblings):
        return None
    norm_dtypes = [
        norm_dtype(x.dtype, gain and gain.dtype, kind.dtype_rule, x.device)
        for gain, kind in zip(norms[::2], options.norms, strict=True)
    ]
    if not autocast and {
        *norm_dtypes,
        weights[0].dtype,
        cos.dtype if cos and not options.any_tables else dtype,
    } != {dtype}:
        return None
    if torch.promote_types(x.dtype, dtype) != x.dtype or (
        cos and not tables_fit(cos, sin, x, weights, options)
    ):
        return None
    tracked = any(own and own.requires_grad for own in infos)
    if tracked and not (x.requires_grad or weights[0].requires_grad):  # a gradient would be made in vain
        return None

    def gemms(members: tuple[int, ...], x_dtype: torch.dtype, merged: bool = False) -> Siblings:
        weight, bias = weights[members[0]], biases[members[0]]
        heights = tuple([weights[index].shape[0] for index in members])
        common = (recipe, backend, x.device, x.shape[:-1].numel(), weight.shape[1])
        dtypes = (x_dtype, weight.dtype, bias and bias.dtype, dtype)
        needs_grad = (tracked, weight.requires_grad, bool(bias and bias.requires_grad))
        parts = [heights] if merged else [(height,) for height in heights]
        return Siblings(
            [plan_linear(*common, own, *dtypes, needs_grad, *scalings[members[0]][1:], held) for own in parts]
        )

    def norm(index: int) -> NormProblem:
        return norm_problem(infos, options, index, norm_dtypes[index], options.save_fp8[index] and tracked)

    qkv, gate_up = (
        gemms(options.siblings[2 * index], norm_dtypes[index], options.merged[index]) for index in (0, 1)
    )
    rope = cos and (options.head_size, cos.shape[-1], cos.dtype)
    name = options.activation
    kind = Activation(GATED.get(name, name), name in GATED, options.save_fp8[2] and tracked)
    later = gemms(options.siblings[1], dtype), gate_up, gemms(options.siblings[3], dtype)
    return LayerPlan(
        BeforeAttention(norm(0), qkv, x.dtype, rope, options.widths),
        AfterAttention(norm(1), later, x.dtype, kind, options.dropout),
    )


def _casts_all(recipe: str) -> bool:
    specs = plan_for(recipe)
    operands = (specs.x_forward, specs.w_forward, specs.g_for_input, specs.w_for_input, specs.g_for_weight)
    return all(spec.cast for spec in (*operands, specs.x_for_weight)) and specs.dtype is None


def why_layers_differ(layers: Sequence[Any]) -> str | None:
    """Return why these seven layers cannot share one plan, as far as that shows without an input."""
    first, *others = {layer._scalings[0].recipe_json for layer in layers}
    if others or not _casts_all(first):
        return "their projections do not quantise all operands by one recipe"
    trains = [
        [own is not None and own.requires_grad for own in (layer.weight, layer.bias)] for layer in layers
    ]
    if any(trains[index] != trains[members[0]] for members in SIBLINGS for index in members):
        return "sibling projections differ in what they train"
    return None


def _agree(
    weights: list[Any],
    biases: list[Any],
    scalings: tuple[tuple[str, bool, bool], ...],
    siblings: tuple[tuple[int, ...], ...],
) -> bool:
    """Whether all layers cast all their operands by one recipe, and siblings are alike."""
    if not _casts_all(scalings[0][0]):
        return False
    kinds = [
        (weight.requires_grad, bias and (bias.dtype, bias.requires_grad), scaling)
        for weight, bias, scaling in zip(weights, biases, scalings, strict=True)
    ]
    return (
        len({(weight.dtype, scaling[0]) for weight, scaling in zip(weights, scalings, strict=True)}) == 1
        and all(len({kinds[index] for index in members}) == 1 for members in siblings)
        and all(keeps_codes for index, (_, keeps_codes, _) in enumerate(scalings) if index not in siblings[1])
    )
