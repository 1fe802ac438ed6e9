"""Adapts PyTorch's `GradScaler` to delayed scaling."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState

from octavo.core.errors import UsageError, require_flag, require_integer
from octavo.nn.scaling import step_hook
from octavo.nn.scaling.delayed import discard_amaxes, follow_loss_scale
from octavo.nn.scaling.state import Scaling
from octavo.optim.overflow import Overflow, Trace, first_overflow


class LossScaler(torch.amp.GradScaler):
    """A `torch.amp.GradScaler` that works with delayed scaling, on whichever device the loss is on.

    A step that overflows is skipped and stays out of the amax histories, and `overflow` says where it began.
    When the loss scale changes, the gradients' amax histories are rescaled to match.

    Args:
        model: If given, each layer's output and that output's gradient are checked too, so that `overflow`
            can name the first layer. This reads them once more.
        init_scale: The loss scale to start with.
        growth_factor: What the scale is multiplied by after `growth_interval` steps without an overflow.
        backoff_factor: What the scale is multiplied by after an overflow.
        growth_interval: The number of steps without an overflow before the scale grows.
        enabled: With False, nothing is scaled or checked.

    Raises:
        UsageError: If `model` is not a module, or a number is out of range.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise UsageError(f"LossScaler takes the model or nothing, not {model!r}; it needs no device.")
        _require_between("init_scale", init_scale, 0, torch.finfo(torch.float32).max)
        _require_between("growth_factor", growth_factor, 1, math.inf)
        _require_between("backoff_factor", backoff_factor, 0, 1)
        require_integer("growth_interval", growth_interval, 1, 2**31 - 1)
        require_flag("enabled", enabled)
        super().__init__("cpu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._begin(model if enabled else None)

    def _begin(self, model: nn.Module | None) -> None:
        """Create the state that copies and pickles leave out."""
        self._trace = Trace(model)
        self._scalings: dict[int, Scaling] = {}
        self._found_infs: list[Tensor] = []
        self._finished: tuple[list[Tensor], list[Any]] = ([], [])

    @property
    def overflow(self) -> Overflow | None:
        """Where the latest step overflowed, or None if it did not. Reading it waits for the device."""
        found_infs, observations = (
            (self._found_infs, self._trace.observations()) if self._found_infs else self._finished
        )
        return first_overflow(observations) if any(found_inf.item() for found_inf in found_infs) else None

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        """Adopt the device of the first loss."""
        self._device = dev.type
        super()._lazy_init_scale_growth_tracker(dev)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divide the gradients by the loss scale and check them. Call it before clipping, as in PyTorch.

        The overflow is located here, since clipping would spread a NaN to all gradients.

        Args:
            optimizer: The optimizer whose gradients to unscale.

        Raises:
            UsageError: If no loss has been scaled yet.
            RuntimeError: If it was already called for this optimizer since the last `update`.
        """
        if not self._enabled:
            return
        if self._scale is None:
            raise UsageError("No loss has been scaled yet; call scaler.scale(loss).backward() first.")
        super().unscale_(optimizer)
        self._trace.see_gradients(optimizer)
        scalings = step_hook.scalings_stepped_by(optimizer)
        self._scalings |= {id(scaling): scaling for scaling in scalings}
        for found_inf in self._found_inf_per_device(optimizer).values():
            self._found_infs.append(found_inf.clone())  # `update` adds these flags up in place
            discard_amaxes(scalings, found_inf)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Unscale the gradients if that is still needed, and step the optimizer unless they overflowed.

        Args:
            optimizer: The optimizer to step.
            *args, **kwargs: Passed on to `optimizer.step`.

        Returns:
            What `optimizer.step` returned, or None if it was not called.

        Raises:
            UsageError: If a `closure` is given, or no loss has been scaled yet.
        """
        if self._enabled and self._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY:
            if "closure" in kwargs:
                raise UsageError("A loss scaler cannot take a closure; call backward before step.")
            self.unscale_(optimizer)
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the loss scale after a step, and rescale the gradients' amax histories to match.

        Args:
            new_scale: A scale to set in place of the automatic one.

        Raises:
            UsageError: If `new_scale` is a number that is not positive and finite.
        """
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("update")
        if isinstance(new_scale, int | float):
            _require_between("new_scale", new_scale, 0, torch.finfo(torch.float32).max)
            new_scale = float(new_scale)
        before = scale.clone()
        super().update(new_scale)
        if not (scale.is_cpu and scale == before):
            follow_loss_scale(list(self._scalings.values()), torch.where(scale > 0, scale / before, 1.0))
        self._finished, self._found_infs = (self._found_infs, self._trace.finish_step()), []

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the hooks and the current step's records, so a copy does not watch the model."""
        own = ("_trace", "_scalings", "_found_infs", "_finished")
        return {name: value for name, value in super().__getstate__().items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._begin(None)


def _require_between(what: str, given: object, low: float, high: float) -> None:
    if isinstance(given, bool) or not isinstance(given, int | float) or not low < given < high:
        raise UsageError(f"{what} must be a number above {low} and below {high:g}, not {given!r}.")
