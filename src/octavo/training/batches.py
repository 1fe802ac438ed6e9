"""Brings this rank's part of each training batch to its device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from octavo.training.corpus import Corpus
from octavo.training.options import Options
from octavo.training.process_group import Team


class Batch(NamedTuple):
    """This rank's windows, and how many of them count. A rank with none still gets one to run."""

    windows: torch.Tensor
    counted: int


def device_batches(
    corpus: Corpus, options: Options, team: Team, device: torch.device, first_step: int
) -> Iterator[Batch]:
    """The micro-batches of `first_step` and of every later step, in order."""
    shares = (
        team.share(batch)
        for step in range(first_step, options.steps + 1)
        for batch in corpus.training_batches(options, step)
    )
    if not options.prefetch:
        return (Batch(rows.to(device), count) for rows, count in shares)
    return _one_ahead(Batch(_queued_copy(rows, device), count) for rows, count in shares)


def _queued_copy(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory may wait for the GPU. PyTorch holds pinned memory until it is read."""
    return (rows.pin_memory() if device.type == "cuda" else rows).to(device, non_blocking=True)


def _one_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    ready = next(batches, None)
    while ready is not None:
        current, ready = ready, next(batches, None)
        yield current
