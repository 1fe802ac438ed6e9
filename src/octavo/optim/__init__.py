"""An AdamW with 8-bit state, and a loss scaler that works with delayed scaling."""

from octavo.optim.adamw import AdamW
from octavo.optim.loss_scaler import LossScaler

__all__ = ["AdamW", "LossScaler"]
