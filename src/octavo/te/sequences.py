"""The layouts of a batch of sequences, and where each token of the packed one, `thd`, belongs."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from octavo.core.errors import TensorError, UsageError
from octavo.kernels.runtime.backends import is_capturing

LAYOUTS = ("sbhd", "bshd", "thd")

_last_reads = WeakIdKeyDictionary()


def as_bshd(x: Tensor, layout: str) -> Tensor:
    """View `x` with the batch first. Packed tokens become a batch of one."""
    return x[None] if layout == "thd" else x.transpose(0, 1) if layout == "sbhd" else x


def from_bshd(x: Tensor, layout: str) -> Tensor:
    return x.squeeze(0) if layout == "thd" else as_bshd(x, layout)


class Lengths(NamedTuple):
    """The lengths of a batch's sequences.

    The host's copy is None in a CUDA graph, which must serve whatever lengths the device holds at replay.
    """

    on_device: Tensor
    on_host: Sequence[int] | None = None


class Tokens(NamedTuple):
    """For each token, its sequence, its position there, and whether it is real. Padding has position 0."""

    sequence: Tensor
    position: Tensor
    real: Tensor


def locate(lengths: Tensor, starts: Tensor, count: int) -> Tokens:
    """Locate `count` packed tokens, of sequences that begin at `starts`."""
    index = torch.arange(count, device=starts.device)
    sequence = (torch.searchsorted(starts, index, right=True) - 1).clamp(min=0)
    position = index - starts[sequence]
    real = position < lengths[sequence]
    return Tokens(sequence, position * real, real)


def check_offsets(offsets: Tensor | None) -> Tensor:
    is_vector = isinstance(offsets, Tensor) and offsets.ndim == 1 and len(offsets) > 1
    if offsets is None or not is_vector or offsets.dtype not in (torch.int32, torch.int64):
        raise TensorError(
            f"cu_seqlens must be int32 tensors of shape [batch + 1], not {offsets!r:.60}. The thd layout "
            "needs them for queries and for keys."
        )
    return offsets


def _read(offsets: Tensor) -> tuple[int, ...]:
    """Return the values. Reading them waits for a GPU, so the layers of a model share one read."""
    if offsets.is_cpu or offsets.is_inference():  # an inference tensor does not count its changes
        return tuple(offsets.tolist())
    version, values = _last_reads.get(offsets, (None, ()))
    if version != offsets._version:
        _last_reads[offsets] = _, values = offsets._version, tuple(offsets.tolist())
    return values


def known_values(counts: Tensor, device: torch.device) -> tuple[int, ...]:
    """Return the values for a check, or none while work on `device` is being compiled or recorded."""
    return () if torch.compiler.is_compiling() or is_capturing(device) else _read(counts)


class Packing:
    """The sequences of a `thd` tensor."""

    def __init__(self, offsets: Tensor, padded: Tensor, count: int, sizes: Sequence[int] | None) -> None:
        self.lengths = Lengths(offsets.diff().long(), sizes)
        self.tokens = locate(self.lengths.on_device, padded[:-1].long(), count)


# Dynamo would trace through the caches below, and compile again for each set of lengths.
@torch._disable_dynamo
def packing(x: Tensor, offsets: Tensor | None, padded: Tensor | None = None) -> Packing:
    """Describe `x` from its `cu_seqlens` and, if there are gaps, its `cu_seqlens_padded`."""
    offsets = check_offsets(offsets)
    padded = offsets if padded is None else check_offsets(padded)
    if is_capturing(x.device):
        return Packing(offsets, padded, len(x), None)
    return _known_packing(_read(offsets), _read(padded), len(x), x.device)


# Cached tensors may serve a later training pass, so they must not be inference tensors.
@functools.lru_cache(4)
@torch.inference_mode(False)
def _known_packing(
    offsets: tuple[int, ...], padded: tuple[int, ...], count: int, device: torch.device
) -> Packing:
    sizes, spans = ([end - start for start, end in itertools.pairwise(own)] for own in (offsets, padded))
    fits = len(sizes) == len(spans) and all(0 <= a <= b for a, b in zip(sizes, spans, strict=True))
    if not fits or offsets[0] or padded[0] or padded[-2] + sizes[-1] > count:
        raise TensorError(
            f"cu_seqlens must rise from 0 to at most the {count} tokens, and each sequence must fit its span "
            f"in cu_seqlens_padded; got {offsets!r:.80} and {padded!r:.80}."
        )
    return Packing(torch.tensor(offsets, device=device), torch.tensor(padded, device=device), count, sizes)


class Buckets:
    """Pads packed sequences into a few dense batches, one for each group of similar length."""

    def __init__(self, packed: Packing, groups: Sequence[Sequence[int]], longest: int | None = None) -> None:
        (lengths, sizes), (sequence, position, real) = packed.lengths, packed.tokens
        self.members: list[Tensor | slice]
        if sizes is None:
            if longest is None:
                raise UsageError("In a CUDA graph, the thd layout needs max_seqlen_q and max_seqlen_kv.")
            self.members, self.lengths = [slice(None)], [packed.lengths]
            self._shapes, first_slot = [(len(lengths), longest)], sequence * longest
        else:
            self.members, self.lengths, self._shapes = [], [], []
            starts, end = [0] * len(sizes), 0
            for group in groups:
                own, members = [sizes[at] for at in group], lengths.new_tensor(group)
                width = max(*own, 1)
                for at in group:
                    starts[at], end = end, end + width
                self.members.append(members)
                self.lengths.append(Lengths(lengths[members], own))
                self._shapes.append((len(group), width))
            first_slot = lengths.new_tensor(starts)[sequence]
        # All padding goes to one spare slot at the end.
        self._sizes = [batch * width for batch, width in self._shapes] + [1]
        self._slots = torch.where(real, first_slot + position, sum(self._sizes) - 1)

    def pad(self, x: Tensor) -> list[Tensor]:
        """Turn [tokens, ...] into each bucket's [batch, longest, ...], padded with zeros."""
        spread = x.new_zeros(sum(self._sizes), *x.shape[1:]).index_copy_(0, self._slots, x)
        parts = zip(spread.split(self._sizes), self._shapes, strict=False)
        return [part.unflatten(0, shape) for part, shape in parts]

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        """Undo `pad`. Tokens that belong to no sequence get zeros."""
        rows = [part.flatten(0, 1) for part in parts]
        return torch.cat([*rows, rows[0].new_zeros(1, *rows[0].shape[1:])]).index_select(0, self._slots)


@torch._disable_dynamo
def buckets(
    queries: Packing, keys: Packing, longest: tuple[int | None, int | None]
) -> tuple[Buckets, Buckets]:
    """Group the sequences alike for queries and keys. Only a CUDA graph pads them to `longest`."""
    if (counts := [len(own.lengths.on_device) for own in (queries, keys)])[0] != counts[1]:
        raise TensorError(f"cu_seqlens_q has {counts[0]} sequences, but cu_seqlens_kv has {counts[1]}.")
    if queries.lengths.on_host is None:
        return Buckets(queries, (), longest[0]), Buckets(keys, (), longest[1])
    return _known_buckets(queries, keys)


@functools.lru_cache(4)
@torch.inference_mode(False)
def _known_buckets(queries: Packing, keys: Packing) -> tuple[Buckets, Buckets]:
    # Lengths in a bucket differ by less than √2, so padding at most doubles the number of scores.
    groups: dict[tuple[int, ...], list[int]] = {}
    for at, sizes in enumerate(zip(queries.lengths.on_host or (), keys.lengths.on_host or (), strict=True)):
        groups.setdefault(tuple((size * size).bit_length() for size in sizes), []).append(at)
    for_queries = Buckets(queries, list(groups.values()))
    return for_queries, for_queries if keys is queries else Buckets(keys, list(groups.values()))
