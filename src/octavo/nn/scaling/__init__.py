"""Scaling state: amax histories, delayed scales, RNG state, and the step hook that advances them."""

from octavo.nn.scaling.state import Scaling

__all__ = ["Scaling"]  # pickles name it here
