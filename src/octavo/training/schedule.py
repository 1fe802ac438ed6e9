"""Sets the learning rate at each step: a linear warm-up, then a cosine decay."""

import math

MAX_WARM_UP_STEPS = 1000
FINAL_SHARE = 0.1


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Returns the rate at `step`, counted from 1. It warms up for a tenth of the run, and ends at peak/10."""
    warm_up = min(math.ceil(steps / 10), MAX_WARM_UP_STEPS)
    if step <= warm_up:
        return peak * step / warm_up
    remaining = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return peak * (FINAL_SHARE + (1 - FINAL_SHARE) * remaining)
