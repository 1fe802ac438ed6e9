"""A pre-norm transformer layer as two planned ops, or half blocks: one before attention and one after it.

    q, k, v = rope(norm(x) · [Wq; Wk; Wv]ᵀ)
    h = x + attended · Woᵀ
    y = h + (f(norm(h) · Wgateᵀ) ⊙ (norm(h) · Wupᵀ)) · Wdownᵀ

One weight may stand for Wq, Wk and Wv, and one for Wgate and Wup. The activation need have no gate, and
dropout may precede each residual addition.

The kernels and rounding points are those of the separate ops, so the bits are too. What changes is that each
gradient is cast by the kernel that computes it, and that the norms' kernels add the residuals.

Every method takes and returns flat sequences of tensors, so that a dispatch mode can see it as one op.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.kernels.common.fused import Activation, ActivationGradient, FusedProblem, Norm, NormGradient, Rope
from octavo.kernels.common.operands import CastRequest, CastResult, CastState, Operand
from octavo.kernels.runtime.registry import Kernel
from octavo.ops import activation, norm, rotary
from octavo.ops.casts import count_backward, flat_parts, made_contiguous
from octavo.ops.fused import FusedOp, FusedPlan, plan_fused
from octavo.ops.linear import LinearPlan
from octavo.ops.weight_amaxes import plan_weight_amaxes
from octavo.ops.weight_cache import is_reusing, reused

Tensors = Sequence[Any]


class NormProblem(NamedTuple):
    options: Norm
    dtypes: tuple[torch.dtype | None, torch.dtype | None]  # of the weight and the bias
    grad_dtypes: tuple[torch.dtype | None, torch.dtype | None]  # the same, for those that train


class Pass(NamedTuple):
    """The scaling state of a half block's GEMMs for one pass, in the order in which forward runs them."""

    states: Sequence[CastState]
    amaxes: Sequence[Tensor | None]  # the amax workspaces of their weights
    training: bool
    input_state: Any = None  # of the cast that the siblings after the norm share


class Siblings:
    """Layers that read one input, such as q, k and v. They run as one GEMM each, or merged into one."""

    def __init__(self, plans: Sequence[LinearPlan]) -> None:
        self.plans, self.first = plans, plans[0]
        self.heights = tuple([height for plan in plans for height in plan.problem.heights])
        self.count = len(self.heights)  # of the weights
        self.merged, self.is_one_gemm = len(plans) < self.count, len(plans) == 1
        # How many of the saved tensors belong to the input, and how many to each GEMM's weight.
        self.saved_input = 3 if self.first.keeps_codes else int(self.first.weight_grad)
        self._per_weight = 3 if self.first.keeps_weight_cast else len(self.first.problem.heights)
        self.saved_weights = self._per_weight * len(plans)

    def forward(
        self, x: Operand, weights: Tensors, biases: Tensors, states: Sequence[CastState], amaxes: Tensors
    ) -> tuple[list[Tensor], list[Any]]:
        """Return each GEMM's output, and the weights' codes if those are saved for backward."""
        outputs: list[Tensor] = []
        weight_codes: list[Any] = []
        for index, plan in enumerate(self.plans):
            own = weights if self.merged else weights[index : index + 1]
            y, codes = plan.forward(x, own, biases[index], states[index], amaxes[index])
            outputs.append(y)
            weight_codes += codes
        return outputs, weight_codes

    def backward(
        self,
        casts: Sequence[CastResult],
        saved: Tensors,
        states: Sequence[CastState],
        amaxes: Tensors,
        input_amax: Tensor | None = None,
    ) -> tuple[list[Tensor], list[Any]]:
        """Return the input's gradient from each GEMM, and the gradients of the weights and biases.

        The former come last first, which is the order in which autograd would add them.
        """
        x, count = saved[: self.saved_input], self._per_weight
        for_input, for_biases = [], []
        for_weights: Any = []
        for index, plan in enumerate(self.plans):
            (g, grad_bias), start = casts[index], self.saved_input + index * count
            for_input.append(
                plan.grad_input(g[0], saved[start : start + count], states[index], amaxes[index])
            )
            for_weights.append(plan.grad_weight(g[1], x, states[index], input_amax) if x else None)
            for_biases.append(grad_bias)
        if self.merged:
            for_weights = for_weights[0].split_with_sizes(self.heights) if x else [None] * len(self.heights)
        return for_input[::-1], [*for_weights, *for_biases]


def _columnwise(operands: list[Operand]) -> Tensors:
    """Return the parts of the weight gradient's operand, if the cast made one."""
    return flat_parts(operands[1].parts) if len(operands) > 1 else ()


class _HalfBlock:
    def __init__(self, norm_problem: NormProblem, consumers: Siblings, hidden_dtype: torch.dtype) -> None:
        self._norm_problem, self.consumers, self._hidden_dtype = norm_problem, consumers, hidden_dtype
        self._linear = problem = consumers.first.problem
        self.shape, self.save_fp8 = (problem.tokens, problem.in_features), norm_problem.options.save_fp8

    def _plan(
        self, op: FusedOp, cols: int, dtypes: tuple[Any, ...], options: Any, request: CastRequest | None
    ) -> FusedPlan:
        problem = FusedProblem(
            (self.shape[0], cols), self._linear.device, dtypes, options, request, request is None
        )
        return plan_fused(op, self._linear.backend, problem)

    def _plan_norm(self, residual_dtype: torch.dtype | None) -> FusedPlan:
        options, dtypes, _ = self._norm_problem
        request = self.consumers.first.input_request
        return self._plan(
            norm.FORWARD, self.shape[1], (self._hidden_dtype, residual_dtype, *dtypes), options, request
        )

    def _plan_norm_backward(self, request: CastRequest | None) -> FusedPlan:
        (options, (weight_dtype, _), grad_dtypes), hidden = self._norm_problem, self._hidden_dtype
        incoming = [options.dtype] * len(self.consumers.plans)
        dtypes = (hidden, torch.uint8 if self.save_fp8 else hidden, torch.float32, weight_dtype, *incoming)
        gradient = NormGradient(options._replace(dtype=hidden), *grad_dtypes, rounds_first=True)
        problem = FusedProblem(self.shape, self._linear.device, dtypes, gradient, request)
        return plan_fused(norm.BACKWARD, self._linear.backend, problem)


class BeforeAttention(_HalfBlock):
    """The half block from the layer's input to q, k and v. Without `rope`, the caller applies RoPE."""

    def __init__(
        self,
        norm_problem: NormProblem,
        qkv: Siblings,
        hidden_dtype: torch.dtype,
        rope: tuple[int, int, torch.dtype] | None,
        widths: tuple[int, ...] | None = None,
    ) -> None:
        """`rope` is the head size, and the width and type of the cosine and sine tables.

        `widths` says how to split one GEMM's output, if not by its weights. One width leaves it whole.
        """
        super().__init__(norm_problem, qkv, hidden_dtype)
        head_size, table_width, table_dtype = rope or (0, 0, None)
        rope_count, widths = 2 * bool(rope), widths or qkv.heights
        self.widths = widths
        self._tables = table_dtype, table_dtype
        self._ropes = [Rope(widths, rope_count, head_size, table_width)]
        self._joins = qkv.is_one_gemm and len(widths) > 1  # RoPE's backward kernel puts the parts together
        if not self._joins:
            self._ropes = [Rope((width,), 1, head_size, table_width) for width in widths[:rope_count]]

    def forward(
        self, run: Pass, x: Tensor, gain: Any, shift: Any, cos: Any, sin: Any, *parameters: Any
    ) -> Tensors:
        """Return q, k and v, the norm's moments and saved codes, and the codes that the GEMMs save.

        `gain` and `shift` are the norm's parameters. `parameters` are the weights and each GEMM's bias.
        """
        normed = self._norm((x, None, gain, shift), (run.input_state,))
        operands = normed.casts[0][0]  # type: ignore[index]
        count = self.consumers.count
        outputs, weight_codes = self.consumers.forward(
            operands[0], parameters[:count], parameters[count:], run.states, run.amaxes
        )
        if cos is None and self._joins:  # views would keep q and k alive beside their copies
            outputs = [part.contiguous() for part in outputs[0].split_with_sizes(self.widths, 1)]
        elif cos is not None:
            pairs = zip(self._rope, outputs, strict=False)
            with_rope = [part for plan, y in pairs for part in plan((cos, sin, y)).outputs]
            outputs = with_rope + outputs[len(with_rope) :]
        return *outputs, *normed.extras[1:], *_columnwise(operands), *weight_codes

    def backward(self, run: Pass, g_skip: Tensor, *tensors: Any) -> Tensors:
        """Return the gradients of x, the norm's weight and bias, the weights and each GEMM's bias.

        `g_skip` is the gradient along the residual path. `tensors` are the gradients of q, k and v, the
        norm's input or codes, its moments and weight, the two RoPE tables, and then what the GEMMs saved.
        """
        qkv, count = self.consumers, len(self.widths)
        grads, saved = [*map(Tensor.contiguous, tensors[:count])], tensors[count:]
        tables = saved[3:5]
        if self._joins:
            casts = self._rope_backward[0]((*tables, *grads), (run.states[0],)).casts
        else:
            with_rope = zip(self._rope_backward, grads, run.states, strict=False)
            casts = [plan((*tables, g), (state,)).casts[0] for plan, g, state in with_rope]  # type: ignore[index]
            for index in range(len(casts), count):
                casts.append(qkv.plans[index].cast_gradient(grads[index], run.states[index]))
        incoming, for_parameters = qkv.backward(casts, saved[5:], run.states, run.amaxes)  # type: ignore[arg-type]
        del casts
        done = self._norm_backward((g_skip.contiguous(), *made_contiguous(saved[:3]), *incoming))
        _advance_rng(run)
        return *done.outputs, *done.extras, *for_parameters

    @cached_property
    def _norm(self) -> FusedPlan:
        return self._plan_norm(None)

    @cached_property
    def _norm_backward(self) -> FusedPlan:
        return self._plan_norm_backward(None)

    @cached_property
    def _rope(self) -> list[FusedPlan]:
        dtypes = (*self._tables, self._linear.dtype)
        return [self._plan(rotary.FORWARD, sum(rope.widths), dtypes, rope, None) for rope in self._ropes]

    @cached_property
    def _rope_backward(self) -> list[FusedPlan]:
        plans = []
        for rope, gemm in zip(self._ropes, self.consumers.plans, strict=False):
            dtypes = *self._tables, *[self._linear.dtype] * len(rope.widths)
            plans.append(self._plan(rotary.BACKWARD, sum(rope.widths), dtypes, rope, gemm.gradient_request))
        return plans


class AfterAttention(_HalfBlock):
    """The half block from attention's output to the layer's. Its GEMMs are o, gate and up, and down."""

    def __init__(
        self,
        norm_problem: NormProblem,
        gemms: tuple[Siblings, Siblings, Siblings],
        hidden_dtype: torch.dtype,
        kind: Activation,
        dropout: float = 0.0,
    ) -> None:
        self.o, gate_up, self.down = gemms
        super().__init__(norm_problem, gate_up, hidden_dtype)
        self.kind, self._ffn, self._dropout = kind, self.down.first.problem.in_features, dropout

    def forward(
        self,
        run: Pass,
        shape: torch.Size,
        attended: Tensor,
        x: Tensor,
        gain: Any,
        shift: Any,
        *parameters: Any,
    ) -> Tensors:
        """Return the layer's output in `shape`, and then what backward needs.

        That is the amax workspace of `attended`, the norm's input or codes and its moments, the activation's
        two saved tensors, the two dropout masks, and the codes that the GEMMs save. `parameters` are the
        weights and each GEMM's bias.
        """
        o, gate_up, down, states, amaxes = self.o, self.consumers, self.down, run.states, run.amaxes
        cast, last, masks = o.first.cast_input, 1 + gate_up.count, [None, None]  # `last` is down's weight
        amax = cast.find_amax(attended) if self._casts_attended_twice else None  # type: ignore[attr-defined]
        operands, _ = cast(attended, states[0], amax)
        (y,), weight_codes = o.forward(operands[0], parameters[:1], parameters[last + 1 :], states, amaxes)
        codes = [*_columnwise(operands), *weight_codes]
        if self._dropout:
            y, masks[0] = self._dropped(y)

        normed = self._norm((x, y, gain, shift), (run.input_state,))
        (total, moments, saved), operands = normed.extras, normed.casts[0][0]  # type: ignore[index]
        outputs, weight_codes = gate_up.forward(
            operands[0], parameters[1:last], parameters[last + 2 :], states[1:], amaxes[1:]
        )
        codes += *_columnwise(operands), *weight_codes

        inputs = (outputs[0], None) if gate_up.is_one_gemm else outputs
        del y, normed, operands, outputs
        active = self._activation((*inputs, None), (states[-1],))
        for_activation, operands = active.extras if self.kind.save_fp8 else inputs, active.casts[0][0]  # type: ignore[index]
        del inputs, active
        (y,), weight_codes = down.forward(
            operands[0], parameters[last:], parameters[-1:], states[-1:], amaxes[-1:]
        )
        codes += *_columnwise(operands), *weight_codes
        if self._dropout:
            y, masks[1] = self._dropped(y)
        y = y.add_(total) if y.dtype == total.dtype else total + y
        y.resize_(*shape)  # a view that an autograd function makes could not be changed in place
        return y, amax, saved if self.save_fp8 else total, moments, *for_activation, *masks, *codes

    def backward(self, run: Pass, attended_amax: Any, g: Tensor, *saved: Any) -> Tensors:
        """Return the gradients of `attended`, x, the norm's parameters, the weights and the biases.

        `saved` is the norm's input or codes, its moments and weight, the activation's two tensors, the two
        dropout masks, and then what the GEMMs saved.
        """
        o, gate_up, down, states, amaxes = self.o, self.consumers, self.down, run.states, run.amaxes
        middle, last = 7 + o.saved_input + o.saved_weights, -(down.saved_input + down.saved_weights)
        g = g.contiguous()
        casts: Any = [
            self._through_dropout(down, g, saved[6], states[-1])
            if self._dropout
            else self._cast_gradient(g, states[-1])
        ]
        incoming, for_down = down.backward(casts, saved[last:], states[-1:], amaxes[-1:])

        tensors = (*incoming, *made_contiguous(saved[3:5]), None)
        casts = self._activation_backward(tensors, tuple(states[1:-1])).casts
        del tensors, incoming
        incoming, for_gate_up = gate_up.backward(casts, saved[middle:last], states[1:], amaxes[1:])

        del casts
        done = self._norm_backward((g, *made_contiguous(saved[:3]), *incoming), (states[0],))
        casts = (
            [self._through_dropout(o, done.outputs[0], saved[5], states[0])] if self._dropout else done.casts
        )
        incoming, for_o = o.backward(casts, saved[7:middle], states, amaxes, attended_amax)
        _advance_rng(run)
        for_weights = for_o[0], *for_gate_up[: gate_up.count], for_down[0]
        for_biases = for_o[1], *for_gate_up[gate_up.count :], for_down[1]
        return *incoming, *done.outputs, *done.extras, *for_weights, *for_biases

    def _dropped(self, y: Tensor) -> tuple[Tensor, Any]:
        y, mask = torch.native_dropout(y, self._dropout, True)
        return y, mask.view(torch.uint8)  # to `as_one_op`, a boolean result means None

    def _through_dropout(self, gemm: Siblings, g: Tensor, mask: Tensor, state: CastState) -> CastResult:
        """Cast the gradient of a GEMM's output, from that of the dropout after it."""
        tensors, scale = (g.to(self._linear.dtype), mask.view(torch.bool)), 1 / (1 - self._dropout)
        return gemm.first.cast_gradient(torch.ops.aten.native_dropout_backward(*tensors, scale), state)

    @cached_property
    def _casts_attended_twice(self) -> bool:
        """Attention saves its output anyway, so backward casts it again with forward's amax."""
        return self.o.saved_input == 1 and getattr(self.o.first.cast_input, "takes_amax", False)

    @cached_property
    def _cast_gradient(self) -> Kernel:
        """The cast of the layer's output gradient, whose type may be wider than the GEMMs' outputs."""
        plan = self.down.first
        return plan.plan_activation_cast(plan.gradient_request, self.shape[1], self._hidden_dtype)

    @cached_property
    def _norm(self) -> FusedPlan:
        return self._plan_norm(self._linear.dtype)

    @cached_property
    def _norm_backward(self) -> FusedPlan:
        return self._plan_norm_backward(None if self._dropout else self.o.first.gradient_request)

    @cached_property
    def _activation(self) -> FusedPlan:
        dtypes = (self._linear.dtype, None if self.consumers.is_one_gemm else self._linear.dtype, None)
        return self._plan(activation.FORWARD, self._ffn, dtypes, self.kind, self.down.first.input_request)

    @cached_property
    def _activation_backward(self) -> FusedPlan:
        dtype, is_one = self._linear.dtype, self.consumers.is_one_gemm
        saved = (torch.uint8,) * 2 if self.kind.save_fp8 else (dtype, None if is_one else dtype)
        options = ActivationGradient(self.kind, is_one and self.kind.gated)
        request = self.consumers.first.gradient_request
        return self._plan(activation.BACKWARD, self._ffn, (dtype, *saved, None), options, request)


def _advance_rng(run: Pass) -> None:
    if run.training and run.states[0].rng is not None:
        for state in run.states:
            count_backward(state)


class LayerPlan:
    """Both half blocks of a layer, and the one launch that finds the amaxes of all their weights."""

    def __init__(self, before: BeforeAttention, after: AfterAttention) -> None:
        self.before, self.after = before, after
        self._gemms = [
            plan for own in (before.consumers, after.o, after.consumers, after.down) for plan in own.plans
        ]
        self.no_amaxes = (None,) * len(self._gemms)

    @cached_property
    def takes_amaxes(self) -> bool:
        return self._gemms[0].cast_weight.takes_amax

    def weight_amaxes(self, *weights: Tensor) -> Tensors:
        if is_reusing():
            return reused(self._purpose, weights, CastState(), lambda: self._find_amaxes(weights))
        return self._find_amaxes(weights)

    @cached_property
    def _purpose(self) -> object:
        return "amaxes", tuple([plan.problem.heights for plan in self._gemms])

    @cached_property
    def _find_amaxes(self) -> Kernel:
        problems = [plan.problem for plan in self._gemms]
        lengths = tuple([tuple([rows * own.in_features for rows in own.heights]) for own in problems])
        return plan_weight_amaxes(problems[0].backend, lengths, problems[0].w_dtype, problems[0].device)
