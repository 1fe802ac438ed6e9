"""Transformer Engine's mask types, windows and ALiBi. In its masks True hides, and in Octavo's True keeps."""

import functools
import itertools
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.te.sequences import Lengths, check_offsets, known_values

Masks = Tensor | tuple[Tensor, Tensor] | None
Window = tuple[int, int] | None

_MASK_TYPES = (
    *("no_mask", "padding", "causal", "padding_causal", "causal_padding", "causal_bottom_right"),
    *("padding_causal_bottom_right", "arbitrary"),
)


class Band(NamedTuple):
    """How many keys a query sees before and after the diagonal, where -1 means all."""

    before: int
    after: int
    bottom_right: bool


def band(kind: str, window: Window, bottom_right: bool | None) -> Band:
    """Check a mask type and a window, and correct the windows that Transformer Engine corrects."""
    require_choice("attn_mask_type", kind.replace(",", "_") if isinstance(kind, str) else kind, _MASK_TYPES)
    causal = "causal" in kind
    whole = (-1, 0 if causal else -1)
    before, after = given = whole if window is None else tuple(window)
    if min(given) < -1:
        raise UsageError(f"Each side of window_size is a number of keys, or -1 for all; got {given}.")
    if given == (-1, 0):
        before, after = whole
    elif causal:
        after = 0
    elif (before < 0) != (after < 0):
        warnings.warn(
            f"Transformer Engine refuses window_size={given}. Here, -1 leaves that side open.", stacklevel=2
        )
    if (before, after) != given:
        warnings.warn(
            f"attn_mask_type={kind!r} turns window_size={given} into "
            f"{before, after}. Only a causal type hides all later keys, and it always does.",
            stacklevel=2,
        )
    return Band(before, after, "bottom_right" in kind if causal else bottom_right is None or bottom_right)


class Visible(NamedTuple):
    """What a dense batch sees apart from its band.

    `keep` broadcasts to the scores, or is None. `surplus` is the number of keys less that of queries, as one
    number or as [batch, 1, 1, 1].
    """

    keep: Tensor | None
    surplus: int | Tensor


def within(queries: Lengths, keys: Lengths, width: int, seen: Band) -> Visible:
    """Hide the padding that follows each sequence's keys, up to `width`, unless the band already does."""
    surplus: int | Tensor = (keys.on_device - queries.on_device).view(-1, 1, 1, 1)
    needed = not (seen.after == 0 and seen.bottom_right)
    if queries.on_host is not None and keys.on_host is not None:
        surpluses = {k - q for q, k in zip(queries.on_host, keys.on_host, strict=True)}
        surplus = min(surpluses) if len(surpluses) == 1 else surplus
        needed &= min(keys.on_host) < width and not (seen.after == 0 and min(surpluses) >= 0)
    return Visible(_below(keys.on_device, width)[:, None, None] if needed else None, surplus)


def _below(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def kept(mask: object, kind: str) -> Tensor:
    """Turn one of Transformer Engine's masks into one of Octavo's."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        other = "" if kind == "arbitrary" else ", or cu_seqlens_q and cu_seqlens_kv"
        raise TensorError(f"attn_mask_type={kind!r} needs a bool attention_mask, in which True hides{other}.")
    return ~mask


def _misfit(real: Tensor, x: Tensor) -> TensorError:
    return TensorError(
        f"A padding mask must have shape {(len(x), 1, 1, x.shape[1])}, not {tuple(real.shape)}. Give a pair "
        "if queries and keys differ, and use attn_mask_type='arbitrary' for a mask of all scores."
    )


def _padding(x: Tensor, mask: object, kind: str) -> Tensor:
    """Return what a `bshd` tensor's padding mask keeps, as [batch or 1, heads or 1, queries or 1, tokens]."""
    real, (batch, tokens) = kept(mask, kind), x.shape[:2]
    if real.ndim > 2 and real.shape[-2:] == (tokens, 1):  # the flags stand in a column
        real = real.mT
    if real.shape[-1:] != (tokens,) or real.shape[:-1][:1].numel() not in (1, batch):
        raise _misfit(real, x)
    return real[None, None, None] if real.ndim == 1 else real[(slice(None), *(None,) * (4 - real.ndim))]


def finer_than_padding(q: Tensor, k: Tensor, mask: object, kind: str) -> Tensor | None:
    """Return what the keys' padding mask keeps, if it has rows for several heads or queries."""
    if isinstance(mask, Tensor) and mask.shape[1:-1].numel() == 1:
        return None
    real = _padding(k, mask, kind)
    if real.ndim > 4 or real.shape[1] not in (1, q.shape[2]) or real.shape[2] not in (1, q.shape[1]):
        raise _misfit(real, k)
    return real.to(k.device)


def real_tokens(x: Tensor, offsets: Tensor | None, mask: Tensor | None, kind: str) -> Tensor:
    """Return [batch or 1, tokens] flags for a `bshd` tensor, from its `cu_seqlens` or else its mask."""
    batch, tokens = x.shape[:2]
    if offsets is not None:
        known = known_values(check_offsets(offsets), x.device)
        if len(offsets) <= batch or not all(0 <= b - a <= tokens for a, b in itertools.pairwise(known)):
            raise TensorError(
                f"cu_seqlens must have {batch + 1} entries that rise by at most the {tokens} tokens of a "
                f"sequence, not {offsets!r:.80}."
            )
        return _below(offsets[: batch + 1].diff().to(x.device), tokens)
    real = _padding(x, mask, kind).flatten(1, -2)
    # Padding is what no head of any query sees.
    return (real[:, 0] if real.shape[1] == 1 else real.any(1)).to(x.device)


def _distance(q: Tensor, k: Tensor, shift: int | Tensor) -> Tensor:
    """Return how far each key lies after each query's diagonal. Both are [batch, heads, tokens, width]."""
    rows, columns = (torch.arange(own.shape[2], device=q.device, dtype=torch.int32) for own in (q, k))
    return columns - (rows[:, None] + shift)


def scores_mask(q: Tensor, k: Tensor, visible: Visible, seen: Band) -> tuple[Tensor | None, bool]:
    """Return a mask of the keys that each query sees, and whether a top-left causal mask applies as well.

    The mask is None if it would hide nothing. The causal part is kept apart, since kernels need no tensor for
    it.
    """
    (before, after, bottom_right), parts = seen, [] if visible.keep is None else [visible.keep]
    shift = visible.surplus if bottom_right else 0
    triangle = isinstance(shift, int) and shift == after == 0
    if triangle or (isinstance(shift, int) and shift + after >= k.shape[2] - 1):
        after = -1
    if before >= 0 or after >= 0:
        distance = _distance(q, k, shift)
        parts += [distance >= -before] if before >= 0 else []
        parts += [distance <= after] if after >= 0 else []
    return functools.reduce(torch.logical_and, parts) if parts else None, triangle


def default_slopes(heads: int, device: torch.device) -> Tensor:
    """Return ALiBi's slopes. Heads beyond a power of two take every other slope of the next power."""
    power = 1 << heads.bit_length() - 1
    index = torch.arange(heads, device=device, dtype=torch.float32)
    return torch.exp2(torch.where(index < power, index + 1, index - power + 0.5) * (-8 / power))


def alibi(q: Tensor, k: Tensor, slopes: Tensor, visible: Visible, seen: Band) -> Tensor:
    """Return the bias for slopes of shape [heads] or [batch, heads]."""
    return _distance(q, k, visible.surplus if seen.bottom_right else 0).abs() * -slopes[..., None, None]


def with_sink(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, offset: Tensor) -> Tensor:
    """Return a float mask with one more column, which holds each head's `offset`."""
    bias = q.new_zeros(q.shape[2], k.shape[2])
    if causal:
        bias = bias.masked_fill(_distance(q, k, 0) > 0, -math.inf)
    if mask is not None:
        bias = bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    rows = torch.broadcast_shapes(bias.shape[:-1], (len(offset), 1))
    return torch.cat([bias.expand(*rows, -1), offset[:, None, None].expand(*rows, 1)], -1)
