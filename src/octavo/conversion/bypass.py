"""Finds the children whose weight a module's `forward` reads without calling them, by parsing its source.

Converting such a child has no effect, so `summary` points it out. The source also shows whether a subclass
of a convolution still runs its base class's `forward`.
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
    read, called = set[str | None](), set()
    for _, tree in _methods_used(getattr(cls, "_stock_class", cls)):
        read |= {_own_attribute(node.value) for node in _weights_read(tree)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                callee = node.func
                through_forward = isinstance(callee, ast.Attribute) and callee.attr in ("forward", "__call__")
                called.add(_own_attribute(callee.value if through_forward else callee))  # type: ignore[attr-defined]
    return frozenset(name for name in read - called if name)


@functools.cache
def defers_to_base(cls: type, base: type) -> bool:
    """Whether the class's `forward` leaves its weight to `super().forward`. Code without source does not."""
    methods = list(_methods_used(cls))
    own = [tree for (owner, _), tree in methods if owner not in base.__mro__]
    reads_weight = any(_own_attribute(node) for tree in own for node in _weights_read(tree))
    return (base, "forward") in dict(methods) and not reads_weight


def _weights_read(tree: ast.AST) -> list[ast.Attribute]:
    """Return each `.weight` of which the code uses more than the type or the shape."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    inspected = {node.value for node in attributes if node.attr in _NOT_VALUES}
    return [node for node in attributes if node.attr == "weight" and node not in inspected]


def _own_attribute(node: ast.AST) -> str | None:
    """Return `name` if the node is `self.name`, and otherwise None."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return node.attr
    return None


def _methods_used(cls: type) -> Iterator[tuple[tuple[type, str], ast.AST]]:
    """Yield the class, name and syntax tree of `forward` and each method that it uses, also by `super`."""
    waiting, seen = [("forward", cls.__mro__)], set()
    while waiting:
        name, bases = waiting.pop()
        owner = next((base for base in bases if name in vars(base)), None)
        if owner is None or (owner, name) in seen or (tree := _parsed(vars(owner)[name])) is None:
            continue
        seen.add((owner, name))
        yield (owner, name), tree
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
