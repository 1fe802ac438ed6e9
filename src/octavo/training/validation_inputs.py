"""Builds the model and the batches that `octavo validate` runs on."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from octavo.core.errors import UsageError, require_integer
from octavo.insight.validation.checkpoint import Checkpoint
from octavo.training.device import find_device
from octavo.training.model import SIZES
from octavo.training.model_lookup import find_model
from octavo.training.source import ModelSource
from octavo.training.text import read_documents

DEFAULT_SEQ_LEN = 512


def model_and_batches(
    name: str, data: str | None, count: int, batch_size: int, seq_len: int | None, device: str
) -> tuple[nn.Module | str, list[Tensor] | None]:
    """Returns the `model` and `batches` arguments of `octavo.validate`.

    The batches are the first `count` in the file `data`. Without data there are none, and a checkpoint is
    returned by name, so that it can be read one tensor at a time.
    """
    require_integer("--batches", count, 1, 10**6)
    require_integer("--batch-size", batch_size, 1, 10**6)
    require_integer("--seq-len", DEFAULT_SEQ_LEN if seq_len is None else seq_len, 2, 10**8)
    chosen = find_device(device)
    if name not in SIZES:
        if data is None:
            return name, None
        Checkpoint(name).require_runnable()  # first, since its error messages are the clearer ones
    source = find_model(name)
    longest = source.max_seq_len or math.inf
    if seq_len and seq_len > longest:
        raise UsageError(f"--seq-len {seq_len} is more than the {longest} that {name} reads.")
    length = seq_len or int(min(DEFAULT_SEQ_LEN, longest))
    batches = (
        None if data is None else _windows(Path(data), source, count * batch_size, length).split(batch_size)
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # a built-in model starts from random weights
        return source.build(device=chosen), None if batches is None else list(batches)


def _windows(path: Path, source: ModelSource, count: int, length: int) -> Tensor:
    """Returns the first `count` windows of `length` tokens, or as many as the text has."""
    pieces, total = [np.zeros(0, np.int64)], 0
    for document in read_documents(path):
        piece = ""
        for piece in document:
            pieces.append(source.encode(piece))
            if (total := total + len(pieces[-1])) >= count * length:
                break
        if total >= count * length:
            break
        pieces.append(source.document_end(piece))
    if total < 2:
        raise UsageError(f"The data file {path} is empty or too short; give some text.")
    tokens = torch.from_numpy(np.concatenate(pieces).astype(np.int64))
    length = min(length, len(tokens))
    return tokens[: min(count, len(tokens) // length) * length].view(-1, length)
