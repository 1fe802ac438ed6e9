"""`DotProductAttention`, and Transformer Engine's ways to describe a mask, in which True hides."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.nn.fused.attention import AttentionOptions, attend
from octavo.te.arguments import ordered
from octavo.te.context import checkpoint, region
from octavo.te.module import Module

Masks = Tensor | tuple[Tensor, Tensor] | None
Window = tuple[int, int] | None

_MASK_TYPES = (
    *("no_mask", "padding", "causal", "padding_causal", "padding,causal", "causal,padding"),
    *("causal_bottom_right", "padding_causal_bottom_right", "arbitrary"),
)
# From each layout to [batch, heads, tokens, width].
LAYOUTS = {"sbhd": (1, 2, 0, 3), "bshd": (0, 2, 1, 3)}


def check_options(layout: str, mask_type: str) -> None:
    require_choice("qkv_format for octavo.te", layout, LAYOUTS)
    require_choice("attn_mask_type", mask_type, _MASK_TYPES)


def from_heads_first(x: Tensor, layout: str) -> Tensor:
    return x.permute([LAYOUTS[layout].index(axis) for axis in range(4)])


def _visible(
    q: Tensor, k: Tensor, given: Masks, kind: str, window: Window, bottom_right: bool | None
) -> tuple[Tensor | None, bool]:
    """What each query may see, and whether that is still to be cut to the top-left triangle."""
    queries, keys, parts = q.shape[2], k.shape[2], []
    shift: Any = keys - queries
    if "padding" in kind or kind == "arbitrary":
        pair = given if isinstance(given, tuple | list) else (given, given)
        if not all(isinstance(mask, Tensor) and mask.dtype == torch.bool for mask in pair):
            raise TensorError(f"attn_mask_type={kind!r} needs a bool attention_mask, in which True hides.")
        for_queries, for_keys = (~mask for mask in pair)  # type: ignore[operator]
        parts.append(for_keys)
        if kind != "arbitrary":
            parts.append(for_queries.transpose(-1, -2))
            shift = for_keys.sum(-1, keepdim=True) - for_queries.sum(-1, keepdim=True)
    causal = "causal" in kind
    if causal or bottom_right is False:
        shift = shift if "bottom_right" in kind else 0
    before, after = window or (-1, -1)
    after = 0 if causal else after
    triangle = after == 0 and isinstance(shift, int) and shift == 0
    if before >= 0 or (after >= 0 and not triangle):
        rows, cols = torch.arange(queries, device=q.device)[:, None], torch.arange(keys, device=q.device)
        distance = cols - rows - shift
        parts += [distance >= -before] * (before >= 0) + [distance <= after] * (after >= 0)
    return functools.reduce(torch.logical_and, parts) if parts else None, triangle


class DotProductAttention(Module):
    @ordered(
        """num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format attn_mask_type
        window_size bottom_right_diagonal sequence_parallel tp_size get_rng_state_tracker tp_group
        layer_number attention_type cp_group cp_global_ranks cp_stream cp_comm_type softmax_scale softmax_type
        return_max_logit name"""
    )
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
    ) -> None:
        super().__init__()
        check_options(qkv_format, attn_mask_type)
        require_choice("attention_type", attention_type, ("self", "cross"))
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        if num_attention_heads % self.num_gqa_groups:
            raise UsageError(
                f"num_gqa_groups={num_gqa_groups} must divide num_attention_heads={num_attention_heads}."
            )
        self.key_width = kv_channels if isinstance(kv_channels, int) else kv_channels[0]
        self.softmax_scale = 1 / math.sqrt(self.key_width) if softmax_scale is None else softmax_scale
        self.attention_dropout = attention_dropout
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal

    @ordered(
        """query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q cu_seqlens_kv
        cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv attn_mask_type window_size
        bottom_right_diagonal checkpoint_core_attention core_attention_bias_type core_attention_bias
        alibi_slopes fast_zero_fill inference_params pad_between_seqs fp8_output bf16_backward num_splits
        score_mod score_mod_bprop score_mod_tensors score_mod_bprop_tensors qkv_layer kv_layer
        qkv_interleave_dim"""
    )
    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Masks = None,
        qkv_format: str | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
    ) -> Tensor:
        layout, kind = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        check_options(layout, kind)
        given = (query_layer, key_layer, value_layer)
        expected = [(self.num_attention_heads, self.key_width), (self.num_gqa_groups, self.key_width)]
        if any(part.ndim != 4 for part in given) or [tuple(part.shape[2:]) for part in given[:2]] != expected:
            raise TensorError(
                f"In the {layout!r} layout, queries must end in {expected[0]} and keys in "
                f"{expected[1]}; got shapes {[tuple(part.shape) for part in given]}."
            )
        q, k, v = (part.permute(LAYOUTS[layout]) for part in given)
        aligned = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        mask, causal = _visible(q, k, attention_mask, kind, window_size or self.window_size, aligned)
        if (bias := self._bias(core_attention_bias_type, core_attention_bias)) is not None:
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
        dropout = self.attention_dropout if self.training else 0.0
        options = AttentionOptions(self.softmax_scale, causal, dropout, region().fp8_attention)
        if checkpoint_core_attention:
            context, _ = checkpoint(attend, q, k, v, mask, options, use_reentrant=False)
        else:
            context, _ = attend(q, k, v, mask, options)
        return from_heads_first(context, layout).flatten(2).contiguous()

    def _bias(self, kind: str, bias: Tensor | None) -> Tensor | None:
        require_choice(
            "core_attention_bias_type for octavo.te", kind, ("no_bias", "pre_scale_bias", "post_scale_bias")
        )
        if (bias is None) != (kind == "no_bias"):
            raise UsageError(
                "core_attention_bias and a core_attention_bias_type other than 'no_bias' go together."
            )
        return bias * self.softmax_scale if bias is not None and kind == "pre_scale_bias" else bias
