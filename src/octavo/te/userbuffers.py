"""Lets a script set up the overlap of GEMMs and communication, which changes no result and is left out."""

import enum
import warnings
from typing import Any


class UserBufferQuantizationMode(enum.Enum):
    """What a buffer of `initialize_ub` would hold."""

    NONE = "none"
    FP8 = "fp8"


def initialize_ub(*args: Any, **kwargs: Any) -> None:
    """Warn that communication will not overlap with GEMMs.

    Args:
        *args, **kwargs: Ignored.
    """
    warnings.warn(
        "octavo.te does not overlap communication with GEMMs, so initialize_ub and the ub_* arguments have "
        "no effect. The results are the same.",
        stacklevel=2,
    )


def destroy_ub() -> None:
    """Do nothing, since `initialize_ub` allocates nothing."""


def device_supports_multicast() -> bool:
    """Return False, since Octavo never multicasts."""
    return False
