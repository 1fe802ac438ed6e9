"""Counts the places where one step makes the host wait for the GPU."""

import warnings
from collections import Counter
from typing import Any

import torch

_MESSAGE = "called a synchronizing CUDA operation"


class SyncCounter:
    """Counts host synchronisations from its creation until `stop`, by catching PyTorch's warnings of them."""

    def __init__(self) -> None:
        self.places: Counter[str] = Counter()
        self._mode, self._caught = torch.cuda.get_sync_debug_mode(), warnings.catch_warnings()
        self._caught.__enter__()
        self._shown = warnings.showwarning
        warnings.filterwarnings("always", f".*{_MESSAGE}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = self._show
        torch.cuda.set_sync_debug_mode(self._mode or "warn")

    def _show(
        self,
        message: Any,
        category: Any,
        filename: str,
        lineno: int,
        file: Any = None,
        line: str | None = None,
    ) -> None:
        if _MESSAGE in str(message):
            self.places[f"{filename}:{lineno}"] += 1
        else:
            self._shown(message, category, filename, lineno, file, line)

    def stop(self) -> dict[str, Any]:
        """Stops counting, and returns the count and the source line that synchronised most often."""
        torch.cuda.set_sync_debug_mode(self._mode)
        self._caught.__exit__(None, None, None)
        return {
            "count": self.places.total(),
            "place": max(self.places, key=self.places.__getitem__, default=None),
        }
