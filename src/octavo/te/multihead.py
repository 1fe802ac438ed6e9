"""Implements `MultiheadAttention`."""

from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import UsageError
from octavo.nn.norm import Device
from octavo.te.arguments import ordered
from octavo.te.attention import LAYOUTS, DotProductAttention, Masks, Window, from_heads_first
from octavo.te.linear import LayerNormLinear, Linear
from octavo.te.module import Initialiser, Module
from octavo.te.rotary import apply_angles


class MultiheadAttention(Module):
    """An optional norm, the q, k and v projections, attention and the output projection.

    Args:
        hidden_size: The size of the last axis of the input and of the output.
        num_attention_heads, num_gqa_groups, attention_dropout, attn_mask_type, window_size,
            bottom_right_diagonal, qkv_format: As in `DotProductAttention`.
        kv_channels: The size of a head. The default is `hidden_size // num_attention_heads`.
        attention_type: "self", or "cross" to take keys and values from `encoder_output`.
        input_layernorm: Whether a norm comes first.
        layernorm_epsilon: That norm's epsilon.
        normalization, zero_centered_gamma, return_layernorm_output: As in `LayerNormLinear`, for that norm.
        init_method: A function that initialises the q, k and v weights in place.
        output_layer_init_method: The same for the output projection.
        bias, params_dtype, device: As in `Linear`.
        return_bias: Whether `forward` returns the output projection's bias and does not add it.
        fuse_qkv_params: Whether q, k and v share one weight parameter.
        qkv_weight_interleaved: Whether that weight holds each group's q, k and v together. It needs
            `fuse_qkv_params`.
        rotary_pos_interleaved: Whether RoPE pairs neighbouring features, and not the two halves of a head.
        layer_number, sequence_parallel, set_parallel_mode, ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad,
            ub_bulk_dgrad, ub_bulk_wgrad, name, qk_norm_eps, seq_length, micro_batch_size: Ignored.
        tp_group, tp_size, fuse_wgrad_accumulation, get_rng_state_tracker, qk_norm_type, qk_norm_before_rope,
            softmax_type: Refused unless left at the default.

    Raises:
        UsageError: If an argument is refused or unknown, or `num_gqa_groups` does not divide the heads.
    """

    @ordered(
        """hidden_size num_attention_heads kv_channels attention_dropout layernorm_epsilon init_method
        output_layer_init_method layer_number attn_mask_type window_size bottom_right_diagonal tp_group
        tp_size num_gqa_groups fuse_wgrad_accumulation get_rng_state_tracker sequence_parallel params_dtype
        return_bias return_layernorm_output input_layernorm attention_type set_parallel_mode fuse_qkv_params
        zero_centered_gamma qkv_weight_interleaved rotary_pos_interleaved ub_overlap_ag ub_overlap_rs
        ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad bias normalization device qkv_format name qk_norm_type
        qk_norm_eps qk_norm_before_rope seq_length micro_batch_size softmax_type"""
    )
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Initialiser | None = None,
        output_layer_init_method: Initialiser | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        num_gqa_groups: int | None = None,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
    ) -> None:
        super().__init__()
        width = kv_channels or hidden_size // num_attention_heads
        groups = num_gqa_groups or num_attention_heads
        self.cross, self.rotary_pos_interleaved = attention_type == "cross", rotary_pos_interleaved
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        sizes = {"query": num_attention_heads * width, "key": groups * width, "value": groups * width}
        common: dict[str, Any] = {"bias": bias, "params_dtype": params_dtype, "device": device}

        def projection(names: tuple[str, ...], normed: bool, split: bool) -> Module:
            own = {name: sizes[name] for name in names}
            options: Any = common | {"init_method": init_method, "parameters_split": own if split else None}
            if not normed:
                return Linear(hidden_size, sum(own.values()), **options)
            options |= {"normalization": normalization, "zero_centered_gamma": zero_centered_gamma}
            options |= {"eps": layernorm_epsilon, "return_layernorm_output": return_layernorm_output}
            return LayerNormLinear(hidden_size, sum(own.values()), **options)

        if self.cross:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            split = input_layernorm and not fuse_qkv_params
            self.add_module(self._first, projection(("query",), input_layernorm, split))
            self.key_value = projection(("key", "value"), False, not fuse_qkv_params)
        else:
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self.add_module(self._first, projection(tuple(sizes), input_layernorm, not fuse_qkv_params))
        self.core_attention = DotProductAttention(
            *(num_attention_heads, width, groups, attention_dropout, qkv_format, attn_mask_type, window_size),
            bottom_right_diagonal=bottom_right_diagonal,
            attention_type=attention_type,
        )
        self.proj = Linear(
            sizes["query"],
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            **common,
        )

    @ordered(
        """hidden_states attention_mask encoder_output attn_mask_type window_size bottom_right_diagonal
        is_first_microbatch checkpoint_core_attention inference_params rotary_pos_emb core_attention_bias_type
        core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded
        max_seqlen_q max_seqlen_kv fast_zero_fill pad_between_seqs"""
    )
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Masks = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            hidden_states: The input, with sequence and batch axes in the order of `qkv_format`.
            encoder_output: The source of keys and values in cross-attention.
            rotary_pos_emb: The angles from `RotaryPositionEmbedding`, or a pair of them for queries and keys.
            attention_mask, attn_mask_type, window_size, bottom_right_diagonal, checkpoint_core_attention,
                core_attention_bias_type, core_attention_bias: As in `DotProductAttention.forward`.
            is_first_microbatch, max_seqlen_q, max_seqlen_kv, fast_zero_fill: Ignored.
            inference_params, alibi_slopes, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded,
                cu_seqlens_kv_padded, pad_between_seqs: Refused unless left at the default.

        Returns:
            The output. With `return_bias` or `return_layernorm_output`, a tuple in which those follow in that
            order.

        Raises:
            UsageError: If an argument is refused or unknown, or cross-attention has no `encoder_output`.
            TensorError: If an input, a mask or the angles do not fit the layer.
        """
        first, core = getattr(self, self._first)(hidden_states), self.core_attention
        mixed, *normed = first if self.return_layernorm_output else (first,)
        per_group = core.num_attention_heads // core.num_gqa_groups
        if not self.cross:
            q, k, v = self._heads(mixed, (per_group, 1, 1))
        elif encoder_output is None:
            raise UsageError("Cross-attention needs encoder_output.")
        else:
            q, k, v = *self._heads(mixed, (per_group,)), *self._heads(self.key_value(encoder_output), (1, 1))
        if rotary_pos_emb is not None:
            for_q, for_k = rotary_pos_emb if isinstance(rotary_pos_emb, tuple) else (rotary_pos_emb,) * 2
            q, k = self._with_rope(q, for_q), self._with_rope(k, for_k)
        context = core(
            *(q, k, v, attention_mask),
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
        )
        projected = self.proj(context)
        results = (*(projected if self.proj.return_bias else (projected,)), *normed)
        return results if len(results) > 1 else results[0]

    def _heads(self, mixed: Tensor, shares: tuple[int, ...]) -> list[Tensor]:
        """Split a projection's output into parts, each with `shares[i]` heads for every GQA group.

        In an interleaved weight each group's heads lie together. Otherwise the parts lie one after another.
        """
        groups, width = self.core_attention.num_gqa_groups, self.core_attention.key_width
        if self.qkv_weight_interleaved:
            parts = mixed.unflatten(-1, (groups, sum(shares), width)).split(shares, -2)
            return [part.flatten(-3, -2) for part in parts]
        heads = mixed.unflatten(-1, (groups * sum(shares), width))
        return list(heads.split([groups * share for share in shares], -2))

    def _with_rope(self, x: Tensor, angles: Tensor) -> Tensor:
        layout = self.core_attention.qkv_format
        y = apply_angles(x.permute(LAYOUTS[layout]), angles, self.rotary_pos_interleaved)
        return from_heads_first(y, layout)
