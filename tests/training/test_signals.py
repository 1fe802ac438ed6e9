import signal

import pytest

from octavo.training.signals import held_signals


def test_the_first_ctrl_c_waits_and_the_second_does_not():
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with held_signals() as received:
            signal.raise_signal(signal.SIGINT)
            assert received == [signal.SIGINT]
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, inherited)
