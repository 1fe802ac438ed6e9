"""The errors that end a run early through no mistake in its options."""

import math

from octavo.core.errors import OctavoError


class DivergedError(OctavoError):
    """The loss or its gradient is no longer finite."""


class LostRankError(OctavoError):
    """Another process of a parallel run is gone."""


class StoppedError(OctavoError):
    """A signal ended the run, after a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise DivergedError(f"{what} is {value}, so the run stopped; try a lower --lr or a wider --recipe.")
