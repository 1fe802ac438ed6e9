"""Every use of transformers' code objects and private hooks.

Fusion reads the bytecode of a module's `forward` to learn what it depends on, and runs copies of it that
differ in a few names. The originals are never patched. transformers promises neither, and Python's bytecode
changes between versions. So where an assumption fails, Octavo warns once and the module's own `forward` runs.
"""

import dis
import functools
import inspect
import platform
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from octavo.core.errors import warn_private_api

Function = Callable[..., Any]


class _Overlay(dict[str, Any]):
    """Globals that override a few of a module's names, and look up all others in the module as it is now."""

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
    """Return `body` wrapped in the decorators of `function`, or None if one is not a plain closure."""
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
    """Return a copy of `function` with other values for some globals and other names for some attributes."""
    body = inspect.unwrap(function)
    code = body.__code__.replace(co_names=tuple(renamed.get(name, name) for name in body.__code__.co_names))
    return with_body(function, _copy(body, code, _Overlay(body.__globals__, globals_), body.__closure__))


def is_from(function: Any, *packages: str) -> bool:
    """Whether the function and all its decorators were written in these packages."""
    if not isinstance(function, types.FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    is_own = defining_module(function).startswith(packages)
    return is_own and (inner is None or is_from(inner, *packages))


def defining_module(function: Any) -> str:
    """Return the name of the module whose globals `function` uses, which `functools.wraps` does not hide."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def names_in(function: Any) -> set[str]:
    """Return the globals and attributes that the body of `function` names, beneath its decorators."""
    return set(inspect.unwrap(function).__code__.co_names)


def globals_named(function: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return the present values of those globals among `names` that the body of `function` uses."""
    body = inspect.unwrap(function)
    used = body.__globals__.keys() & names_in(body) if isinstance(body, types.FunctionType) else ()
    return {name: body.__globals__[name] for name in names if name in used}


def does_arithmetic(function: Any) -> bool:
    """Whether the body of `function` has a binary operator other than indexing."""
    steps = dis.get_instructions(inspect.unwrap(function).__code__)
    return any(step.opname == "BINARY_OP" and step.argrepr != "[]" for step in steps)


class CodeFacts(NamedTuple):
    """What a function's bytecode shows, including that of the functions nested in it."""

    names: frozenset[str]  # all globals and attributes that it may look up
    on_self: frozenset[str]  # the attributes that it may look up on its first argument
    strings: frozenset[str]  # its string constants, which may be keys of a dict
    branches: bool


@functools.cache
def read_code(code: types.CodeType) -> CodeFacts:
    """Return the names, strings and branches in `code`."""
    first, steps = code.co_varnames[:1] if code.co_argcount else (), list(_instructions(code))
    on_self = {
        step.argval
        for before, step in zip(steps, steps[1:], strict=False)  # noqa: RUF007
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and before.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD"))
        and (before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)) == first
    }
    names = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
    strings = frozenset(own.argval for own in steps if own.opname == "LOAD_CONST" and type(own.argval) is str)
    # With `getattr` or `hasattr`, any string in the code may name an attribute.
    by_string = frozenset(filter(str.isidentifier, strings if names & {"getattr", "hasattr"} else ()))
    return CodeFacts(
        names | by_string,
        by_string | on_self,
        strings,
        any("JUMP" in step.opname or step.opname in ("COMPARE_OP", "CONTAINS_OP") for step in steps),
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _sample(self: Any, x: Any) -> Any:
    """Serve as the known code on which `can_read_code` tries the functions above."""
    return abs(self.before) + x if x else None


@functools.cache
def can_read_code() -> bool:
    """Whether the functions above understand this interpreter's bytecode. If not, it warns once."""
    try:
        facts = read_code(_sample.__code__)
        if (facts.on_self, facts.branches, does_arithmetic(_sample)) != ({"before"}, True, True):
            raise TypeError("its instructions have other names")
        copy: Any = rebuilt(_sample, {"abs": lambda value: 2 * value}, {"before": "after"})
        if copy(types.SimpleNamespace(after=3), 1) != 7:
            raise TypeError("a copied function ignores its new names")
    except Exception as error:
        consequence = "transformers' modules and all others run their own forward, unfused"
        warn_private_api("Python", platform.python_version(), "code objects", consequence, error)
        return False
    return True


def is_output_hook(hook: Any) -> bool:
    """Whether this is the hook that transformers leaves behind after collecting outputs once."""
    return is_from(hook, "transformers.") and hook.__name__ == "output_capturing_hook"


_output_hook_is_known = True


def is_idle_output_hook(hook: Any) -> bool:
    """Whether this is transformers' output hook, and the running call does not ask for what it collects."""
    global _output_hook_is_known
    if not (_output_hook_is_known and is_output_hook(hook)):
        return False
    try:
        key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
        return key not in (hook.__globals__["_active_collector"].get() or ())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        version = getattr(sys.modules.get("transformers"), "__version__", "")
        consequence = "decoder layers that have this hook run their own forward, module by module"
        warn_private_api("transformers", version, "the hook that collects outputs", consequence, error)
        _output_hook_is_known = False
        return False
