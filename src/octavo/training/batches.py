"""Brings this rank's part of each training batch to its device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from octavo.training.corpus import Corpus
from octavo.training.options import Options
from octavo.training.process_group import ProcessGroup


class Batch(NamedTuple):
    """This rank's token windows. A rank with no share of a batch runs one window with `counted` 0."""

    windows: torch.Tensor
    counted: int


def device_batches(
    corpus: Corpus, options: Options, group: ProcessGroup, device: torch.device, first_step: int
) -> Iterator[Batch]:
    """Returns the micro-batches of `first_step` and of every later step, in order, on `device`."""
    shares = (
        group.local_rows(batch)
        for step in range(first_step, options.steps + 1)
        for batch in corpus.training_batches(options, step)
    )
    if not options.prefetch:
        return (Batch(rows.to(device), count) for rows, count in shares)
    return _one_ahead(Batch(_queued_copy(rows, device), count) for rows, count in shares)


def _queued_copy(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queues a copy from pinned memory, since one from pageable memory may wait for the GPU."""
    return (rows.pin_memory() if device.type == "cuda" else rows).to(device, non_blocking=True)


def _one_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yields each batch only after the next one's copy has been queued."""
    ready = next(batches, None)
    while ready is not None:
        current, ready = ready, next(batches, None)
        yield current
