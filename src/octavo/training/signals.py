"""Holds Ctrl-C and SIGTERM back until a step ends, where the state is whole and can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_HELD = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Yields a list that receives the first signal's number. A second signal acts at once."""
    received: list[int] = []
    # Python lets only the main thread handle signals.
    held = _HELD if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in held}

    def release() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def hold(number: int, frame: FrameType | None) -> None:
        received.append(number)
        release()

    for number in held:
        signal.signal(number, hold)
    try:
        yield received
    finally:
        release()
