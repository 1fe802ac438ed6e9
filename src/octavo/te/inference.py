"""Implements `InferenceParams`, the KV cache."""

from collections.abc import Hashable, Mapping
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.kernels.runtime.backends import is_capturing
from octavo.te.module import place
from octavo.te.sequences import LAYOUTS, Lengths, Packing, Tokens


class Step(NamedTuple):
    """One pass: each sequence's new and total length, and where the new tokens lie in their sequences."""

    new: Lengths
    total: Lengths
    tokens: Tokens
    packed: Packing | None  # for the `thd` layout


class InferenceParams:
    """The keys and values of earlier tokens, for each layer. Call `pre_step` before each pass of the model.

    The cache and the lengths stay at fixed addresses, so a pass can be recorded as a CUDA graph.

    Args:
        max_batch_size: The most sequences in a step.
        max_sequence_length: The most tokens in a sequence.
        num_heads_kv: The number of key and value heads on this rank.
        head_dim_k: The size of a key head.
        dtype: The dtype of the keys and values.
        head_dim_v: The size of a value head. The default is `head_dim_k`.
        is_paged, total_num_pages, page_size: The pages must hold exactly `max_batch_size` whole sequences, as
            in Transformer Engine. So paging saves no memory, and the cache is dense either way.
        max_ctx_len: The most new tokens of one sequence in a step. The "thd" layout needs it.
        qkv_format: The layout of the new tokens, "bshd", "sbhd" or "thd". A layer's own layout overrides it.
        custom_cache_manager: Refused unless None.

    Raises:
        UsageError: If an argument is missing or refused, or the pages do not add up.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: object = None,
    ) -> None:
        require_choice("qkv_format", qkv_format, LAYOUTS)
        if num_heads_kv is None or head_dim_k is None or dtype is None:
            raise UsageError("InferenceParams needs num_heads_kv, head_dim_k and dtype.")
        if qkv_format == "thd" and max_ctx_len is None:
            raise UsageError("InferenceParams needs max_ctx_len for qkv_format='thd'.")
        if custom_cache_manager is not None:
            raise UsageError("octavo.te's InferenceParams does not support a custom_cache_manager.")
        if is_paged and (
            not page_size
            or max_sequence_length % page_size
            or total_num_pages != max_batch_size * max_sequence_length // page_size
        ):
            raise UsageError(
                f"page_size={page_size} must divide max_sequence_length={max_sequence_length}, and "
                f"total_num_pages={total_num_pages} must be max_batch_size times the pages of one sequence."
            )
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self.num_heads_kv, self.head_dim_k = num_heads_kv, head_dim_k
        self.head_dim_v, self.dtype = head_dim_v or head_dim_k, dtype
        self.is_paged, self.total_num_pages, self.page_size = is_paged, total_num_pages, page_size
        self.max_ctx_len = max_ctx_len
        self.sequences: dict[Hashable, int] = {}
        self.cache_manager = SimpleNamespace(cache={})  # layer number: keys and values, both `bshd`
        self._storage: dict[int, list[Tensor]] = {}
        self._writers: dict[int, int] = {}
        self._steps: list[int] = []
        self._located: dict[Hashable, Step] = {}  # shared by the layers of one pass
        with torch.inference_mode(False):
            # The rows are the running totals of new and of all tokens, and the lengths before the step.
            self._counts = torch.zeros(3, max_batch_size + 1, **place(None, torch.int32))
            self.cu_seqlens_q, self.cu_seqlens_kv = self._counts[0], self._counts[1]

    def allocate_memory(self, layer_number: int) -> None:
        """Give layer `layer_number` an empty cache. A layer that has none gets one on its first step."""
        self._allocate(layer_number, self._counts.device)

    @torch.inference_mode(False)
    def _allocate(self, layer_number: int, device: torch.device) -> None:
        # Each sequence has a spare first position, to which padding is written.
        shape = (self.max_batch_size, 1 + self.max_sequence_length, self.num_heads_kv)
        widths = (self.head_dim_k, self.head_dim_v)
        storage = [torch.zeros(*shape, width, dtype=self.dtype, device=device) for width in widths]
        self._storage[layer_number] = storage
        self.cache_manager.cache[layer_number] = tuple(part[:, 1:] for part in storage)

    def reset(self) -> None:
        """Forget all sequences, and keep the memory."""
        self.sequences, self._steps, self._located = {}, [], {}

    def pre_step(self, step_dict: Mapping[Hashable, int]) -> None:
        """Announce the next pass.

        Args:
            step_dict: Maps the id of each sequence, in the batch's order, to its number of new tokens. A new
                id starts a sequence, and an id that is left out ends one.

        Raises:
            UsageError: If there are too many sequences, or a count is negative.
        """
        steps = [int(count) for count in step_dict.values()]
        if len(steps) > self.max_batch_size or min(steps, default=0) < 0:
            raise UsageError(
                f"pre_step takes at most max_batch_size={self.max_batch_size} sequences, each with a number "
                f"of new tokens; got {steps!r:.80}."
            )
        self._reorder(list(step_dict))
        before = [self.sequences.get(name, 0) for name in step_dict]
        self.sequences = {name: old + new for name, old, new in zip(step_dict, before, steps, strict=True)}
        self._steps, self._writers, self._located = steps, {}, {}
        rows = [[0, *steps], [0, *self.sequences.values()], [*before, 0]]
        counts = torch.tensor([row + [0] * (self.max_batch_size - len(steps)) for row in rows], device="cpu")
        counts[:2] = counts[:2].cumsum(1)
        self._counts.copy_(counts)

    def _reorder(self, names: list[Hashable]) -> None:
        """Move each sequence to its row of the batch, so that attention reads the cache without a copy."""
        old = {name: row for row, name in enumerate(self.sequences)}
        moves = {row: old[name] for row, name in enumerate(names) if old.get(name, row) != row}
        # A mask does not hide a NaN, so a new sequence must not inherit any.
        fresh = [row for row, name in enumerate(names) if name not in old]
        for part in (part for storage in self._storage.values() for part in storage):
            if moves:
                part[list(moves)] = part[list(moves.values())]
            if fresh:
                part[fresh] = 0

    def get_seqlens_pre_step(self) -> Tensor:
        """Return each sequence's length before this step, as int32 of shape [max_batch_size]."""
        return self._counts[2, :-1]

    def _lengths(self, x: Tensor, layout: str) -> tuple[Lengths, Lengths]:
        """Return the numbers of new and of all tokens in each row of `x`, which is viewed as `bshd`."""
        steps, totals, capturing = self._steps, list(self.sequences.values()), is_capturing(x.device)
        if not steps:
            raise UsageError("Call inference_params.pre_step, with at least one sequence, before each pass.")
        if max(totals) > self.max_sequence_length:
            raise UsageError(
                f"A sequence has {max(totals)} tokens, but max_sequence_length is {self.max_sequence_length}."
            )
        batch = len(x) if layout != "thd" else self.max_batch_size if capturing else len(steps)
        needed = sum(steps) if layout == "thd" else max(steps)
        if not len(steps) <= batch <= self.max_batch_size or x.shape[1] < needed:
            raise TensorError(
                f"pre_step announced {steps!r:.80} new tokens and max_batch_size is {self.max_batch_size}, "
                f"but the {layout!r} input has {len(x)} rows of {x.shape[1]} tokens."
            )
        new, total = self._counts[:2, : batch + 1].to(x.device).diff()
        idle = [0] * (batch - len(steps))
        if capturing:
            return Lengths(new), Lengths(total)
        return Lengths(new, steps + idle), Lengths(total, totals + idle)

    def _step(self, x: Tensor, layout: str) -> Step:
        """Describe this step's tokens in `x`, which is viewed as `bshd`."""
        if is_capturing(x.device):  # a graph must derive them again at each replay
            return self._locate(x, layout)
        key = (layout, x.shape[:2], x.device, torch.is_inference_mode_enabled())
        if key not in self._located:
            self._located[key] = self._locate(x, layout)
        return self._located[key]

    def _locate(self, x: Tensor, layout: str) -> Step:
        new, total = self._lengths(x, layout)
        if layout == "thd":
            offsets = self.cu_seqlens_q[: len(new.on_device) + 1].to(x.device)
            packed = Packing(offsets, offsets, x.shape[1], new.on_host)
            sequence, position, real = (own[None] for own in packed.tokens)
        else:
            packed, position = None, torch.arange(x.shape[1], device=x.device)
            sequence = torch.arange(len(x), device=x.device)[:, None]
            real = position < new.on_device[:, None]
        position = (position + (total.on_device - new.on_device)[sequence]) * real
        return Step(new, total, Tokens(sequence, position, real), packed)

    def _append(self, layer: int, writer: object, step: Step, k: Tensor, v: Tensor) -> list[Tensor]:
        """Store new `bshd` keys and values, and return the cache's, up to the longest sequence."""
        if self._writers.setdefault(layer, id(writer)) != id(writer):
            raise UsageError(f"Two layers with layer_number={layer} share a KV cache; number them from 1.")
        if layer not in self._storage:
            self._allocate(layer, k.device)
        storage, (sequence, position, real) = self._storage[layer], step.tokens
        held, given = ([(*x.shape[2:], x.dtype, x.device) for x in own] for own in (storage, (k, v)))
        if held != given:
            raise TensorError(f"The KV cache holds heads of {held}, but the layer gives {given}.")
        for part, new in zip(storage, (k, v), strict=True):
            part[sequence, position + real] = new.detach()
        longest = self.max_sequence_length if step.total.on_host is None else max(*step.total.on_host, 1)
        return [part[: len(step.total.on_device), 1 : 1 + longest] for part in storage]
