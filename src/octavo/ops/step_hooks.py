"""Listeners to every optimizer's step, which any thread may add or remove at any time.

PyTorch's table of global hooks must not change while another thread steps. So it gets one entry for each
end of a step, on import, and the listeners lie in tuples that are replaced whole.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Listener:
    hook: "StepHook"
    function: Callable[..., object]

    def remove(self) -> None:
        with _lock:
            self.hook.listeners = tuple(other for other in self.hook.listeners if other is not self)


class StepHook:
    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()

    def add(self, function: Callable[..., object]) -> Listener:
        """`function` is given the optimizer, and its step's arguments and keywords."""
        listener = Listener(self, function)
        with _lock:
            self.listeners += (listener,)
        return listener

    def __call__(self, *arguments: Any) -> None:
        for listener in self.listeners:
            listener.function(*arguments)


before_step, after_step = StepHook(), StepHook()
register_optimizer_step_pre_hook(before_step)
register_optimizer_step_post_hook(after_step)
