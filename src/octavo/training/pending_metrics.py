"""Copies a step's loss and gradient norm to the host without making the step wait."""

import torch
from torch import Tensor

from octavo.training.errors import require_finite
from octavo.training.metrics import Metrics


class PendingMetrics:
    """A step's figures in transit. Only `metrics` waits, and not for work that was queued after the copy."""

    def __init__(self, step: int, lr: float, loss: Tensor, grad_norm: Tensor, skipped: bool) -> None:
        """Queues the copy. If the loss scaler `skipped` the step, its gradient need not be finite."""
        self.loss = loss
        self._step, self._lr, self._skipped = step, lr, skipped
        self._figures, self._copied = _queued_copy(torch.stack((loss, grad_norm)))

    def metrics(self) -> Metrics:
        """Waits for the copy and returns it. Raises DivergedError if a figure is not finite."""
        if self._copied is not None:
            self._copied.synchronize()
        loss, grad_norm = self._figures.tolist()
        require_finite(loss, f"The loss at step {self._step}")
        if not self._skipped:
            require_finite(grad_norm, f"The gradient norm at step {self._step}")
        return Metrics(self._step, loss, self._lr, None if self._skipped else grad_norm)


def _queued_copy(figures: Tensor) -> tuple[Tensor, torch.cuda.Event | None]:
    if not figures.is_cuda:
        return figures, None
    # PyTorch gives a non-blocking copy to the host pinned memory.
    on_host, copied = figures.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(figures.device))
    return on_host, copied
