"""Wraps the monitor's hooks, so that they neither stop training nor travel with a copy of the model."""

from collections.abc import Callable
from typing import Any

import torch

Guard = Callable[..., None]  # calls a function with the given arguments, and turns any error into a warning


class Hook:
    """Calls `function` through `guard`, except while the compiler traces."""

    def __init__(self, guard: Guard | None = None, function: Callable[..., object] | None = None) -> None:
        self.guard, self.function = guard, function

    def __call__(self, *arguments: Any) -> None:
        # Traced into a graph, a hook would break it, or run once and never again.
        if not torch.compiler.is_compiling() and self.guard is not None:
            self.guard(self.function, *arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Gives a copy or a pickle of the model a hook that does nothing."""
        return Hook, ()
