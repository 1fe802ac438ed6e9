"""Timing a model's blocks, and choosing recipes and kernels for them."""

from octavo.tuning.plan import TuningPlan
from octavo.tuning.tune import tune

__all__ = ["TuningPlan", "tune"]
