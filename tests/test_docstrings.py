"""Every public function and class documents each of its arguments."""

import enum
import inspect
import re

import pytest

import octavo
import octavo.te
import octavo.te.recipe

MODULES = [octavo, octavo.nn, octavo.nn.functional, octavo.optim, octavo.integrations, octavo.te]


def public_callables():
    for module in [*MODULES, octavo.te.recipe]:
        own = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            value = getattr(module, name)
            if callable(value) and not isinstance(value, enum.EnumType) and value is not octavo.OctavoError:
                yield pytest.param(value, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("value", list(public_callables()))
def test_the_docstring_names_every_argument(value):
    text = value.__doc__ or ""
    described = text.partition("Args:")[2]
    # A mixin has no arguments of its own, and shows those of `nn.Module`.
    parameters = () if value is octavo.LayerAdapter else inspect.signature(value).parameters
    names = [name for name in parameters if not name.startswith("_")]
    assert text
    assert [name for name in names if not re.search(rf"\b{name}\b", described)] == []
