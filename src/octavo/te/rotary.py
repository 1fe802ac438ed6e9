"""Implements RoPE as Transformer Engine passes it: as angles of shape [tokens, 1, 1, width]."""

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError
from octavo.nn.fused.rotary import apply_rope
from octavo.te.module import place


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


def apply_angles(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to `x`, of shape [batch, heads, tokens, width].

    Interleaved features come out regrouped into two halves. Queries and keys are regrouped alike, so the
    scores do not change.
    """
    tokens, width = x.shape[2], angles.shape[-1]
    if angles.ndim != 4 or len(angles) < tokens or width > x.shape[3] or width % 2 or angles.requires_grad:
        raise TensorError(
            f"rotary_pos_emb must be fixed angles of shape [at least {tokens}, 1, 1, an even width up to "
            f"{x.shape[3]}], not {tuple(angles.shape)}."
        )
    part, table = x[..., :width], angles[:tokens].float().reshape(1, tokens, width).to(x.device)
    if interleaved:
        part, table = (torch.cat([own[..., ::2], own[..., 1::2]], -1) for own in (part, table))
    y = apply_rope(part, table.cos(), table.sin())
    return y if width == x.shape[3] else torch.cat([y, x[..., width:]], -1)
