import pytest

from octavo.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("step", "steps", "share"),
    [(1, 100, 0.1), (10, 100, 1), (55, 100, 0.55), (100, 100, 0.1), (1, 1, 1), (1000, 10**6, 1)],
)
def test_the_rate_warms_up_then_decays_to_a_tenth(step, steps, share):
    assert learning_rate(step, steps, peak=2.0) == pytest.approx(2.0 * share)
