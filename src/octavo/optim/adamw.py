"""Implements AdamW as one fused pass, with its state in 32, 16 or 8 bits."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from octavo.core.errors import TensorError, UsageError, require_choice, require_flag
from octavo.kernels.common.adamw import (
    BLOCK,
    STATE_DTYPES,
    Formats,
    Hyperparameters,
    ParameterState,
    moment_shape,
)
from octavo.nn.shards import is_dtensor, local_part
from octavo.ops.adamw import update
from octavo.ops.fp8_weight import Fp8Weight
from octavo.optim.adamw_state import (
    STATE_VERSIONS,
    State,
    initial_state,
    loaded_state,
    matrix_shape,
    portable_state,
)
from octavo.optim.in_backward import GONE, BackwardHooks, FreedGradient
from octavo.optim.updates import update_alone

_DTYPES = (torch.float32, torch.bfloat16)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# These options of `torch.optim.AdamW` are dropped from a loaded state, once it has been checked.
_PYTORCH_ONLY = ("amsgrad", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")
_NOT_SHARDED = (
    "in_backward and second_moment='factored' need sums over a whole gradient, of which a rank has only a "
    "shard; drop them for sharded parameters."
)
# What a pickle from before these options lacks.
_LATER_OPTIONS = {"second_moment": "full", "in_backward": False, "max_grad_norm": None}
# A loaded state does not change these options, which say how this optimizer holds and applies it.
_NOT_LOADED = ("state_format", "state_version", *_LATER_OPTIONS)

# A group, the position in the optimizer of the first of some of its parameters, and those parameters.
_Selection = tuple[dict[str, Any], int, list[Tensor]]


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` for float32 and BF16 parameters, with its moments stored in `state_format`.

    Whatever is stored in fewer than 32 bits is rounded stochastically, so that small updates add up. The
    random bits depend only on the parameter's position and step count. So replicas agree, and a resumed run
    repeats.

    Args:
        params: The parameters or parameter groups. A group may set any of the options below.
        lr: The learning rate, as a number or a tensor with one element.
        betas: The decay rates of the first and second moments.
        eps: The number that is added to the denominator.
        weight_decay: The decoupled weight decay.
        maximize: Whether to maximise the objective.
        state_format: How each moment is stored: "fp8", "bf16" or "fp32".
        second_moment: "full", or "factored" to keep one row and one column for each matrix whose width is a
            multiple of 32.
        in_backward: Whether each parameter is updated, and its gradient freed, during `backward()`. A
            gradient that is not finite is then skipped. `step()` must follow every `backward()`.
        max_grad_norm: With `in_backward`, the norm to which each parameter's own gradient is clipped.

    Raises:
        UsageError: If an option is out of range, a group asks for `amsgrad`, or a sharded parameter is to be
            factored or updated in backward.
    """

    # `GradScaler` then leaves it to the kernel to skip a step, and never waits for the device.
    _step_supports_amp_scaling = True
    _updates_fp8_weights = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        state_format: str = "fp8",
        second_moment: str = "full",
        in_backward: bool = False,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"maximize": maximize, "state_format": state_format, "second_moment": second_moment}
        defaults |= {"in_backward": in_backward, "max_grad_norm": max_grad_norm}
        _check_options(defaults)
        # The version goes in the groups, since torch.distributed.checkpoint drops other top-level keys.
        defaults["state_version"] = STATE_VERSIONS[second_moment]
        super().__init__(params, defaults)
        self._start()

    def _start(self) -> None:
        """Create what copies and pickles leave out. Hooks come last, so a refused group leaves none."""
        self._norms: list[Tensor] = []
        self._last_norms: list[Tensor] = []
        self._rates_used: dict[int, float] = {}
        self._hooks = BackwardHooks(self._update_in_backward)
        for index in range(len(self.param_groups)):
            self._watch(index)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            options.update(_LATER_OPTIONS | options)
        if "_hooks" not in vars(self):  # `load_state_dict` comes here too
            self._start()

    def _watch(self, index: int) -> None:
        group, first, parameters = list(self._everything())[index]
        for position, parameter in enumerate(parameters if group["in_backward"] else (), first):
            if parameter.is_floating_point():
                self._hooks.watch(parameter, index, position)

    def _everything(self) -> Iterable[_Selection]:
        position = 0
        for group in self.param_groups:
            yield group, position, group["params"]
            position += len(group["params"])

    @property
    def grad_norm(self) -> Tensor | None:
        """With `in_backward`, the norm of all the last step's gradients before clipping. Otherwise None.

        It is not finite if a gradient was skipped.
        """
        if not self._last_norms:
            return None
        device = self._last_norms[0].device
        return torch.linalg.vector_norm(torch.stack([norm.to(device) for norm in self._last_norms]))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters.

        Args:
            param_group: A dict with "params", and any options that differ from the constructor's.

        Raises:
            UsageError: If an option is invalid.
        """
        if isinstance(param_group, dict):
            _check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        if (group["in_backward"] or group["second_moment"] != "full") and any(
            map(is_dtensor, group["params"])
        ):
            self.param_groups.pop()
            raise UsageError(_NOT_SHARDED)
        group["state_version"] = STATE_VERSIONS[group["second_moment"]]
        if "_hooks" in vars(self):
            self._watch(len(self.param_groups) - 1)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A step that raises changes nothing.

        With `in_backward`, it ends the step that `backward()` has taken.

        Args:
            closure: An optional function that computes the loss and the gradients.

        Returns:
            What `closure` returned, or None.

        Raises:
            TensorError: If a parameter or gradient is not float32 or BF16, is sparse or a wrapper subclass,
                or has had its memory freed, or if the two differ in shape or device.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._hooks.finish_step()
        with torch.no_grad():
            self._take_step(self._everything())
        self._last_norms, self._norms = self._norms, []
        rates, self._rates_used = self._rates_used, {}
        if any(self.param_groups[index]["lr"] != rate for index, rate in rates.items()):
            warnings.warn(
                "lr was changed between backward() and step(), which with in_backward=True is too late for "
                "this step; set it before backward().",
                stacklevel=2,
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. With `in_backward` and before `step()`, end that step with a warning.

        Args:
            set_to_none: Whether to free the gradients, or else fill them with zeros.
        """
        if self._hooks.is_mid_step:
            self._hooks.finish_step()
            self._norms, self._rates_used = [], {}
            warnings.warn(
                "zero_grad() came before step(), and with in_backward=True it cannot take back the updates "
                "that backward() has made; to skip a step, decide before backward().",
                stacklevel=2,
            )
        super().zero_grad(set_to_none)

    @torch._disable_dynamo
    def _update_in_backward(self, parameter: Tensor, index: int, position: int) -> None:
        group = self.param_groups[index]
        with torch.no_grad():
            self._take_step([(group, position, [parameter])])
        if not isinstance(group["lr"], Tensor):
            self._rates_used[index] = group["lr"]

    def _take_step(self, selections: Iterable[_Selection]) -> None:
        """Check all parameters and group them into launches, and only then write anything."""
        launches: list[tuple[list[ParameterState], Formats, Hyperparameters]] = []
        alone: list[tuple[ParameterState, tuple[int, int] | None, dict[str, Any]]] = []
        states: list[tuple[Tensor, State]] = []
        strided: list[tuple[Tensor, Tensor]] = []
        empty_counts: list[Tensor] = []
        stepped = []
        for group, first, parameters in selections:
            state_format, batches = group["state_format"], defaultdict(list)
            factors, guarded = group["second_moment"] != "full", group["in_backward"]
            for position, parameter in enumerate(parameters, first):
                if (grad := parameter.grad) is None:
                    continue
                weight, held = parameter, False
                if type(parameter) not in _PLAIN_TYPES or type(grad) is not Tensor:
                    held, grad = type(parameter) is Fp8Weight, _own_memory(grad, parameter)
                    weight = parameter if held else _own_memory(parameter, parameter)
                    if held and weight.shape[1] % BLOCK:
                        raise UsageError(
                            "AdamW cannot update a weight held as FP8 whose width is not a "
                            f"multiple of {BLOCK}; use octavo.te's FusedAdam with master_weights=True."
                        )
                    if (factors or guarded) and is_dtensor(parameter):
                        raise UsageError(_NOT_SHARDED)
                _check_tensors(weight, grad)
                state, shape = self.state.get(parameter), matrix_shape(weight.shape) if factors else None
                if not state or not _fits(state, weight, state_format, shape):
                    state = self._usable_state(state, parameter, weight, group, position)
                    states.append((parameter, state))
                stepped.append(parameter)
                if weight.numel() == 0:  # an empty shard counts its steps like the others
                    empty_counts.append(state["step"])
                    continue
                if not weight.is_contiguous():
                    strided.append((weight, weight.contiguous()))
                    weight = strided[-1][1]
                moments = state["exp_avg"], state["exp_avg_sq"]
                fields = weight, grad.contiguous(), *moments, state["step"], position
                if held or shape or guarded:
                    alone.append((ParameterState(*fields), shape, group))
                    continue
                # `tuple.__new__` avoids the Python call of a NamedTuple's constructor.
                batches[weight.device, weight.dtype, grad.dtype].append(tuple.__new__(ParameterState, fields))
            for (device, *dtypes), batch in batches.items():
                launches.append((batch, Formats(state_format, *dtypes), self._settings(group, device)))

        self.state.update(states)
        for batch, kind, settings in launches:
            update(batch, kind, settings)
        for own, shape, group in alone:
            limit = (group["max_grad_norm"] or math.inf) if group["in_backward"] else None
            settings = self._settings(group, own.grad.device)
            if (norm := update_alone(own, shape, group["state_format"], settings, limit)) is not None:
                self._norms.append(norm)
        for count in empty_counts:
            found_inf = _on_device(getattr(self, "found_inf", None), count.device)
            count.add_(1 if found_inf is None else found_inf.reshape(()) == 0)
        for weight, contiguous in strided:
            weight.copy_(contiguous)
        torch.autograd.graph.increment_version(stepped)

    def _usable_state(
        self, state: State | None, parameter: Tensor, weight: Tensor, group: dict[str, Any], position: int
    ) -> State:
        """Create a parameter's state, or convert it after a change of device or format."""
        require_choice("state_format", state_format := group["state_format"], STATE_DTYPES)
        require_choice("second_moment", group["second_moment"], STATE_VERSIONS)
        group["state_version"], shape = STATE_VERSIONS[group["second_moment"]], _factored_as(weight, group)
        if not state:
            return initial_state(weight, state_format, shape)
        return loaded_state(state, weight, state_format, shape, f"parameter {position}")

    def _settings(self, group: dict[str, Any], device: torch.device) -> Hyperparameters:
        """Return a group's hyperparameters, with the loss scale and overflow flag from `GradScaler`."""
        lr, (beta1, beta2) = group["lr"], group["betas"]
        return Hyperparameters(
            lr.to(device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr),
            float(beta1),
            float(beta2),
            float(group["eps"]),
            float(group["weight_decay"]),
            group["maximize"],
            _on_device(getattr(self, "grad_scale", None), device),
            _on_device(getattr(self, "found_inf", None), device),
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state in the form of PyTorch's optimizers.

        The moments of a DTensor parameter are DTensors too. If they are kept in FP8, they are returned in
        BF16, which can be resharded.
        """
        live = self.state
        self.state = defaultdict(dict)
        try:
            for parameter, state in live.items():
                sharded = state and is_dtensor(parameter)
                self.state[parameter] = portable_state(state, parameter) if sharded else state
            return super().state_dict()
        finally:
            self.state = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state, and convert it to this optimizer's `state_format` and `second_moment`.

        Args:
            state_dict: The state of Octavo's AdamW in any format, or of `torch.optim.AdamW`.

        Raises:
            UsageError: If the state is not AdamW's, does not fit the parameters, is damaged or is from a
                newer Octavo. Nothing is changed then.
        """
        loaded: dict[Tensor, State] = {}

        def take_state(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            """Convert the moments here and leave PyTorch only the groups, since it would cast the moments."""
            groups = self._loaded_groups(saved)
            for group, saved_group in zip(self.param_groups, groups, strict=True):
                for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                    if state := saved["state"].get(key):
                        name, shape = f"parameter {key!r}", _factored_as(parameter, group)
                        loaded[parameter] = loaded_state(state, parameter, group["state_format"], shape, name)
            return {"state": {}, "param_groups": groups}

        _require_state_dict(state_dict)
        # The work is done in hooks, so that a user's own hooks run before and after it.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(dict(state_dict))

    def _loaded_groups(self, saved: dict[str, Any]) -> list[dict[str, Any]]:
        """Check the saved groups against this optimizer's, and return them with its `state_format`."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        own_sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != own_sizes:
            raise UsageError(
                f"The state has groups of {sizes} parameters and this optimizer {own_sizes}; "
                "build it as the saved one was built."
            )
        groups = []
        for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
            if (version := group.get("state_version", 1)) not in STATE_VERSIONS.values():
                raise UsageError(
                    f"This optimizer state has format version {version!r} and this Octavo reads "
                    f"up to {max(STATE_VERSIONS.values())}; upgrade Octavo."
                )
            is_decoupled = group.get("decoupled_weight_decay", True)
            if "betas" not in group or (not is_decoupled and group["weight_decay"]):
                raise UsageError("This is not AdamW's state; load it into the optimizer that saved it.")
            merged = own | group | {name: own[name] for name in _NOT_LOADED}
            _check_options(merged)
            groups.append({name: value for name, value in merged.items() if name not in _PYTORCH_ONLY})
        return groups


def _require_state_dict(saved: Any) -> None:
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if not (
        isinstance(groups, list | tuple)
        and isinstance(saved.get("state"), Mapping)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    ):
        raise UsageError("This has no 'state' and 'param_groups', so it is not an optimizer's state_dict().")


def _check_options(group: dict[str, Any]) -> None:
    require_choice("state_format", group["state_format"], STATE_DTYPES)
    require_choice("second_moment", group["second_moment"], STATE_VERSIONS)
    require_flag("maximize", group["maximize"])
    require_flag("in_backward", group["in_backward"])
    if (limit := group["max_grad_norm"]) is not None:
        if not _is_below(limit, math.inf) or limit == 0:
            raise UsageError(f"max_grad_norm must be a positive number such as 1.0, or None, not {limit!r}.")
        if not group["in_backward"]:
            raise UsageError(
                "max_grad_norm is for in_backward=True; otherwise call clip_grad_norm_ before step()."
            )
    if group.get("amsgrad"):
        raise UsageError("Octavo's AdamW has no amsgrad, which needs a third moment; use torch.optim.AdamW.")
    betas = group["betas"]
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(_is_below(b, 1) for b in betas):
        raise UsageError(f"betas must be two numbers from 0 to below 1, such as (0.9, 0.999), not {betas!r}.")
    for name in ("lr", "eps", "weight_decay"):
        if not _is_below(group[name], math.inf):
            raise UsageError(f"{name} must be one finite number that is not negative, not {group[name]!r}.")
    if group["in_backward"] and group["eps"] == 0:
        raise UsageError("With eps=0 a zero gradient gives NaN, which in_backward keeps out; use eps=1e-8.")


def _factored_as(parameter: Tensor, group: dict[str, Any]) -> tuple[int, int] | None:
    return matrix_shape(parameter.shape) if group["second_moment"] == "factored" else None


def _is_below(number: Any, limit: float) -> bool:
    """Whether `number` is a single number that is at least 0 and below `limit`."""
    single = isinstance(number, Real) or (isinstance(number, Tensor) and number.numel() == 1)
    return single and 0 <= float(number) < limit


def _own_memory(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return this rank's part of `tensor` as a tensor whose memory a kernel can use."""
    if isinstance(tensor, FreedGradient):  # an older optimizer still has hooks on the parameter
        raise UsageError(GONE)
    local = local_part(tensor, parameter)
    if type(local).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TensorError(
            f"Octavo's AdamW writes to a tensor's own memory, and a {type(local).__name__} is only a "
            "wrapper; give such parameters to torch.optim.AdamW."
        )
    return local


def _check_tensors(weight: Tensor, grad: Tensor) -> None:
    """Raise TensorError unless the kernels can safely use the raw addresses of both tensors."""
    if weight.dtype not in _DTYPES or grad.dtype not in _DTYPES:
        raise TensorError(
            f"Octavo's AdamW trains float32 and bfloat16, not a {weight.dtype} parameter with a {grad.dtype} "
            "gradient; keep the parameters in float32 and use torch.autocast."
        )
    if grad.layout != torch.strided:
        raise TensorError("AdamW takes dense gradients; use sparse=False, or torch.optim.SparseAdam.")
    if grad.shape != weight.shape or grad.device != weight.device:
        raise TensorError(
            f"A parameter of shape {list(weight.shape)} on {weight.device} has a gradient of shape "
            f"{list(grad.shape)} on {grad.device}; clear the gradients after changing a parameter."
        )
    if not (weight.untyped_storage().nbytes() and grad.untyped_storage().nbytes()) and weight.numel():
        raise TensorError(
            "A parameter's memory was freed, as FSDP frees gathered weights; "
            "build the optimizer after fully_shard."
        )


def _fits(state: State, weight: Tensor, state_format: str, factored_as: tuple[int, int] | None) -> bool:
    """Whether the kernels can use `state` as it is for this weight and format."""
    first, second, step = state["exp_avg"], state["exp_avg_sq"], state["step"]
    dtype, shape = STATE_DTYPES.get(state_format), moment_shape(weight.shape, state_format)
    return (
        first.dtype is dtype
        and first.shape == shape
        and second.dtype is (torch.float32 if factored_as else dtype)
        and second.shape == ((sum(factored_as) + 1,) if factored_as else shape)
        and first.device == second.device == step.device == weight.device
        and step.dtype is torch.float32
        and first.is_contiguous()
        and second.is_contiguous()
    )


def _on_device(number: Tensor | None, device: torch.device) -> Tensor | None:
    return None if number is None else number.to(device, torch.float32, non_blocking=number.is_cpu)
