"""Implements `DotProductAttention`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.nn.fused.attention import AttentionOptions, attend
from octavo.nn.fused.softmax import check_mask
from octavo.te import masks
from octavo.te.arguments import ordered
from octavo.te.context import checkpoint, region
from octavo.te.distributed import tensor_parallel_size
from octavo.te.inference import InferenceParams
from octavo.te.masks import Band, Masks, Visible, Window
from octavo.te.module import Module, place
from octavo.te.sequences import LAYOUTS, Buckets, as_bshd, buckets, from_bshd, packing

_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class _Scoring(NamedTuple):
    """What one call does to the scores, whatever the layout."""

    band: Band
    softcap: float
    bias: Tensor | None  # on the scaled scores
    bias_is_capped: bool
    slopes: Tensor | None
    recompute: bool


def _unpacked(parts: list[Tensor | None], qkv: Tensor | None, kv: Tensor | None, axis: int) -> list[Tensor]:
    """Return the queries, keys and values, of which `qkv` or `kv` may hold several along `axis`."""
    for packed, count in ((qkv, 3), (kv, 2)):
        if packed is None:
            continue
        if any(part is not None for part in parts[-count:]):
            raise UsageError("Keys, values or queries were given twice: packed, and once more.")
        if axis not in (-3, -2) or packed.ndim < 4 or packed.shape[axis] != count:
            raise TensorError(
                f"qkv_interleave_dim must be -3 or -2, and name an axis of size {count}; got {axis} for "
                f"shape {tuple(packed.shape)}."
            )
        parts[-count:] = packed.unbind(axis)
    if len(given := [part for part in parts if part is not None]) < 3:
        raise UsageError("Attention needs queries, keys and values: apart, or in qkv_layer or kv_layer.")
    return given


class DotProductAttention(Module):
    """Scaled dot-product attention. It runs in FP8 inside an `autocast` whose recipe has `fp8_dpa=True`.

    Args:
        num_attention_heads: The number of query heads, on all ranks together.
        kv_channels: The size of a head, or a pair of the sizes for keys and for values.
        num_gqa_groups: The number of key and value heads. By default there is one for each query head.
        attention_dropout: The dropout probability for the attention weights in training.
        qkv_format: The layout of the inputs: "sbhd", "bshd", or "thd" for packed sequences.
        attn_mask_type: "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right",
            "padding_causal_bottom_right" or "arbitrary".
        window_size: How many keys to the left and to the right a query sees.
        bottom_right_diagonal: With False, the window and ALiBi of a non-causal mask are aligned to the
            top-left corner and not the bottom-right one.
        softcap: If positive, the scaled scores s become softcap * tanh(s / softcap). They are then held in
            memory, since no fused kernel caps them.
        tp_group, tp_size: The ranks that share the heads. The inputs hold only this rank's.
        get_rng_state_tracker: Returns the tracker whose `fork()` dropout runs under.
        sequence_parallel: With True, dropout does not use that tracker.
        layer_number: This layer's place in a KV cache, from 1.
        attention_type: "self" or "cross". Both compute the same.
        softmax_scale: The factor on the scores. The default is 1 / sqrt(size of a key head).
        softmax_type: "vanilla". "off-by-one" adds 1 to softmax's denominator, and "learnable" adds
            exp(softmax_offset), which is a parameter with an entry for each head.
        cp_comm_type, name: Ignored.
        cp_group, cp_global_ranks, cp_stream, return_max_logit: Refused unless left at the default.

    Raises:
        UsageError: If an argument is refused or unknown, `num_gqa_groups` does not divide the heads, the
            ranks do not divide the groups, or the window does not suit the mask type.
    """

    # Pickles from earlier releases lack these.
    softcap, softmax_type, layer_number = 0.0, "vanilla", 1
    value_width: int | None = None
    _dropout_tracker: Callable[[], Any] | None = None

    @ordered(
        """num_attention_heads kv_channels num_gqa_groups attention_dropout qkv_format attn_mask_type
        window_size bottom_right_diagonal softcap sequence_parallel tp_size get_rng_state_tracker tp_group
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
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        require_choice("qkv_format", qkv_format, LAYOUTS)
        require_choice("attention_type", attention_type, ("self", "cross"))
        require_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        window = masks.band(attn_mask_type, window_size, None)[:2]
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = num_gqa_groups or num_attention_heads
        self.tp_group, self.tp_size = tp_group, tensor_parallel_size(tp_group, tp_size)
        if num_attention_heads % self.num_gqa_groups or self.num_gqa_groups % self.tp_size:
            raise UsageError(
                f"num_gqa_groups={self.num_gqa_groups} must divide the {num_attention_heads} heads, "
                f"and be a multiple of tp_size={self.tp_size}."
            )
        widths = (kv_channels, None) if isinstance(kv_channels, int) else kv_channels
        self.key_width, self.value_width = widths
        self.softmax_scale = 1 / math.sqrt(self.key_width) if softmax_scale is None else softmax_scale
        self.attention_dropout, self.softcap, self.softmax_type = attention_dropout, softcap, softmax_type
        self.qkv_format, self.attn_mask_type = qkv_format, attn_mask_type
        self.window_size: Window = window_size and window
        self.bottom_right_diagonal = bottom_right_diagonal
        self.layer_number = 1 if layer_number is None else layer_number
        self._dropout_tracker = None if sequence_parallel else get_rng_state_tracker
        if softmax_type == "learnable":
            heads = num_attention_heads // self.tp_size
            self.softmax_offset = nn.Parameter(torch.zeros(heads, **place(None, None)))

    def reset_parameters(self) -> None:
        """Set a learnable `softmax_offset` to zero."""
        for offset in self.parameters():
            nn.init.zeros_(offset)

    @ordered(
        """query_layer key_layer value_layer attention_mask qkv_format cu_seqlens_q cu_seqlens_kv
        cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv attn_mask_type window_size
        bottom_right_diagonal softcap checkpoint_core_attention core_attention_bias_type core_attention_bias
        alibi_slopes fast_zero_fill inference_params pad_between_seqs fp8_output bf16_backward num_splits
        score_mod score_mod_bprop score_mod_tensors score_mod_bprop_tensors qkv_layer kv_layer
        qkv_interleave_dim thd_attention_policies thd_attention_policy_dispatch"""
    )
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Masks = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Tensor:
        """Compute attention.

        Args:
            query_layer: The queries, with axes in the order of `qkv_format`.
            key_layer: The keys, in the same layout.
            value_layer: The values, in the same layout.
            attention_mask: For a padding or arbitrary mask type, a bool tensor in which True hides. A pair
                gives separate padding masks for queries and keys.
            cu_seqlens_q, cu_seqlens_kv: The running totals of the sequences' lengths, from 0. "thd" needs
                them, and a padding mask type. In the other layouts they take the place of a padding mask.
            cu_seqlens_q_padded, cu_seqlens_kv_padded: For "thd" with gaps, where each sequence begins.
            pad_between_seqs: With True, those two must be given.
            max_seqlen_q, max_seqlen_kv: The lengths to which a CUDA graph pads each "thd" sequence.
            qkv_format, attn_mask_type, window_size, bottom_right_diagonal, softcap: Override the
                constructor's values.
            checkpoint_core_attention: Whether backward recomputes the attention.
            core_attention_bias_type: "no_bias", "pre_scale_bias", "post_scale_bias" or "alibi".
            core_attention_bias: The bias on the scores, which broadcasts to [batch, heads, queries, keys].
                It is refused for "thd".
            alibi_slopes: The slopes of this rank's heads, as [heads] or [batch, heads]. The default is the
                ALiBi paper's.
            inference_params: The KV cache, which also gives the lengths. It needs a padding mask type.
            qkv_layer, kv_layer: Queries, keys and values, or the last two, stacked in one tensor.
            qkv_interleave_dim: The axis along which they are stacked, -3 or -2.
            fast_zero_fill, bf16_backward: Ignored.
            fp8_output, num_splits, score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors,
                thd_attention_policies, thd_attention_policy_dispatch: Refused unless left at the default.

        Returns:
            The output, whose last axis joins all heads. Padding, and a query that sees no key, gets zeros.

        Raises:
            UsageError: If an argument is refused or unknown, or does not go with the others.
            TensorError: If the shapes or lengths do not fit, or a needed mask is missing or not bool.
        """
        layout, kind = qkv_format or self.qkv_format, attn_mask_type or self.attn_mask_type
        q, k, v = _unpacked([query_layer, key_layer, value_layer], qkv_layer, kv_layer, qkv_interleave_dim)
        self._check_shapes(q, k, v, layout)
        aligned = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        band = masks.band(kind, window_size or self.window_size, aligned)
        if "padding" not in kind and (layout == "thd" or inference_params is not None):
            raise UsageError(
                f"The thd layout and a KV cache need a padding mask type, such as 'padding_causal', not "
                f"{kind!r}."
            )
        if layout == "thd" and core_attention_bias is not None:
            raise UsageError("octavo.te takes no core_attention_bias in the thd layout; use bshd or sbhd.")
        if not 0 <= (softcap := self.softcap if softcap is None else softcap) < math.inf:
            raise UsageError(f"softcap must be a finite number that is 0 or more, not {softcap}.")
        biases = self._biases(core_attention_bias_type, core_attention_bias, alibi_slopes, q)
        scoring = _Scoring(band, softcap, *biases, checkpoint_core_attention)

        if inference_params is not None:
            if "causal" in kind:  # the new tokens are the last ones
                scoring = scoring._replace(band=band._replace(bottom_right=True))
            y = self._cached(q, k, v, layout, inference_params, scoring)
        elif layout == "thd":
            if pad_between_seqs and (cu_seqlens_q_padded is None or cu_seqlens_kv_padded is None):
                raise UsageError("pad_between_seqs=True needs cu_seqlens_q_padded and cu_seqlens_kv_padded.")
            sides = (
                packing(q, cu_seqlens_q, cu_seqlens_q_padded),
                packing(k, cu_seqlens_kv, cu_seqlens_kv_padded),
            )
            y = self._packed(q, k, v, *buckets(*sides, (max_seqlen_q, max_seqlen_kv)), scoring)
        else:
            q, k, v = as_bshd(q, layout), as_bshd(k, layout), as_bshd(v, layout)
            pair = attention_mask if isinstance(attention_mask, tuple | list) else (attention_mask,) * 2
            if "padding" in kind:
                real_q = masks.real_tokens(q, cu_seqlens_q, pair[0], kind)
                real_k = masks.real_tokens(k, cu_seqlens_kv, pair[1], kind)
                finer = masks.finer_than_padding(q, k, pair[1], kind) if cu_seqlens_kv is None else None
                y = self._padded(q, k, v, real_q, real_k, finer, scoring)
            else:
                keep = masks.kept(pair[1], kind) if kind == "arbitrary" else None
                y = self._attend(q, k, v, Visible(keep, k.shape[1] - q.shape[1]), scoring)
            y = from_bshd(y, layout)
        return y.flatten(-2).contiguous()

    def _check_shapes(self, q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
        require_choice("qkv_format", layout, LAYOUTS)
        heads, groups = self.num_attention_heads // self.tp_size, self.num_gqa_groups // self.tp_size
        ends = [(heads, self.key_width), (groups, self.key_width), (groups, self.value_width or v.shape[-1])]
        shapes = [tuple(part.shape) for part in (q, k, v)]
        if [shape[len(layout) - 2 :] for shape in shapes] != ends or shapes[1][:-1] != shapes[2][:-1]:
            raise TensorError(
                f"In the {layout!r} layout, queries, keys and values must end in {ends}, with a value for "
                f"each key; got shapes {shapes}."
            )

    def _biases(
        self, kind: str, bias: Tensor | None, slopes: Tensor | None, q: Tensor
    ) -> tuple[Tensor | None, bool, Tensor | None]:
        """Return the bias on the scaled scores, whether a softcap covers it, and ALiBi's slopes."""
        require_choice("core_attention_bias_type", kind, _BIAS_TYPES)
        if (bias is not None) != ("scale" in kind) or (slopes is not None and kind != "alibi"):
            raise UsageError(
                "core_attention_bias goes with the core_attention_bias_type 'pre_scale_bias' or "
                f"'post_scale_bias', and alibi_slopes with 'alibi'; the type is {kind!r}."
            )
        if kind == "alibi" and slopes is None:
            if self.tp_size > 1 and self.tp_group is None:
                raise UsageError("ALiBi's default slopes depend on the rank; call set_tensor_parallel_group.")
            shares = masks.default_slopes(self.num_attention_heads, q.device).chunk(self.tp_size)
            slopes = shares[self.tp_group.rank() if self.tp_size > 1 else 0]
        if slopes is not None and (slopes.ndim > 2 or slopes.shape[-1:] != q.shape[-2:-1]):
            raise TensorError(
                f"alibi_slopes must be [heads] or [batch, heads] for {q.shape[-2]} heads, not "
                f"{tuple(slopes.shape)}."
            )
        if bias is not None and kind == "pre_scale_bias":
            return bias * self.softmax_scale, True, None
        return bias, False, slopes

    def _padded(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        real_q: Tensor,
        real_k: Tensor,
        finer: Tensor | None,
        scoring: _Scoring,
    ) -> Tensor:
        """Attend within the real tokens of a `bshd` batch. The others may hold anything, even NaN."""
        keep = real_k[:, None, None] if finer is None else finer
        visible = Visible(keep, (real_k.sum(1) - real_q.sum(1)).view(-1, 1, 1, 1))
        real_q, real_k = real_q[..., None, None], real_k[..., None, None]
        y = self._attend(q.where(real_q, 0), k.where(real_k, 0), v.where(real_k, 0), visible, scoring)
        return y.where(real_q, 0)

    def _packed(
        self, q: Tensor, k: Tensor, v: Tensor, queries: Buckets, keys: Buckets, scoring: _Scoring
    ) -> Tensor:
        """Attend within each sequence of `thd` tensors, one bucket at a time."""
        outputs, slopes, count = [], scoring.slopes, sum(len(own.on_device) for own in queries.lengths)
        if slopes is not None and slopes.shape[:-1].numel() not in (1, count):
            raise TensorError(f"alibi_slopes has {len(slopes)} rows, but there are {count} sequences.")
        for at, parts in enumerate(zip(queries.pad(q), keys.pad(k), keys.pad(v), strict=True)):
            visible = masks.within(queries.lengths[at], keys.lengths[at], parts[1].shape[1], scoring.band)
            if slopes is not None and slopes.ndim == 2 and len(slopes) > 1:
                scoring = scoring._replace(slopes=slopes[queries.members[at]])
            outputs.append(self._attend(*parts, visible, scoring))
        return queries.pack(outputs)

    def _cached(
        self, q: Tensor, k: Tensor, v: Tensor, layout: str, cache: InferenceParams, scoring: _Scoring
    ) -> Tensor:
        """Add the new keys and values to the cache, and attend to all that it holds."""
        if q.shape[:-2] != k.shape[:-2]:
            raise TensorError(f"A KV cache needs a new key for each query; got {q.shape} and {k.shape}.")
        step = cache._step(as_bshd(q, layout), layout)
        k, v = cache._append(self.layer_number, self, step, as_bshd(k, layout), as_bshd(v, layout))
        visible = masks.within(step.new, step.total, k.shape[1], scoring.band)
        if scoring.bias is not None:  # it spans the whole cache
            scoring = scoring._replace(bias=scoring.bias[..., : k.shape[1]])
        if step.packed is not None:
            rows = Buckets(step.packed, [range(len(k))], cache.max_ctx_len or len(q))
            return rows.pack([self._attend(rows.pad(q)[0], k, v, visible, scoring)])
        y = self._attend(as_bshd(q, layout), k, v, visible, scoring)
        return from_bshd(y.where(step.tokens.real[..., None, None], 0), layout)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Visible, scoring: _Scoring) -> Tensor:
        """Attend in a dense `bshd` batch."""
        forks = self.training and self.attention_dropout > 0
        tracker = self._dropout_tracker if forks else None
        with tracker().fork() if tracker else contextlib.nullcontext():
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            if scoring.recompute:
                y = checkpoint(self._weigh, q, k, v, visible, scoring, use_reentrant=False)
            else:
                y = self._weigh(q, k, v, visible, scoring)
        return y.transpose(1, 2)

    def _weigh(self, q: Tensor, k: Tensor, v: Tensor, visible: Visible, scoring: _Scoring) -> Tensor:
        """Build the mask and attend, on [batch, heads, tokens, width]."""
        bias, capped = scoring.bias, None
        if scoring.slopes is not None:
            bias = masks.alibi(q, k, scoring.slopes, visible, scoring.band)
        for given in (bias, visible.keep):
            if given is not None:
                check_mask(given, (*q.shape[:3], k.shape[2]), q.device)
        if scoring.softcap and scoring.bias_is_capped:
            bias, capped = None, bias
        mask, causal = masks.scores_mask(q, k, visible, scoring.band)
        if bias is not None:
            mask = bias if mask is None else torch.where(mask, bias, -math.inf)
        if self.softmax_type != "vanilla":
            # One more key, of zeros and with a value of zeros, adds to the denominator only.
            offset = self.softmax_offset if self.softmax_type == "learnable" else q.new_zeros(1)
            mask, causal = masks.with_sink(q, k, mask, causal, offset), False
            capped = None if capped is None else F.pad(capped.expand(*capped.shape[:-1], k.shape[2]), (0, 1))
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        dropout, fp8 = self.attention_dropout if self.training else 0.0, region().fp8_attention
        options = AttentionOptions(self.softmax_scale, causal, dropout, fp8, False, scoring.softcap, capped)
        return attend(q, k, v, mask, options)[0]
