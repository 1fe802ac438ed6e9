"""A pre-norm transformer layer with frozen weights and LoRA adapters, as two autograd nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.kernels.common.operands import CastState
from octavo.kernels.common.precision import autocast_disabled
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name
from octavo.kernels.runtime.torch_internals import direct_apply, in_functorch_transform
from octavo.nn.autograd import autocast_dtype, refuse_second_derivative
from octavo.nn.fused.activation import GATED
from octavo.nn.fused.layer_shapes import SIBLINGS, Options, TensorInfo, is_one_layer, norm_problem, tables_fit
from octavo.nn.fused.norm import norm_dtype
from octavo.nn.operands import bias_of
from octavo.ops.library import are_plain, as_one_op
from octavo.ops.lora import Adapter, Base, Projection, Setting
from octavo.ops.lora_block import AfterAttention, BeforeAttention


class FrozenLayer(NamedTuple):
    """A packed or converted linear layer that does not train, and the adapter that acts on it now, if any."""

    base: Any
    adapter: Adapter | None
    factors: tuple[Tensor, ...]  # the adapter's A and B
    modules: tuple[nn.Module, ...]  # all that the half blocks stand in for


class _Plan(NamedTuple):
    before: BeforeAttention
    after: AfterAttention
    attended: tuple[tuple[int, ...], torch.dtype, torch.device]


def _run(function: Callable[..., Any], unchecked: Sequence[Tensor], *tensors: Any) -> Sequence[Any]:
    """Run a half block. Its GEMMs have their types already, which backward's autocast might change."""
    if unchecked and autocast_dtype(unchecked[0].device):
        with autocast_disabled():
            return as_one_op(function, unchecked, *tensors)
    return as_one_op(function, unchecked, *tensors)


class _LoraBeforeFunction(torch.autograd.Function):
    """The half block before attention. It returns x too, so that its norm adds the residual's gradient."""

    @staticmethod
    def forward(ctx: Any, plan: BeforeAttention, bases: Any, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        rows = x.flatten(0, -2)
        q, k, v, moments, *saved = _run(functools.partial(plan.forward, bases), (), rows, *tensors)
        ctx.save_for_backward(*tensors[2:4], rows, moments, *tensors[:2], *saved)
        ctx.run = functools.partial(plan.backward, bases, any(ctx.needs_input_grad[2:5]))
        batch, tokens, _ = x.shape
        return x, q.view(batch, tokens, -1), k.view(batch, tokens, -1), v.view(batch, tokens, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        rows = [grad.flatten(0, -2) for grad in grads]
        grad_x, for_gain, for_shift, *for_factors = _run(ctx.run, grads, *rows, *ctx.saved_tensors)
        grad_x = None if grad_x is None else grad_x.view_as(grads[0])
        return None, None, grad_x, for_gain, for_shift, None, None, *for_factors


class _LoraAfterFunction(torch.autograd.Function):
    """The half block after attention."""

    @staticmethod
    def forward(
        ctx: Any, plan: AfterAttention, bases: Any, attended: Tensor, x: Tensor, *tensors: Any
    ) -> Tensor:
        rows, forward = attended.flatten(0, -2), functools.partial(plan.forward, bases, x.shape)
        y, *saved = _run(forward, (), rows, x.flatten(0, -2), *tensors)
        ctx.save_for_backward(rows, *saved[:4], *tensors[:2], *saved[4:])
        ctx.run = functools.partial(plan.backward, bases)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        grad_attended, grad_x, *others = _run(ctx.run, (g,), g.flatten(0, -2), *ctx.saved_tensors)
        return None, None, grad_attended.view(*g.shape[:-1], -1), grad_x.view_as(g), *others


_apply_before, _apply_after = direct_apply(_LoraBeforeFunction), direct_apply(_LoraAfterFunction)


class LoraStep:
    """One call of one layer, with the methods of `LayerStep`.

    The frozen weights are not among the saved tensors, so no hook that offloads those copies them.
    """

    def __init__(self, plan: _Plan, bases: list[Base], norms: Sequence[Any], factors: list[Tensor]) -> None:
        self._plan, self._bases, self._norms, self._factors = plan, bases, norms, factors

    def before(self, x: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, ...]:
        plan = self._plan.before
        factors = self._factors[: plan.factors]
        return _apply_before(plan, self._bases[:3], x, *self._norms[:2], cos, sin, *factors)

    def fits(self, attended: Tensor, x: Tensor) -> bool:
        return (attended.shape, attended.dtype, attended.device) == self._plan.attended and are_plain(
            attended
        )

    def after(self, attended: Tensor, x: Tensor) -> Tensor:
        factors = self._factors[self._plan.before.factors :]
        tensors = attended.contiguous(), x, *self._norms[2:], *factors
        return _apply_after(self._plan.after, self._bases[3:], *tensors)


def lora_step(
    x: Tensor,
    tables: Sequence[Tensor | None],
    norms: Sequence[Tensor | None],
    layers: Sequence[FrozenLayer],
    options: Options,
) -> LoraStep | None:
    """Return a step of the two half blocks, or None if the modules must run one by one to be right."""
    projections, bases = [], []
    factors: list[Tensor] = []
    stored: list[Any] = []
    for layer, adapter, own_factors, _ in layers:
        packed, bias = layer._modules.get("packed"), bias_of(layer)
        bias_dtype = None if bias is None else bias.dtype
        if packed is None:
            weight = layer._parameters["weight"]
            kind = layer._scalings[0].recipe_json, weight.shape, weight.dtype, bias_dtype, False
            bases.append(Base(weight, bias))
        else:
            matrix, scale = packed.matrix(), packed.static_scale()
            weight = matrix.codes
            kind = packed.recipe_json, packed.shape, None, bias_dtype, scale is not None
            bases.append(Base(matrix, bias, CastState(scale)))
        projections.append((*kind, adapter))
        factors += own_factors
        stored += weight, bias
    tensors, device = (*norms, *tables, x), x.device
    if not are_plain(*tensors, *stored, *factors) or in_functorch_transform():
        return None
    given = [own for own in (*tensors, *stored, *factors) if own is not None]
    if [own for own in given if not own.is_contiguous() or own.device != device]:
        return None
    infos = [own if own is None else (own.shape, own.dtype, device, own.requires_grad) for own in tensors]
    plan = _plan_layer(
        tuple(infos), tuple(projections), options, backend_name(device), autocast_dtype(device)
    )
    if plan is None:
        return None
    for members in SIBLINGS:
        _add_scaling_state(bases, layers, members)
    return LoraStep(plan, bases, norms, factors)


def _add_scaling_state(bases: list[Base], layers: Sequence[FrozenLayer], members: tuple[int, ...]) -> None:
    """Give each of these siblings that is converted, and has scales or random bits, its state."""
    scalings = {
        index: layer._scaling_for(bases[index].weight)
        for index in members
        if not (layer := layers[index].base)._modules and layer._scalings[0].tensors
    }
    for index, scaling in scalings.items():
        training, others = layers[index].base.training, []
        if index == members[0]:
            others = [own for own in scalings.values() if own.recipe_json == scaling.recipe_json][1:]
        forward, backward = scaling.cast_state("forward", training), scaling.cast_state("backward", training)
        weight, bias = bases[index][:2]
        bases[index] = Base(
            weight, bias, forward, backward, scaling.cast_state("forward", training, others), training
        )


@registry.planner
def _plan_layer(
    tensors: tuple[Any, ...],
    described: tuple[Any, ...],
    options: Options,
    backend: str,
    autocast: torch.dtype | None,
) -> _Plan | None:
    """Return the plan for tensors of these shapes and types, or None if half blocks cannot serve them."""
    *norms, cos, sin, x = [own and TensorInfo(*own) for own in tensors]
    projections, dtype = [Projection(*own) for own in described], autocast or x.dtype
    weights = [TensorInfo(own.shape, own.weight_dtype or dtype, x.device, False) for own in projections]  # type: ignore[arg-type]
    infos = [*norms, *weights, *[None] * len(weights), cos, sin, x]
    if not is_one_layer(infos, options) or torch.promote_types(x.dtype, dtype) != x.dtype:
        return None
    dtypes = {own.dtype for own in (*weights, cos) if own} | {
        norm_dtype(x.dtype, gain and gain.dtype, kind.dtype_rule, x.device)
        for gain, kind in zip(norms[::2], options.norms, strict=True)
    }
    if (not autocast and dtypes != {dtype}) or (cos and not tables_fit(cos, sin, x, weights, options)):
        return None
    setting = Setting(backend, x.device, x.shape[:-1].numel(), dtype)
    first, second = (
        (setting, x.dtype, norm_problem(infos, options, index, dtype, False)) for index in (0, 1)
    )
    o, down, function = projections[3], projections[6], GATED[options.activation]
    return _Plan(
        BeforeAttention(*first, projections[:3], rope=cos and (options.head_size, cos.shape[-1], cos.dtype)),
        AfterAttention(*second, projections[4:6], o=o, down=down, function=function),
        ((*x.shape[:-1], o.shape[1]), dtype, x.device),
    )
