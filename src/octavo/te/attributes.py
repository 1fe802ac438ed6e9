"""Lets scripts read and set a layer's options under Transformer Engine's attribute names."""

import operator
from typing import Any

_NORM_FIELDS = {"eps": "eps", "zero_centered_gamma": "zero_centred"}


def forwarded(owner: str, name: str) -> Any:
    """Return a property for the attribute `name` of the inner module at the dotted path `owner`."""
    find = operator.attrgetter(owner)
    return property(
        lambda self: getattr(find(self), name), lambda self, value: setattr(find(self), name, value)
    )


def norm_option(name: str) -> Any:
    """Return a property for one option of a layer's `_norm`."""
    field = _NORM_FIELDS[name]

    def assign(self: Any, value: object) -> None:
        self._norm = self._norm._replace(**{field: value})

    return property(lambda self: getattr(self._norm, field), assign)
