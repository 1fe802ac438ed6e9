"""Splits a step's time among its phases, by hooks on the model, on autograd and on optimizers."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from octavo.insight.monitoring.hooks import Guard, Hook
from octavo.insight.operands import tensors_in
from octavo.kernels.runtime.backends import is_distributed
from octavo.ops.process_hooks import Listener, after_step, before_step

PHASES = ("data", "forward", "backward", "communication", "optimizer", "other")
MOST_MARKS = 2**14  # a loop that never calls `step` must not fill the memory
clock = time.perf_counter


class Mark(NamedTuple):
    """The start of a phase. On a GPU, `event` records when the device got there."""

    phase: str
    time: float
    event: Any


def split(marks: list[Mark]) -> dict[str, float]:
    """Returns the seconds in each phase. The last mark only ends the phase before it."""
    seconds = dict.fromkeys(PHASES, 0.0)
    for start, end in zip(marks, marks[1:], strict=False):  # noqa: RUF007
        on_device = start.event is not None and end.event is not None
        seconds[start.phase] += (
            start.event.elapsed_time(end.event) / 1e3 if on_device else end.time - start.time
        )
    return seconds


class Timeline:
    """Marks where each phase of a step starts.

    Time that no hook claims counts as "data" if a forward pass follows it, and otherwise as "other".
    """

    def __init__(self, device: torch.device, guard: Guard) -> None:
        self.device, self.guard = device, guard
        self.marks: list[Mark] = []
        self.tokens, self.saw_forward = 0, False
        self.held: list[str] = []  # phases that the user named, which silence the hooks
        self._in_backward = self._backward_ended = self._was_called = False
        self._add("other")
        self._unclaimed = True

    def attach(self, model: nn.Module) -> list[RemovableHandle | Listener]:
        def hook(function: Any) -> Any:
            return Hook(self.guard, function)

        return [
            model.register_forward_pre_hook(hook(self._forward_begins), with_kwargs=True, prepend=True),
            # Before FSDP's, so that its wait at the end of backward comes after our mark.
            model.register_forward_hook(hook(self._forward_ends), prepend=True),
            before_step.add(hook(self._optimizer_begins)),
            after_step.add(hook(lambda *_: self._enter(None))),
        ]

    def hold(self, phase: str) -> None:
        """Stays in `phase`, whatever the hooks see, until `release`."""
        self._enter(phase, forced=True)
        self.held.append(phase)

    def release(self) -> None:
        self.held.pop()
        self._enter(self.held[-1] if self.held else None, forced=True)

    def close_step(self) -> list[Mark]:
        """Returns the step's marks, and starts the next step at the last of them."""
        self._add(self.held[-1] if self.held else "other")
        marks, self.marks = self.marks, self.marks[-1:]
        self.tokens, self.saw_forward, self._in_backward, self._backward_ended = 0, False, False, False
        self._unclaimed, self._was_called = not self.held, False
        return marks

    def _enter(self, phase: str | None, forced: bool = False) -> None:
        """Starts a phase. With None, the time is unclaimed until a later hook knows what it was."""
        if (forced or not self.held) and len(self.marks) < MOST_MARKS:
            self._add(phase or "other")
            self._unclaimed, self._backward_ended = phase is None, False

    def _add(self, phase: str) -> None:
        event = None
        if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
        self.marks.append(Mark(phase, clock(), event))

    def _claim(self, phase: str) -> None:
        """Gives the current stretch of time to `phase`, if it is unclaimed."""
        if self._unclaimed:
            self.marks[-1] = self.marks[-1]._replace(phase=phase)

    def _forward_begins(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        """Starts the forward phase and counts the tokens. A call without gradients counts as "other"."""
        if self._in_backward:  # activation checkpointing of the whole model
            return
        is_first, self._was_called = not self._was_called, True
        if not torch.is_grad_enabled():
            if is_first:  # a step may begin by scoring its batch without gradients
                self._claim("data")
            self._enter("other")
            return
        self._claim("data")
        self._enter("forward")
        self.saw_forward = True
        if inputs := tensors_in((kwargs.get("input_ids"), args, kwargs)):
            self.tokens += _token_count(inputs[0])

    def _forward_ends(self, _: nn.Module, __: Any, output: Any) -> None:
        if self._in_backward:
            return
        if not torch.is_grad_enabled():
            self._enter(None)
        # The forward phase runs on through the loss, until a gradient comes back.
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(Hook(self.guard, self._backward_begins))

    def _backward_begins(self, _: Tensor) -> None:
        if not self._in_backward:
            self._in_backward = True
            self._enter("backward")
            self._after_backward(self._gradients_done)

    def _after_backward(self, function: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(Hook(self.guard, function))

    def _gradients_done(self) -> None:
        """Times DDP's or FSDP's wait for reductions, whose callbacks run between this one and the next."""
        if is_distributed():
            self._enter("communication")
            self._after_backward(self._backward_ends)
        else:
            self._backward_ends()

    def _backward_ends(self) -> None:
        self._enter(None)
        self._in_backward, self._backward_ended = False, True

    def _optimizer_begins(self, *_: object) -> None:
        if self._backward_ended:  # the time since backward went on unscaling and clipping
            self._claim("optimizer")
        self._enter("optimizer")


def _token_count(x: Tensor) -> int:
    """Counts the token ids, feature vectors or images in a model's input."""
    if not x.is_floating_point():
        return x.numel()
    return len(x) if x.ndim > 3 else x.shape[:-1].numel()
