"""Finds the children whose weight a module's `forward` reads without calling them, by parsing its source.

Converting such a child has no effect, so `summary` points it out.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import FunctionType

_NOT_VALUES = ("dtype", "device", "shape", "size", "ndim", "dim", "numel", "requires_grad", "is_cuda")


@functools.cache
def bypassed_children(cls: type) -> frozenset[str]:
    """Return the names of the children that the class bypasses. Code without source shows none."""
    read, called = set(), set()
    for tree in _methods_used(getattr(cls, "_stock_class", cls)):
        inspected = {
            node.value
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and node.attr in _NOT_VALUES
        }
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                callee = node.func
                through_forward = isinstance(callee, ast.Attribute) and callee.attr in ("forward", "__call__")
                called.add(_own_attribute(callee.value if through_forward else callee))  # type: ignore[attr-defined]
            elif isinstance(node, ast.Attribute) and node.attr == "weight" and node not in inspected:
                read.add(_own_attribute(node.value))
    return frozenset(name for name in read - called if name)


def _own_attribute(node: ast.AST) -> str | None:
    """Return `name` if the node is `self.name`, and otherwise None."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return node.attr
    return None


def _methods_used(cls: type) -> Iterator[ast.AST]:
    """Yield the syntax trees of `forward` and of the methods that it uses, directly or through `super()`."""
    waiting, seen = [("forward", cls.__mro__)], set()
    while waiting:
        name, bases = waiting.pop()
        owner = next((base for base in bases if name in vars(base)), None)
        if owner is None or (owner, name) in seen or (tree := _parsed(vars(owner)[name])) is None:
            continue
        seen.add((owner, name))
        yield tree
        for node in ast.walk(tree):
            if own := _own_attribute(node):
                waiting.append((own, cls.__mro__))
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value).startswith("super("):
                waiting.append((node.attr, bases[bases.index(owner) + 1 :]))


def _parsed(method: object) -> ast.AST | None:
    if not isinstance(method, FunctionType):
        return None
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError, TypeError):
        return None
