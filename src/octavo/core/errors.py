"""The errors that Octavo raises, and the wording that they share."""

import difflib
import warnings
from collections.abc import Collection


class OctavoError(Exception):
    """The base of every error that Octavo raises. The message is one line: the cause and the way out.

    Docstrings also name two subclasses. A `UsageError` is a `ValueError` too, and a `TensorError` is a
    `TypeError` and a `RuntimeError`. Catch either of them as `octavo.OctavoError`.
    """


class UsageError(OctavoError, ValueError):
    """An argument, option or file that Octavo cannot use."""


class TensorError(OctavoError, TypeError, RuntimeError):
    """A tensor of the wrong type, shape or device.

    It derives from the errors that PyTorch's own layers raise, so code that catches those keeps working.
    """


def require_choice(what: str, given: object, known: Collection[str]) -> None:
    """Raise unless `given` is one of `known`, listing them and the nearest."""
    if isinstance(given, str) and given in known:
        return
    nearest = difflib.get_close_matches(str(given).lower(), list(known), n=1, cutoff=0.3)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise UsageError(f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(known)}.")


def require_integer(what: str, given: object, least: int, most: int) -> None:
    if isinstance(given, bool) or not isinstance(given, int) or not least <= given <= most:
        raise UsageError(f"{what} must be a whole number from {least} to {most}, not {given!r}.")


def require_flag(what: str, given: object) -> None:
    if not isinstance(given, bool):
        raise UsageError(f"{what} must be True or False, not {given!r}.")


def reason(error: BaseException) -> str:
    """Return the first line of another library's error, to quote in a one-line message."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0].rstrip(".: ")


def warn_private_api(
    library: str, version: str, feature: str, consequence: str, error: BaseException
) -> None:
    """Say that a private API of another library has changed, and what the public route costs."""
    warnings.warn(
        f"Octavo cannot use {feature} in {library} {version} ({type(error).__name__}: {reason(error)}), "
        f"so {consequence}. Upgrade Octavo, or use a version that its README lists.",
        stacklevel=2,
    )
