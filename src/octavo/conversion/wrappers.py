"""Handles wrappers that other libraries have put on one module's `forward`.

Such a wrapper holds the method of the class that the module had then. When the class is swapped, the wrapper
must be pointed at the new method, or the old code would keep running.
"""

import functools
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from octavo.nn.transformers_internals import defining_module

# Wrappers from these packages only move and cast tensors, for mixed precision or device placement.
_TRANSPARENT = ("accelerate.", "torch.amp.")
_DEEPEST = 16


def runs_class_forward(module: nn.Module) -> bool:
    """Whether the class's `forward` is what computes the module's result."""
    attributes, target = vars(module), type(module).forward
    link = attributes.get("_old_forward" if "_hf_hook" in attributes else "forward")
    if link is None:
        return "forward" not in attributes
    for _ in range(_DEEPEST):
        if isinstance(link, MethodType) and link.__self__ is module:
            link = link.__func__
        if link is target:
            return True
        wrapper = link.func if isinstance(link, functools.partial) else link
        home = defining_module(wrapper) if type(wrapper) is FunctionType else type(wrapper).__module__
        if not home.startswith(_TRANSPARENT):
            break
        link = getattr(link, "__wrapped__", None)
    return False


def redirect(module: nn.Module, old: Any, new: Any) -> None:
    """Make the wrappers that hold the `forward` of the module's former class call the present one."""
    attributes, search = vars(module), _Redirection(module, old, new)
    if "forward" not in attributes:
        return
    for name, value in list(attributes.items()):
        if callable(value):
            attributes[name] = search.through(value, 0)
    # Accelerate leaves the bare method behind when it takes a wrapper off.
    if attributes["forward"] == MethodType(new, module):
        del attributes["forward"]


class _Redirection:
    """Searches closures, partials and objects for the old `forward`, and puts the new one in its place.

    An object that holds a method bound to this very module is changed in place. One that holds the bare
    function is copied, since a deep copy of the module shares it.
    """

    def __init__(self, module: nn.Module, old: Any, new: Any) -> None:
        self._module = module
        self._done: dict[int, tuple[Any, Any]] = {id(old): (old, new), id(new): (new, new)}

    def through(self, value: Any, depth: int) -> Any:
        """Return `value`, or a replacement for it if it leads to the old `forward`."""
        if id(value) not in self._done:
            if depth > _DEEPEST or isinstance(value, type | ModuleType | nn.Module | Tensor):
                return value
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._redirected(value, depth + 1)
        return self._done[id(value)][1]

    def _redirected(self, value: Any, depth: int) -> Any:
        """Search one method, function, partial, container or object, and rebuild it if a part changed."""
        if isinstance(value, MethodType):
            if value.__self__ is not self._module:
                owner = self.through(value.__self__, depth)
                return value if owner is value.__self__ else MethodType(value.__func__, owner)
            function = self.through(value.__func__, depth)
            return value if function is value.__func__ else MethodType(function, self._module)
        if isinstance(value, FunctionType):
            return self._function(value, depth)
        if isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords, vars(value)
            function, arguments, keywords, attributes = now = self.through(parts, depth)
            if now is not parts:
                value = functools.partial(function, *arguments, **keywords)
                vars(value).update(attributes)
            return value
        if type(value) in (tuple, list, dict):
            return self._container(value, depth)
        if type(table := getattr(value, "__dict__", None)) is dict and type(value).__new__ is object.__new__:
            # An object that is not callable may hold a wrapper, but a deeper search would reach too much.
            attributes = self._container(table, depth if callable(value) else max(depth, _DEEPEST - 1))
            if attributes is not table:
                value = object.__new__(type(value))
                vars(value).update(attributes)
        return value

    def _container(self, value: Any, depth: int) -> Any:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        changes = {key: now for key, item in items if (now := self.through(item, depth)) is not item}
        if not changes:
            return value
        if isinstance(value, tuple):
            return tuple(changes.get(index, item) for index, item in items)
        holder = value if all(map(self._is_own_method, changes.values())) else value.copy()
        for key, item in changes.items():
            holder[key] = item
        return holder

    def _function(self, function: FunctionType, depth: int) -> FunctionType:
        """Redirect the globals, closure and defaults of a function, and copy it if that is needed."""
        scope, cells = function.__globals__, list(function.__closure__ or ())
        for name in scope.keys() & function.__code__.co_names:
            if isinstance(held := scope[name], MethodType | dict | list):
                now = self.through(held, max(depth, _DEEPEST - 2))
                scope[name] = now if self._is_own_method(now) else held
        copied = False
        for index, cell in enumerate(cells):
            try:
                held = cell.cell_contents
            except ValueError:  # a variable that is not set yet
                continue
            if (now := self.through(held, depth)) is held:
                continue
            if self._is_own_method(now):
                cell.cell_contents = now
            else:
                cells[index], copied = CellType(now), True
        parts = function.__defaults__, function.__kwdefaults__, vars(function)
        defaults, keywords, attributes = now = self.through(parts, depth)
        if not copied and now is parts:
            return function
        copy = FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
        copy.__kwdefaults__ = keywords
        vars(copy).update(attributes)
        return copy

    def _is_own_method(self, value: object) -> bool:
        return isinstance(value, MethodType) and value.__self__ is self._module
