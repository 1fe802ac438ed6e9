"""Octavo's process-wide PyTorch hooks. Each is registered only while something listens to it.

PyTorch raises if its table of hooks changes while it is being walked, as another thread may be doing. So all
listeners share one entry in each table, and they can come and go at any time.
"""

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from octavo.kernels.runtime.torch_internals import compile_context

_lock = threading.RLock()  # re-entrant, since the garbage collector may remove a listener at any point
_keys = itertools.count()


class Listener:
    """A function that a hook calls, until `remove()` is called or nothing refers to the listener."""

    def __init__(self, function: Callable[..., object], forget: Callable[[int], None], key: int) -> None:
        self.function, self._forget = function, weakref.finalize(self, forget, key)

    def remove(self) -> None:
        self._forget()


class ProcessHook:
    """One entry in one of PyTorch's global hook tables."""

    def __init__(self, register: Callable[..., Any]) -> None:
        self._register = register
        self._handle: Any = None
        self._listeners: dict[int, weakref.ref[Listener]] = {}

    def add(self, function: Callable[..., object]) -> Listener:
        """Call `function` with the hook's arguments for as long as the returned listener is kept."""
        listener = Listener(function, self._forget, key := next(_keys))
        with _lock:
            self._listeners[key] = weakref.ref(listener)
            self._handle = self._handle or self._register(self)
        return listener

    def _forget(self, key: int) -> None:
        with _lock:
            del self._listeners[key]
            if torch.compiler.is_compiling() or compile_context():
                return  # Dynamo may have read the entry, and fails if it then goes
            # A walk over a table with one entry cannot notice a change. Beside other libraries' hooks the
            # idle entry stays, or a garbage collection during one of them would make the caller's step fail.
            if not self._listeners and len(self._handle.hooks_dict_ref()) <= 1:
                handle, self._handle = self._handle, None
                handle.remove()

    def __call__(self, *arguments: Any) -> None:
        for reference in self._listeners.copy().values():
            if (listener := reference()) is not None:
                listener.function(*arguments)


def _register_for_eager_code(hook: ProcessHook) -> Any:
    """Dynamo would guard on the listeners, and fail if one were garbage-collected while it compiles."""

    def unless_traced(*arguments: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            hook(*arguments)

    return register_module_module_registration_hook(unless_traced)


before_step = ProcessHook(register_optimizer_step_pre_hook)
after_step = ProcessHook(register_optimizer_step_post_hook)
before_setting_submodule = ProcessHook(_register_for_eager_code)
