"""Implements RoPE as Transformer Engine passes it: as angles of shape [tokens, 1, 1, width]."""

import operator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.kernels.runtime.backends import is_capturing
from octavo.nn.fused.rotary import apply_rope
from octavo.ops.library import runs_directly
from octavo.te.module import place
from octavo.te.sequences import LAYOUTS, as_bshd, from_bshd, known_values, packing

_tables = WeakTensorKeyDictionary()  # the last cosines and sines of some angles, and what they were made for


class RotaryPositionEmbedding(nn.Module):
    """Computes the angles that attention layers take as `rotary_pos_emb`.

    Args:
        dim: The size of a head.
        rotary_percent: The share of a head's features that RoPE applies to, from 0 to 1.
        seq_len_interpolation_factor: The factor by which positions are divided, to stretch the context. It
            applies only together with the next argument.
        pretrained_max_position_embeddings: The context length of pretraining. For a sequence that is too long
            even when stretched, the factor grows until it fits.
        rotary_base: The base of the frequencies.
        interleaved: Whether neighbouring features form a pair, and not the two halves of a head.
    """

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        width, self.interleaved = int(dim * min(rotary_percent, 1.0)), interleaved
        self.stretch, self.trained_length = seq_len_interpolation_factor, pretrained_max_position_embeddings
        pairs = torch.arange(0, width, 2, dtype=torch.float32, device=place(None, None)["device"])
        self.inv_freq = nn.Buffer(rotary_base ** (-pairs / width))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """Compute the angles for a sequence.

        Args:
            max_seq_len: The number of positions.
            offset: The first position.

        Returns:
            The float32 angles, of shape [max_seq_len, 1, 1, dim * rotary_percent].
        """
        positions = torch.arange(max_seq_len, device=self.inv_freq.device, dtype=torch.float32) + offset
        if self.stretch is not None and self.trained_length is not None:
            positions = positions / max(self.stretch, max_seq_len / self.trained_length)
        angles = positions[:, None] * self.inv_freq.float()
        return (angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2))[:, None, None]


def _check_angles(angles: Tensor, tokens: int, head_size: int) -> None:
    width = angles.shape[-1]
    fits = angles.shape[1:-1] == (1, 1) and angles.shape[0] >= tokens and width <= head_size
    if not fits or width % 2 or angles.requires_grad:
        raise TensorError(
            f"rotary_pos_emb must be fixed angles of shape [at least {tokens}, 1, 1, an even width up to "
            f"{head_size}], not {tuple(angles.shape)}."
        )


def tables_for(angles: Tensor, tokens: int, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines as [tokens, batch, width], or as [1, tokens, width] for a batch of 0.

    They are kept while the angles live, since every layer and step asks for the same ones.
    """
    # A CUDA graph must compute its own, as a replay may bring other angles.
    may_keep = runs_directly(angles) and not angles.is_inference() and not is_capturing(device)
    key = may_keep and (
        angles._version,
        angles.data_ptr(),
        tokens,
        batch,
        device,
        torch.is_inference_mode_enabled(),
    )
    if may_keep and (last := _tables.get(angles)) is not None and last[0] == key:
        return last[1]
    _check_angles(angles, tokens, angles.shape[-1])
    table = angles[:tokens, 0].to(device, torch.float32)
    table = (table.expand(-1, batch, -1) if batch else table.transpose(0, 1)).contiguous()
    tables = table.cos(), table.sin()
    if may_keep:
        _tables[angles] = key, tables
    return tables


def apply_angles(
    x: Tensor, angles: Tensor, interleaved: bool, positions: Tensor | None = None, longest: int = 0
) -> Tensor:
    """Apply RoPE to a `bshd` tensor.

    `positions` is [batch or 1, tokens], and counts from 0 by default. `longest` is what the host knows of the
    number of angles that they need.
    """
    needed, width = x.shape[1] if positions is None else longest, angles.shape[-1]
    _check_angles(angles, needed, x.shape[3])
    part = x if width == x.shape[3] else x[..., :width]
    if positions is None and not interleaved:
        tables = tables_for(angles, needed, 0, x.device)
    else:
        table = angles[None, :needed, 0, 0] if positions is None else angles[:, 0, 0].to(x.device)[positions]
        table = table.float().to(x.device)
        if interleaved:  # the kernel pairs the two halves of a head
            part, table = (torch.cat([own[..., ::2], own[..., 1::2]], -1) for own in (part, table))
        tables = table.cos(), table.sin()
    y = apply_rope(part.transpose(1, 2), *tables).transpose(1, 2)
    if interleaved:
        y = torch.stack(y.chunk(2, -1), -1).flatten(-2)
    return y if width == x.shape[3] else torch.cat([y, x[..., width:]], -1)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Apply RoPE to queries or keys.

    Args:
        t: The queries or keys.
        freqs: The angles from `RotaryPositionEmbedding`.
        tensor_format: The layout of `t`: "sbhd", "bshd" or "thd".
        start_positions: The position of each sequence's first token. The default is 0.
        interleaved: Whether neighbouring features form a pair, and not the two halves of a head.
        fused: Ignored, since the fused kernel always runs.
        cu_seqlens: For "thd", where each sequence begins, and where the last one ends.
        cp_size, cp_rank: Refused unless left at the default.

    Returns:
        A tensor like `t`.

    Raises:
        UsageError: If an argument is refused.
        TensorError: If the angles, `start_positions` or `cu_seqlens` do not fit `t`.
    """
    require_choice("tensor_format", tensor_format, LAYOUTS)
    if (cp_size, cp_rank) != (1, 0):
        raise UsageError("octavo.te has no context parallelism; leave cp_size at 1 and cp_rank at 0.")
    if t.ndim != len(tensor_format):
        raise TensorError(f"A tensor of shape {tuple(t.shape)} is not in the {tensor_format!r} layout.")
    x, positions, longest = as_bshd(t, tensor_format), None, 0
    packed = packing(t, cu_seqlens) if tensor_format == "thd" else None
    batch = len(x if packed is None else packed.lengths.on_device)
    sizes = [x.shape[1]] * batch if packed is None else packed.lengths.on_host or []
    if packed is not None:
        positions, longest = packed.tokens.position[None], max(sizes, default=0)
    if start_positions is not None:
        known, starts = known_values(start_positions, t.device), start_positions.to(t.device)
        if starts.ndim != 1 or len(starts) < batch or min(known, default=0) < 0:
            raise TensorError(
                f"start_positions needs a position of 0 or more for each of the {batch} sequences, not "
                f"{starts!r:.80}."
            )
        longest = max(map(operator.add, known, sizes), default=0)
        if packed is None:
            positions = starts[:batch, None] + torch.arange(x.shape[1], device=t.device)
        else:
            sequence, position, real = packed.tokens
            positions = (position + starts[sequence] * real)[None]
    return from_bshd(apply_angles(x, freqs, interleaved, positions, longest), tensor_format)
