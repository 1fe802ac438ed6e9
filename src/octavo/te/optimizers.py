"""Transformer Engine's optimizers. `FusedAdam` runs on the kernels of `octavo.optim.AdamW`."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim.optimizer import ParamsT

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.kernels.common.adamw import BLOCK, STATE_DTYPES, Formats, Hyperparameters, ParameterState
from octavo.kernels.runtime.backends import is_capturing
from octavo.nn.shards import laid_out_as, local_part
from octavo.ops.adamw import update
from octavo.ops.fp8_weight import Fp8Weight
from octavo.optim.updates import update_alone
from octavo.te.adam_state import (
    MASTER,
    MOMENTS,
    State,
    fits,
    initial_state,
    is_plain,
    local,
    read,
    require_values,
    stepped_values,
    store_stepped,
    write,
)

__all__ = ["FusedAdam", "FusedSGD"]

_STATE_VERSION = 1
_FORMATS = {(dtype, dtype): name for name, dtype in STATE_DTYPES.items()}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# After so many steps the bias corrections are 1, and float32 still counts the steps that seed the rounding.
_CORRECTED_AFTER = 1 << 23


class _Optimizer(torch.optim.Optimizer):
    set_grad_none: bool | None = None
    use_decoupled_grad = False

    def __getstate__(self) -> dict[str, Any]:
        """Add the options that are not in the groups. A scheduler's wrapper of `step` is left out."""
        options = {name: value for name, value in vars(self).items() if name[0] != "_" and name != "step"}
        return options | super().__getstate__()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Free the gradients that `step` reads or, with `set_to_none=False`, fill them with zeros."""
        if len(asked := {self.set_grad_none, set_to_none} - {None}) > 1:
            raise UsageError(f"set_to_none={set_to_none} contradicts set_grad_none; leave one of them out.")
        if not self.use_decoupled_grad:
            return super().zero_grad(False not in asked)
        for parameter in (own for group in self.param_groups for own in group["params"]):
            if (grad := getattr(parameter, "decoupled_grad", None)) is not None:
                parameter.decoupled_grad = grad.detach().zero_() if False in asked else None
        return None


class FusedSGD(_Optimizer, torch.optim.SGD):
    """`torch.optim.SGD` with Transformer Engine's arguments. It cannot update weights held as codes.

    Args:
        params, lr, momentum, dampening, weight_decay, nesterov: As in `torch.optim.SGD`.
        wd_after_momentum: Refused unless it is False.
        materialize_master_grads: Ignored, since it matters only to Apex's AMP.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        if wd_after_momentum:
            raise UsageError("octavo.te's FusedSGD does not support wd_after_momentum; leave it at False.")
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)
        self.set_grad_none = set_grad_none


class FusedAdam(_Optimizer):
    """Adam or AdamW in float32 arithmetic, with optional master weights and a step count for each group.

    Without a master, BF16 weights and weights held as codes are rounded stochastically, so that small updates
    add up. So are the moments, if both are BF16 or both uint8.

    Args:
        params, lr, betas, eps, weight_decay: As in `torch.optim.AdamW`.
        amsgrad: Refused unless it is False.
        bias_correction: Whether the moments are corrected for starting at zero.
        adam_w_mode: With False, the weight decay is added to the gradient.
        capturable: Keeps `lr` and the step count on the device, and lets a `GradScaler` skip a step there.
        master_weights: Whether to step a wider copy of each weight, and then cast it into the weight.
        master_weight_dtype: float32, or float16 with a scale.
        exp_avg_dtype, exp_avg_sq_dtype: float32, BF16, or float16 with a scale. If both are uint8, they have
            the 8-bit format of `octavo.optim.AdamW`.
        use_decoupled_grad: Whether to read each parameter's `decoupled_grad`, and not its `grad`.
        store_param_remainders: Whether a BF16 weight's float32 master is only the 16 bits that it lacks.
        set_grad_none: The default of `zero_grad`'s `set_to_none`.

    Raises:
        UsageError: If an option is refused or out of range.
    """

    _updates_fp8_weights = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        moments = exp_avg_dtype, exp_avg_sq_dtype
        if amsgrad:
            raise UsageError("FusedAdam has no amsgrad, which needs a third moment; use torch.optim.AdamW.")
        if master_weights and master_weight_dtype not in (torch.float32, torch.float16):
            raise UsageError(f"master_weight_dtype must be float32 or float16, not {master_weight_dtype}.")
        if moments not in _FORMATS and not all(dtype in _FLOATS for dtype in moments):
            raise UsageError(
                "exp_avg_dtype and exp_avg_sq_dtype must each be float32, bfloat16 or float16, or both be "
                f"uint8, not {moments}."
            )
        self.dtypes = dict(zip(MOMENTS, moments, strict=True))
        self.dtypes |= {MASTER: master_weight_dtype} if master_weights else {}
        self.store_param_remainders = store_param_remainders and self.dtypes.get(MASTER) == torch.float32
        if capturable and (self.store_param_remainders or self.dtypes.get(MASTER) == torch.float16):
            raise UsageError("capturable=True needs whole float32 masters; drop it, or the smaller masters.")
        self.adam_w_mode, self.capturable, self.master_weights = adam_w_mode, capturable, master_weights
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # The count is there from the start, since torch.distributed.checkpoint loads only the keys it finds.
        extra = {"bias_correction": bias_correction, "step": 0, "state_version": _STATE_VERSION}
        super().__init__(params, defaults | extra)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self.capturable

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group
        lowest = min(options["lr"], options["eps"], options["weight_decay"], *options["betas"])
        if not (lowest >= 0 and max(options["betas"]) < 1):
            raise UsageError(
                "lr, eps, weight_decay and betas must not be negative, and betas must be below 1."
            )
        super().add_param_group(param_group)
        if self.capturable:
            group = self.param_groups[-1]
            device = group["params"][0].device if group["params"] else None
            group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=device)
            group["step"] = torch.tensor([int(group["step"])], dtype=torch.int32, device=device)

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.param_groups for parameter in group["params"])

    def _grad(self, parameter: Tensor) -> Tensor | None:
        return getattr(parameter, "decoupled_grad", None) if self.use_decoupled_grad else parameter.grad

    @torch.no_grad()
    def initialize_state(self, param: Tensor, store_param_remainders: bool) -> None:
        """Give `param` zero moments and a master. With `store_param_remainders`, a BF16 one's is 16 bits."""
        remainders = store_param_remainders and self.dtypes.get(MASTER) == torch.float32
        self.state[param] = initial_state(param, self.dtypes, remainders)

    def _state_of(self, parameter: Tensor, name: str = MOMENTS[0]) -> State:
        require_choice("state_name", name, self.dtypes)
        if not self.state.get(parameter):
            self.initialize_state(parameter, self.store_param_remainders)
        return self.state[parameter]

    @torch.no_grad()
    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Tensor:
        """Return this rank's part of a state in float32, or a master's remainders in int16.

        With `skip_unscale`, a BF16 state stays BF16.
        """
        state = self._state_of(param, state_name)
        if skip_unscale and state[state_name].dtype == torch.bfloat16:
            return local(state[state_name])
        return read(state, state_name, local(param))

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Set this rank's part of a state from values such as `get_unscaled_state` returns."""
        state, values = self._state_of(param, state_name), local(unscaled_state)
        require_values(values, local(param), state[state_name].dtype == torch.int16, state_name)
        write(state, state_name, local(param), values)

    def _checked_grad(self, parameter: Tensor) -> Tensor | None:
        """Return this rank's part of the gradient, if the kernels can safely use it and the weight."""
        if (grad := self._grad(parameter)) is None:
            return None
        weight, grad = local(parameter), local_part(grad, parameter)
        if not self.capturable and is_capturing(weight.device):
            raise UsageError("A CUDA graph would repeat this step's count and lr; pass capturable=True.")
        if weight.dtype not in _FLOATS or grad.dtype not in _FLOATS or grad.layout != torch.strided:
            raise TensorError(
                f"FusedAdam takes dense float32, bfloat16 and float16 tensors, not a {weight.dtype} "
                f"parameter with a {grad.dtype}, {grad.layout} gradient; use torch.optim for it."
            )
        if grad.shape != weight.shape or grad.device != weight.device:
            raise TensorError(
                f"A parameter of shape {list(weight.shape)} on {weight.device} has a gradient of shape "
                f"{list(grad.shape)} on {grad.device}; give it one like itself."
            )
        for own in (weight.codes if isinstance(weight, Fp8Weight) else weight, grad):
            is_wrapper = type(own).__torch_dispatch__ is not Tensor.__torch_dispatch__
            if is_wrapper or (own.numel() and not own.untyped_storage().nbytes()):
                raise TensorError(
                    "A parameter or gradient has no memory of its own to update; build FusedAdam after "
                    "fully_shard, and give other tensor subclasses to torch.optim."
                )
        if (state := self.state.get(parameter)) and not fits(state, weight, self.dtypes):
            raise TensorError(
                "A parameter's shape, type or device no longer fits its state; build FusedAdam after moving "
                "the model, and set its state with set_scaled_state or load_state_dict."
            )
        if isinstance(weight, Fp8Weight) and not self.master_weights and weight.shape[1] % BLOCK:
            raise UsageError(
                f"A weight held as codes whose width is not a multiple of {BLOCK} needs master_weights=True."
            )
        return grad

    def _loss_scaling(self, scaler: Any) -> tuple[Tensor | None, Tensor | None]:
        """Return what divides the gradients, and what is not zero if any of them overflowed."""
        if scaler is None or not scaler.is_enabled():
            return None, None
        if not self.capturable or self.use_decoupled_grad:
            raise UsageError(
                "step(grad_scaler=) needs capturable=True and no use_decoupled_grad; otherwise call "
                "scaler.step(optimizer) without capturable."
            )
        record = scaler._per_optimizer_states[id(self)]
        if record["stage"] is OptState.UNSCALED:
            scale, flags = None, record["found_inf_per_device"]
        else:
            scale, flags = scaler._get_scale_async(), scaler._check_inf_per_device(self)
        device = scaler._get_scale_async().device
        return scale, sum((flag.to(device) for flag in flags.values()), torch.zeros((), device=device))

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, grad_scaler: Any = None) -> Any:
        """Update every parameter that has a gradient. A step that raises changes nothing.

        Args:
            closure: An optional function that computes the loss and the gradients.
            grad_scaler: With `capturable`, the `GradScaler` that scaled the loss.

        Returns:
            What `closure` returned, or None.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            grads = {parameter: self._checked_grad(parameter) for parameter in self._parameters()}
            scale, found_inf = self._loss_scaling(grad_scaler)
            positions = {parameter: position for position, parameter in enumerate(grads)}
            for group in self.param_groups:
                by_device = defaultdict(list)
                for own in group["params"]:
                    if grads[own] is not None or own.requires_grad:  # every rank then has the same keys
                        self._state_of(own)
                    if (grad := grads[own]) is not None and grad.numel():
                        by_device[grad.device].append((own, grad, positions[own]))
                for device, items in by_device.items():
                    self._update(
                        group, items, *(own if own is None else own.to(device) for own in (scale, found_inf))
                    )
                group["step"] += 1 if found_inf is None else found_inf.to(group["step"].device) == 0
            torch.autograd.graph.increment_version([own for own in grads if grads[own] is not None])
        return loss

    def _update(
        self,
        group: dict[str, Any],
        items: list[tuple[Tensor, Tensor, int]],
        scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        """Update a group's parameters on one device. Each comes with its gradient and its position."""
        device, decay, lr = items[0][1].device, float(group["weight_decay"]), group["lr"]
        lr = lr.float() if isinstance(lr, Tensor) and lr.device == device else float(lr)
        numbers = *map(float, (*group["betas"], group["eps"])), decay if self.adam_w_mode else 0.0
        settings = Hyperparameters._make((lr, *numbers, False, scale, found_inf))
        # The kernel counts each parameter's steps, so each gets a copy of the group's count.
        first = 0 if group["bias_correction"] else _CORRECTED_AFTER
        counts = torch.full((len(items),), first, dtype=torch.float32, device=device)
        counts += group["step"].to(device) if isinstance(group["step"], Tensor) else group["step"]
        direct = _FORMATS.get((self.dtypes[MOMENTS[0]], self.dtypes[MOMENTS[1]]))
        batches: dict[Formats, list[ParameterState]] = defaultdict(list)
        casts: list[tuple[Tensor, Tensor]] = []
        for (parameter, grad, position), count in zip(items, counts.unbind(), strict=True):
            state, weight = self.state[parameter], local(parameter)
            stepped = stepped_values(state, weight)
            own_grad = (grad.float() if grad.dtype == torch.float16 else grad).contiguous()
            if decay and not self.adam_w_mode:
                own_grad = own_grad + stepped.float() * (decay if scale is None else decay * scale)
            moments = [local(state[name]) if direct else read(state, name, weight) for name in MOMENTS]
            fields = ParameterState._make((stepped, own_grad, *moments, count, position))
            master = local(state[MASTER]) if MASTER in state else None
            in_place = stepped is master or (stepped is weight and not isinstance(weight, Fp8Weight))
            if direct and in_place and own_grad is grad:
                batches[Formats(direct, stepped.dtype, grad.dtype)].append(fields)
                casts += [] if stepped is weight else [(weight, stepped)]
                continue
            # Float32 copies exist for only one parameter at a time.
            update_alone(fields, None, direct or "fp32", settings, None)
            for name, moment in () if direct else zip(MOMENTS, moments, strict=True):
                write(state, name, weight, moment)
            if stepped is not weight:
                store_stepped(state, weight, stepped)
        for kind, batch in batches.items():
            update(batch, kind, settings)
        for weight, master in casts:
            if isinstance(weight, Fp8Weight):
                weight.round_from(master)
        for dtype in (torch.bfloat16, torch.float16):  # one type at a time is one launch
            if plain := [pair for pair in casts if is_plain(pair[0], dtype)]:
                torch._foreach_copy_([pair[0] for pair in plain], [pair[1] for pair in plain])

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """Return the state as `get_unscaled_state` gives it, in the parameters' shapes and sharding.

        A trainable parameter that has no state yet gets an initial one here, for a checkpoint to load into.
        """
        live, portable = self.state, defaultdict[Tensor, State](dict)
        for own in self._parameters():
            if state := live.get(own) or (
                own.requires_grad and initial_state(own, self.dtypes, self.store_param_remainders)
            ):
                weight = local(own)
                values = {name: read(state, name, weight) for name in self.dtypes}
                # Loading into this dict in place must not write to the model.
                values |= {name: weight.detach().clone() for name in values if values[name] is weight}
                portable[own] = {name: laid_out_as(value, own) for name, value in values.items()}
        self.state = portable
        try:
            return super().state_dict()
        finally:
            self.state = live

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what this class or Transformer Engine's saved. Masters keep their precision.

        Raises:
            UsageError: If the state does not fit, or is from a newer Octavo. Nothing is changed then.
        """
        loaded: dict[Tensor, State] = {}
        live, live_groups = self.state, self.param_groups

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            """Leave PyTorch only the groups, since it would cast the state to the parameters' types."""
            groups = saved.get("param_groups", ())
            if [len(own["params"]) for own in groups] != [len(own["params"]) for own in live_groups]:
                raise UsageError("This state has other groups of parameters; build FusedAdam as its own was.")
            if any(group.get("state_version", 1) != _STATE_VERSION for group in groups):
                raise UsageError("This optimizer state has a format that is too new; upgrade Octavo.")
            keys = [key for group in groups for key in group["params"]]
            for parameter, key in zip(self._parameters(), keys, strict=True):
                if state := saved["state"].get(key):
                    loaded[parameter] = self._checked_state(parameter, state, key)
            merged = [own | {"step": 0} | group for own, group in zip(live_groups, groups, strict=True)]
            return {"state": {}, "param_groups": merged}

        def restore(_: object) -> None:
            """A capturable state is written in place, so that a CUDA graph of the step sees it."""
            for before, group in zip(live_groups, self.param_groups, strict=True):
                for name, number in (("lr", float(group["lr"])), ("step", int(group["step"]))):
                    group[name] = before[name].fill_(number) if isinstance(before[name], Tensor) else number
            for parameter, values in loaded.items():
                weight, old = local(parameter), live.get(parameter, {})
                if self.capturable and values.keys() == self.dtypes.keys() and fits(old, weight, self.dtypes):
                    self.state[parameter] = old
                for name, value in values.items():
                    write(self._state_of(parameter), name, weight, value)
                live.pop(parameter, None)  # so that the old and the new state never both exist in full

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _checked_state(self, parameter: Tensor, saved: dict[str, Any], key: object) -> State:
        """Return this rank's part of a saved state. If it has no master, that starts as the weight."""
        saved, weight = {name: value for name, value in saved.items() if value is not None}, local(parameter)
        if not {*MOMENTS} <= saved.keys() <= self.dtypes.keys():
            raise UsageError(
                f"The state of parameter {key!r} holds {list(saved)}, and this FusedAdam keeps "
                f"{list(self.dtypes)}; load it into an optimizer like the one that saved it."
            )
        for name, value in saved.items():
            remainders = name == MASTER and self.store_param_remainders and is_plain(weight, torch.bfloat16)
            require_values(value, parameter, remainders, f"{name} of parameter {key!r}")
        return {name: local_part(value, parameter) for name, value in saved.items()}
