"""Finds what a module's own code reads besides its input: attributes, children, methods and globals.

If one of those changes, the fused op may no longer compute what that code would. `guard.py` watches them.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Collection
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.nn.transformers_internals import CodeFacts, defining_module, read_code

# The types that are compared by value.
PLAIN = (bool, int, float, str, torch.dtype, type(None))
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The attributes that every module has are not watched. That includes `training`, as probes try both modes.
_MODULE_STATE = frozenset(vars(nn.Module()))
_DEEPEST = 6

# A root object, or None for the fused module, followed by the steps that lead from it to a value.
Path = tuple[Any, ...]


class Absent:
    """Stands for the value of a name that is not set."""


class Key(NamedTuple):
    """A step of a path that looks into a dict. Any other step is an attribute's name."""

    key: Any


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, PLAIN)


class Dependencies:
    """Everything that the `forward` of `cls` may read when it runs on `module`.

    Each value is listed twice: where it is stored, for the check in eager mode, and as a path, for
    torch.compile. A path ends in a constant, a function or a class, so layers that are built alike share
    compiled code.

    Args:
        module: The module to inspect.
        cls: The class whose `forward` is the module's own code.
        called: The children and parameters that the fused op uses too, whose contents therefore do not
            matter.
        also: Further attribute names to watch.
        helpers: Whether to follow calls into global functions. If not, only their identity is watched.

    Attributes:
        own: The module's instance attributes, by name.
        entries: A (dict, key, value) for each entry of another dict.
        attributes: An (owner, name, value) for each attribute of a class, a Python module or another object.
        lists: Each list with a copy of it, since a list may change in place.
        paths: The value at the end of each path.
        hooks: The hook tables of the children that the fused op never calls, which must stay empty.
        tensors: The names of the tensors that the code reads. Their values cannot be watched.
        branches: Whether any of the code compares or jumps.
    """

    def __init__(
        self,
        module: nn.Module,
        cls: type,
        called: Collection[str] = (),
        also: Collection[str] = (),
        helpers: bool = True,
    ) -> None:
        # The module's `__dict__` itself is not held, since that would make a reference cycle.
        self.own: dict[str, Any] = {}
        self.entries: dict[tuple[int, Any], tuple[dict[Any, Any], Any, Any]] = {}
        self.attributes: dict[tuple[int, str], tuple[object, str, Any]] = {}
        self.lists: list[tuple[list[Any], list[Any]]] = []
        self.paths: dict[Path, Any] = {}
        self.hooks: dict[Path, dict[int, Any]] = {}
        self.tensors: list[str] = []
        self.branches = False
        self._names, self._strings = set(also), set(also)
        self._dicts: list[tuple[Path, dict[Any, Any]]] = []
        self._seen: set[object] = set()
        self._helpers = helpers
        self._module((None,), module, cls, called)
        self._read_dicts()

    def enter(self, function: Any) -> None:
        """Add a global function that `helpers=False` left out, and those that it calls."""
        self._helpers = True
        self._function(function)
        self._read_dicts()

    def _read_dicts(self) -> None:
        """Watch those entries of the dicts seen so far whose keys appear as strings in the code."""
        while self._dicts:
            path, table = self._dicts.pop()
            for key in sorted(self._strings & table.keys()):
                self.entries[id(table), key] = table, key, table[key]
                self._value((*path, Key(key)), table[key])

    def _module(self, path: Path, module: nn.Module, cls: type, called: Collection[str] = ()) -> None:
        """Watch the children and instance attributes that the module's code may name."""
        methods = self._method(cls, "forward") - {"forward"}
        children, done = module._modules, {*_MODULE_STATE, *called, "forward"}
        # An attribute may be a function that reads further ones.
        while names := sorted((self._names | methods) - done):
            done.update(names)
            for name in names:
                if name in children:
                    self.entries[id(children), name] = children, name, children[name]
                    self._value((*path, name), children[name])
                elif name in vars(module) or (name in methods and name not in module._parameters):
                    self._instance_attribute(path, module, name)

    def _instance_attribute(self, path: Path, owner: object, name: str) -> None:
        """Watch one instance attribute, or its absence."""
        table = vars(owner)
        value = table.get(name, Absent)
        if len(path) == 1:
            self.own[name] = value
        else:
            self.entries[id(table), name] = table, name, value
        if value is not Absent:
            self._value((*path, name), value)
        elif not hasattr(type(owner), name):
            self.paths[*path, name] = Absent

    def _method(self, cls: type, name: str) -> set[str]:
        """Watch a class attribute, and return the names that its code may look up on the instance."""
        owners = [base for base in cls.__mro__ if name in vars(base) and base not in (nn.Module, object)]
        reached = {name}
        for index, base in enumerate(owners):
            value = vars(base)[name]
            if not isinstance(value, property | classmethod):
                self._attribute(base if index else cls, name)
            function = getattr(value, "fget", None) or getattr(value, "__func__", value)
            if not isinstance(function, FunctionType) or (code := self._function(function)) is None:
                break
            for other in sorted(code.on_self - reached):
                reached.add(other)
                if (cls, other) not in self._seen:
                    self._seen.add((cls, other))
                    reached |= self._method(cls, other)
            if "super" not in code.names:
                break
        return reached

    def _attribute(self, owner: Any, name: str) -> None:
        """Watch an attribute of a class or of a Python module."""
        if (id(owner), name) not in self.attributes:
            value = getattr(owner, name)
            self.attributes[id(owner), name] = owner, name, value
            if isinstance(value, FunctionType):
                self.paths[owner, name] = value
            else:
                self._value((owner, name), value)

    def _function(self, function: Any) -> CodeFacts | None:
        """Watch the closure and globals of a function, and return what its code shows."""
        body = inspect.unwrap(function)
        if not isinstance(body, FunctionType):
            return None
        code, source = read_code(body.__code__), sys.modules.get(defining_module(body))
        self._names |= code.names
        self._strings |= code.strings
        if body not in self._seen:
            self._seen.add(body)
            self.branches |= code.branches
            for cell in body.__closure__ or ():
                with contextlib.suppress(ValueError):  # a variable that is not set
                    if isinstance(held := cell.cell_contents, FunctionType):
                        self._function(held)
                    elif isinstance(held, PLAIN):
                        self.attributes[id(cell), "cell_contents"] = cell, "cell_contents", held
            if source is not None and vars(source) is body.__globals__:
                self._globals(source, code.names, True, set())
            else:  # code that `exec` made has no module to start a path from
                for name in code.names & body.__globals__.keys():
                    self.entries[id(body.__globals__), name] = body.__globals__, name, body.__globals__[name]
        return code

    def _globals(self, source: ModuleType, names: frozenset[str], is_own: bool, seen: set[object]) -> None:
        """Watch the named functions of a Python module, and its other values if it is the code's own."""
        seen.add(source)
        in_torch = source.__name__.partition(".")[0] == "torch"
        for name in sorted(names & vars(source).keys()):
            value = vars(source)[name]
            if isinstance(value, ModuleType):
                if value not in seen:
                    self._globals(value, names, False, seen)
            elif isinstance(value, FunctionType):
                self._attribute(source, name)
                if self._helpers and not in_torch and not _is_torchs(value):
                    self._function(value)
            elif is_own and not isinstance(value, type):
                self._attribute(source, name)

    def _value(self, path: Path, value: Any) -> None:
        """Watch the value at `path` according to its type, and whatever it leads to."""
        if _is_plain(value):
            self.paths[path] = list(value) if isinstance(value, list) else value
            if isinstance(value, list):
                self.lists.append((value, list(value)))
            elif isinstance(value, str):
                self._strings.add(value)
        elif isinstance(value, FunctionType | BuiltinFunctionType | type):
            self.paths[path] = value
            if isinstance(value, FunctionType) and not _is_torchs(value):
                self._function(value)
        elif isinstance(value, Tensor):
            self.tensors.append(str(path[-1]))
        elif isinstance(value, dict):
            self._dicts.append((path, value))
        elif len(path) > _DEEPEST:
            return
        elif isinstance(value, MethodType):
            self._value((*path, "__func__"), value.__func__)
        elif isinstance(value, functools.partial):
            self._strings |= value.keywords.keys()
            for part in ("func", "args", "keywords"):
                self._value((*path, part), getattr(value, part))
        elif isinstance(value, nn.Module):
            self._child(path, value)
        elif path[0] is None and hasattr(value, "__dict__"):
            self._settings(path, value)

    def _child(self, path: Path, child: nn.Module) -> None:
        """Watch a child that the fused op never calls: its class, its hooks and what its code reads."""
        cls = type(child)
        self.attributes[id(child), "__class__"] = child, "__class__", cls
        self.paths[*path, "__class__"] = cls
        self.entries[id(vars(child)), "forward"] = vars(child), "forward", vars(child).get("forward", Absent)
        self.hooks |= {(*path, name): vars(child)[name] for name in HOOKS}
        if isinstance(child, nn.Sequential | nn.ModuleList):
            self._names |= child._modules.keys()
            self.entries[id(child._modules), None] = child._modules, str(len(child)), Absent
        self._module(path, child, getattr(cls, "_stock_class", cls))

    def _settings(self, path: Path, owner: object) -> None:
        """Watch the named attributes of a plain object, such as a model's configuration."""
        for name in sorted(self._names):
            if isinstance(getter := getattr(getattr(type(owner), name, None), "fget", None), FunctionType):
                self._names |= read_code(getter.__code__).on_self
        for name in sorted(self._names):
            default = getattr(type(owner), name, Absent)
            if name in vars(owner) or _is_plain(default) or (default is Absent and name in self._strings):
                self._instance_attribute(path, owner, name)
                if name not in vars(owner) and default is not Absent:
                    self.paths[*path, name] = default


def _is_torchs(function: FunctionType) -> bool:
    return defining_module(function).partition(".")[0] == "torch"
