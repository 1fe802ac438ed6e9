"""Checks and parses the numbers that users give."""

import math
import re
from decimal import Decimal

from octavo.core.errors import UsageError

_COUNT = re.compile(r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*([kmbgt]?)", re.ASCII)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
LARGEST_COUNT = 10**21


def require_number(what: str, given: object, least: float = 0.0, most: float = math.inf) -> None:
    """Raises UsageError, naming the argument as `what`, unless `given` is a number within the bounds."""
    number = isinstance(given, int | float) and not isinstance(given, bool)
    if not (number and least <= given <= most):  # type: ignore[operator]
        bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise UsageError(f"{what} must be a number {bounds}, not {given!r}.")


def parse_count(what: str, given: object) -> int:
    """Returns the positive whole number that `given` spells, such as `10B`, `1e10` or `10_000_000_000`."""
    if match := _COUNT.fullmatch(str(given).strip().lower().replace("_", "")):
        count = Decimal(match[1]).scaleb(_POWERS[match[2]])
        if 1 <= count <= LARGEST_COUNT and count == count.to_integral_value():
            return int(count)
    raise UsageError(f"{what} must be a positive whole count such as 10B, 1e10 or 10_000, not {given!r}.")
