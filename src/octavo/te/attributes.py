"""Lets scripts read and set a layer's options under Transformer Engine's attribute names.

A subclass may set one before it calls the constructor. The layer then stores the value itself, and the
constructor's argument replaces it, as in Transformer Engine.
"""

import warnings
from typing import Any

from octavo.te.module import Module

_NORM_FIELDS = {"eps": "eps", "zero_centered_gamma": "zero_centred"}


def _unwrapped(layer: Any, child: str) -> Any:
    """Return a child module without any wrappers around it, or None if the layer has no such child."""
    inner = vars(layer).get("_modules", {}).get(child)
    if inner is None or isinstance(inner, Module):
        return inner
    return next((own for own in inner.modules() if isinstance(own, Module)), inner)


def _stored(layer: Any, name: str) -> Any:
    if name not in vars(layer):
        raise AttributeError(name)
    return vars(layer)[name]


def forwarded(child: str, name: str) -> Any:
    """Return a property for the attribute `name` of a child module."""
    key = f"_{child}_{name}"

    def read(self: Any) -> Any:
        return _stored(self, key) if (inner := _unwrapped(self, child)) is None else getattr(inner, name)

    def assign(self: Any, value: object) -> None:
        if (inner := _unwrapped(self, child)) is None:
            vars(self)[key] = value
        else:
            setattr(inner, name, value)

    return property(read, assign)


def norm_option(name: str) -> Any:
    """Return a property for one option of a layer's `_norm`."""
    field = _NORM_FIELDS[name]

    def read(self: Any) -> Any:
        return getattr(self._norm, field) if "_norm" in vars(self) else _stored(self, name)

    def assign(self: Any, value: object) -> None:
        if "_norm" in vars(self):
            self._norm = self._norm._replace(**{field: value})
        else:
            vars(self)[name] = value

    return property(read, assign)


def fixed(name: str) -> Any:
    """Return a property for an option that only the constructor reads. A later change gives a warning."""

    def assign(self: Any, value: object) -> None:
        if vars(self).get("weight_names") and vars(self).get(name, value) != value:
            warnings.warn(
                f"Setting {name} does not change what a built octavo.te layer computes; build it anew.",
                stacklevel=3,
            )
        vars(self)[name] = value

    return property(lambda self: _stored(self, name), assign)
