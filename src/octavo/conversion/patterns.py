"""Matches the glob patterns with which users name layers."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from octavo.core.errors import UsageError


def checked_patterns(option: str, given: Any) -> list[str]:
    """Return one pattern or several as a list. Raise UsageError, naming `option`, for anything else."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = list(given) if several else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f"{option} takes glob patterns such as '*.q_proj', not {pattern!r}.")
    return patterns


def matches(names: Sequence[str], pattern: str, inside: bool = True) -> bool:
    """Whether any of one module's `names` matches. With `inside`, an enclosing module's match counts too."""
    patterns = (pattern, pattern + ".*") if inside else (pattern,)
    return any(fnmatchcase(name, each) for name in names for each in patterns)
