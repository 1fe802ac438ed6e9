"""Copies of another library's functions that differ in a few names. The originals are never patched."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

Function = Callable[..., Any]


class _Overlay(dict[str, Any]):
    """Globals that differ from a module's in a few names, and follow it in the rest."""

    def __init__(self, beneath: dict[str, Any], changed: Mapping[str, Any]) -> None:
        super().__init__(changed, __name__=beneath.get("__name__"))
        self._beneath = beneath

    def __missing__(self, name: str) -> Any:
        return self._beneath[name]


def _copy(function: Any, code: types.CodeType, scope: dict[str, Any], closure: Any) -> Function:
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_body(function: Any, body: Function) -> Function | None:
    """`body` inside the decorators of `function`. None if one is not a plain closure."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return body
    try:
        holds_inner = [cell.cell_contents is inner for cell in function.__closure__]
    except (AttributeError, TypeError, ValueError):
        return None
    if not any(holds_inner) or (replacement := with_body(inner, body)) is None:
        return None
    cells = zip(function.__closure__, holds_inner, strict=True)
    closure = tuple(types.CellType(replacement) if holds else cell for cell, holds in cells)
    return _copy(function, function.__code__, function.__globals__, closure)


def rebuilt(function: Any, globals_: Mapping[str, Any], renamed: Mapping[str, str]) -> Function | None:
    """`function`, with other values for some globals and other names for some attributes."""
    body = inspect.unwrap(function)
    code = body.__code__.replace(co_names=tuple(renamed.get(name, name) for name in body.__code__.co_names))
    return with_body(function, _copy(body, code, _Overlay(body.__globals__, globals_), body.__closure__))


def is_from(function: Any, *packages: str) -> bool:
    """Whether the function and all its decorators were written in these packages."""
    if not isinstance(function, types.FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    is_own = function.__globals__.get("__name__", "").startswith(packages)
    return is_own and (inner is None or is_from(inner, *packages))
