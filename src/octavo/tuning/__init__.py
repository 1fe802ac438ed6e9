"""Times a model's blocks, and chooses recipes and kernels for them."""

from octavo.tuning.tune import tune
from octavo.tuning.tuning_plan import TuningPlan

__all__ = ["TuningPlan", "tune"]
