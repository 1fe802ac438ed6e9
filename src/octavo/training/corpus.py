"""Tokenises a run's data, splits it into training and validation parts, and draws batches from them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from octavo.core.errors import UsageError
from octavo.training.memory import gibibytes
from octavo.training.options import Options
from octavo.training.source import ModelSource
from octavo.training.text import Document, is_json_lines, python_reference, read_documents

HELD_OUT_ONE_IN = 10
MAX_HELD_OUT_PER_FILE = 2**17


@dataclass(frozen=True)
class Corpus:
    """A run's tokens. Each batch is [windows, seq_len + 1]: the inputs, and one more for the last target."""

    training: np.ndarray
    validation: np.ndarray

    def digest(self) -> str:
        """Returns a checksum of the tokens, by which a resumed run recognises its data."""
        digest = hashlib.sha256(self.training.data)
        digest.update(self.validation.data)
        return digest.hexdigest()

    def training_batches(self, options: Options, step: int) -> Iterator[torch.Tensor]:
        """Returns one step's micro-batches. They depend on the seed and step, never on earlier draws."""
        # Unlike a Generator's methods, a SeedSequence gives the same numbers in every NumPy release.
        draws = np.random.SeedSequence([options.seed, step]).generate_state(
            options.accumulate * options.batch_size, np.uint64
        )
        starts = draws % np.uint64(len(self.training) - options.seq_len)
        return _batches(self.training, starts, options.seq_len, options.batch_size)

    def validation_batches(self, options: Options, max_tokens: int) -> Iterator[torch.Tensor]:
        """Returns windows that are spread evenly over the held-out text, the same for every seed."""
        length = min(options.seq_len, len(self.validation) - 1)
        available = (len(self.validation) - 1) // length
        count = min(available, max(1, max_tokens // length))
        starts = np.arange(count) * available // count * length
        return _batches(self.validation, starts, length, options.batch_size)


def _batches(tokens: np.ndarray, starts: np.ndarray, length: int, size: int) -> Iterator[torch.Tensor]:
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)
    for first in range(0, len(starts), size):
        yield torch.from_numpy(windows[starts[first : first + size]].astype(np.int64))


def load_corpus(paths: Sequence[str], source: ModelSource, *, seq_len: int, max_bytes: float) -> Corpus:
    """Tokenises the files, or Python's reference text if there are none, and holds out the end of each.

    Raises:
        UsageError: A file is unreadable or empty, or the tokens are too few or take more than `max_bytes`.
    """
    files = [Path(path) for path in paths]
    _refuse_plainly_too_large(files, max_bytes)
    dtype = np.min_scalar_type(source.vocabulary - 1).newbyteorder("<")
    # A bytearray grows and shrinks in place, so the tokens are never held twice.
    training, validation = bytearray(), bytearray()
    named = [(str(file), read_documents(file)) for file in files]
    for name, documents in named or [(describe_data(paths), python_reference())]:
        start = len(training)
        for tokens in _tokenised(name, documents, source):
            training += tokens.astype(dtype, copy=False).data
            if len(training) + len(validation) > max_bytes:
                raise _too_large(max_bytes)
        count = (len(training) - start) // dtype.itemsize
        split = len(training) - min(count // HELD_OUT_ONE_IN, MAX_HELD_OUT_PER_FILE) * dtype.itemsize
        validation += training[split:]
        del training[split:]
    corpus = Corpus(np.frombuffer(training, dtype), np.frombuffer(validation, dtype))
    if len(corpus.training) <= seq_len or len(corpus.validation) < 2:
        raise UsageError(
            f"The data ({describe_data(paths)}) is too short: it gives {len(corpus.training):,} training "
            f"and {len(corpus.validation):,} validation tokens, and --seq-len {seq_len} needs "
            f"{seq_len + 1:,} and 2. Give more text or a smaller --seq-len."
        )
    return corpus


def describe_data(paths: Sequence[str]) -> str:
    return ", ".join(paths) or "Python's reference text"


def _tokenised(name: str, documents: Iterator[Document], source: ModelSource) -> Iterator[np.ndarray]:
    blank = True
    for document in documents:
        piece = ""
        for piece in document:
            blank = blank and piece.isspace()
            yield source.encode(piece)
        yield source.document_end(piece)
    if blank:
        raise UsageError(f"The data file {name} is empty: it holds no text.")


def _refuse_plainly_too_large(files: list[Path], max_bytes: float) -> None:
    """Raises early if the files' sizes rule them out. JSON Lines is exempt, as it may be mostly not text."""
    try:
        size = sum(file.stat().st_size for file in files if not is_json_lines(file))
    except OSError:
        return  # reading it will name the file and the fault
    if size / 2 > max_bytes:
        raise _too_large(max_bytes)


def _too_large(max_bytes: float) -> UsageError:
    return UsageError(
        f"The data's tokens do not fit in the {gibibytes(max_bytes)} of memory that the run leaves free; "
        "give less text."
    )
