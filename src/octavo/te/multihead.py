"""Implements `MultiheadAttention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import TensorError, UsageError, require_choice
from octavo.nn.norm import Device
from octavo.te.arguments import ordered
from octavo.te.attributes import forwarded
from octavo.te.dot_product import DotProductAttention
from octavo.te.inference import InferenceParams
from octavo.te.linear import LayerNormLinear, Linear
from octavo.te.masks import Masks, Window
from octavo.te.module import Initialiser, Module
from octavo.te.norm import LayerNorm, RMSNorm
from octavo.te.rotary import apply_angles
from octavo.te.sequences import as_bshd, from_bshd, packing


class Projected(tuple[Tensor, ...]):
    """The heads of q, k and v. Given these as its input, attention leaves out both of its projections."""


class _L2Norm(nn.Module):
    """Scales the last axis to unit length."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (wide * (wide.square().sum(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype)


class MultiheadAttention(Module):
    """An optional norm, the q, k and v projections, attention and the output projection.

    Args:
        hidden_size: The size of the last axis of the input and of the output.
        num_attention_heads, num_gqa_groups, attention_dropout, attn_mask_type, window_size,
            bottom_right_diagonal, softcap, softmax_type, layer_number, qkv_format: As in
            `DotProductAttention`.
        kv_channels: The size of a head. The default is `hidden_size // num_attention_heads`.
        attention_type: "self", or "cross" to take keys and values from `encoder_output`.
        input_layernorm: Whether a norm comes first.
        layernorm_epsilon: That norm's epsilon.
        normalization, zero_centered_gamma, return_layernorm_output: As in `LayerNormLinear`, for that norm.
        init_method: A function that initialises the q, k and v weights in place.
        output_layer_init_method: The same for the output projection.
        bias, params_dtype, device, fuse_wgrad_accumulation, tp_group, tp_size, sequence_parallel,
            get_rng_state_tracker: As in `Linear`.
        set_parallel_mode: Whether the ranks of `tp_group` share the heads. Several ranks need it.
        return_bias: Whether `forward` returns the output projection's bias and does not add it.
        fuse_qkv_params: Whether q, k and v share one weight parameter.
        qkv_weight_interleaved: Whether that weight holds each group's q, k and v together. It needs
            `fuse_qkv_params`.
        rotary_pos_interleaved: Whether RoPE pairs neighbouring features, and not the two halves of a head.
        qk_norm_type: None, or the norm on each head of the queries and keys: "L2Normalization", "RMSNorm" or
            "LayerNorm". Each rank's gradient for its parameters covers only that rank's heads.
        qk_norm_eps: That norm's epsilon.
        qk_norm_before_rope: Whether that norm comes before RoPE, and not after it.
        ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad, ub_bulk_wgrad, name, seq_length,
            micro_batch_size: Ignored.

    Raises:
        UsageError: If an argument is unknown, `num_gqa_groups` does not divide the heads, or the ranks do not
            divide the groups.
    """

    qk_norm_type: str | None = None  # pickles from earlier releases lack it
    attn_mask_type = forwarded("core_attention", "attn_mask_type")
    window_size = forwarded("core_attention", "window_size")
    bottom_right_diagonal = forwarded("core_attention", "bottom_right_diagonal")
    softcap = forwarded("core_attention", "softcap")
    qkv_format = forwarded("core_attention", "qkv_format")
    layer_number = forwarded("core_attention", "layer_number")
    return_bias = forwarded("proj", "return_bias")

    @ordered(
        """hidden_size num_attention_heads kv_channels attention_dropout layernorm_epsilon init_method
        output_layer_init_method layer_number attn_mask_type window_size bottom_right_diagonal softcap
        tp_group tp_size num_gqa_groups fuse_wgrad_accumulation get_rng_state_tracker sequence_parallel
        params_dtype return_bias return_layernorm_output input_layernorm attention_type set_parallel_mode
        fuse_qkv_params zero_centered_gamma qkv_weight_interleaved rotary_pos_interleaved ub_overlap_ag
        ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad bias normalization device qkv_format
        name qk_norm_type qk_norm_eps qk_norm_before_rope seq_length micro_batch_size softmax_type"""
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
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        width = kv_channels or hidden_size // num_attention_heads
        groups = num_gqa_groups or num_attention_heads
        self.cross, self.rotary_pos_interleaved = attention_type == "cross", rotary_pos_interleaved
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.return_layernorm_output = return_layernorm_output and input_layernorm
        sizes = {"query": num_attention_heads * width, "key": groups * width, "value": groups * width}
        parallel: dict[str, Any] = {"tp_group": tp_group, "tp_size": tp_size}
        parallel |= {"sequence_parallel": sequence_parallel, "get_rng_state_tracker": get_rng_state_tracker}
        placed: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        common: Any = parallel | placed | {"bias": bias, "fuse_wgrad_accumulation": fuse_wgrad_accumulation}
        core = DotProductAttention(
            *(num_attention_heads, width, groups, attention_dropout, qkv_format, attn_mask_type),
            bottom_right_diagonal=bottom_right_diagonal,
            softcap=softcap,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            **parallel,
        )
        core.window_size = window_size  # as given, since it must suit only the mask type of each call
        if core.tp_size > 1 and not set_parallel_mode:
            raise UsageError(f"To share the heads among {core.tp_size} ranks, pass set_parallel_mode=True.")
        self.qk_norm_type, self.qk_norm_before_rope = qk_norm_type, qk_norm_before_rope
        if qk_norm_type is not None:
            norms = {"L2Normalization": None, "RMSNorm": RMSNorm, "LayerNorm": LayerNorm}
            require_choice("qk_norm_type", qk_norm_type, norms)
            norm = norms[qk_norm_type]
            self.q_norm, self.k_norm = (
                norm(width, qk_norm_eps, **placed) if norm else _L2Norm(qk_norm_eps) for _ in "qk"
            )

        def projection(names: tuple[str, ...], normed: bool, split: bool) -> Module:
            own = {name: sizes[name] for name in names}
            options: Any = common | {"init_method": init_method, "parameters_split": own if split else None}
            options["parallel_mode"] = "column" if set_parallel_mode else None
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
        self.core_attention = core if device is None else core.to(device)
        self.proj = Linear(
            sizes["query"],
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            **common,
        )

    @ordered(
        """hidden_states attention_mask encoder_output attn_mask_type window_size bottom_right_diagonal
        is_first_microbatch checkpoint_core_attention inference_params rotary_pos_emb core_attention_bias_type
        core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded
        max_seqlen_q max_seqlen_kv fast_zero_fill pad_between_seqs thd_attention_policies
        thd_attention_policy_dispatch softcap"""
    )
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Masks = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        pad_between_seqs: bool | None = None,
        softcap: float | None = None,
    ) -> Any:
        """Apply the layer.

        Args:
            hidden_states: The input, with its leading axes in the order of `qkv_format`.
            encoder_output: The source of keys and values in cross-attention.
            rotary_pos_emb: The angles from `RotaryPositionEmbedding`, or a pair of them for queries and keys.
                Positions restart in each "thd" sequence, and continue from those in a KV cache.
            attention_mask, attn_mask_type, window_size, bottom_right_diagonal, checkpoint_core_attention,
                core_attention_bias_type, core_attention_bias, alibi_slopes, cu_seqlens_q, cu_seqlens_kv,
                cu_seqlens_q_padded, cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv, pad_between_seqs,
                softcap: As in `DotProductAttention.forward`.
            inference_params: The KV cache. Cross-attention refuses it.
            is_first_microbatch: As in `Linear.forward`.
            fast_zero_fill: Ignored.
            thd_attention_policies, thd_attention_policy_dispatch: Refused unless left at the default.

        Returns:
            The output. With `return_bias` or `return_layernorm_output`, a tuple in which those follow in that
            order.

        Raises:
            UsageError: If an argument is refused or unknown, or cross-attention has no `encoder_output`.
            TensorError: If an input, a mask or the angles do not fit the layer.
        """
        core, reuse = self.core_attention, {"is_first_microbatch": is_first_microbatch}
        if self.cross and (encoder_output is None or inference_params is not None):
            raise UsageError("Cross-attention needs encoder_output, and takes no inference_params.")
        normed: list[Tensor] = []
        per_group = core.num_attention_heads // core.num_gqa_groups
        if is_projected := isinstance(hidden_states, Projected):
            q, k, v = hidden_states
        elif hidden_states.ndim != len(core.qkv_format) - 1:
            raise TensorError(
                f"In the {core.qkv_format!r} layout the input has {len(core.qkv_format) - 1} axes, but its "
                f"shape is {tuple(hidden_states.shape)}."
            )
        else:
            first = getattr(self, self._first)(hidden_states, **reuse)
            mixed, *normed = first if self.return_layernorm_output else (first,)
            if self.cross:
                (q,) = self._heads(mixed, (per_group,))
                k, v = self._heads(self.key_value(encoder_output, **reuse), (1, 1))
            else:
                q, k, v = self._heads(mixed, (per_group, 1, 1))
        if self.qk_norm_type and self.qk_norm_before_rope:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary_pos_emb is not None:
            for_q, for_k = rotary_pos_emb if isinstance(rotary_pos_emb, tuple) else (rotary_pos_emb,) * 2
            q = self._with_rope(q, for_q, inference_params, cu_seqlens_q, cu_seqlens_q_padded)
            k = self._with_rope(k, for_k, inference_params, cu_seqlens_kv, cu_seqlens_kv_padded)
        if self.qk_norm_type and not self.qk_norm_before_rope:
            q, k = self.q_norm(q), self.k_norm(k)
        context = core(
            *(q, k, v, attention_mask, None, cu_seqlens_q, cu_seqlens_kv),
            *(cu_seqlens_q_padded, cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv),
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            softcap=softcap,
            inference_params=inference_params,
            pad_between_seqs=pad_between_seqs,
        )
        if is_projected:
            return context
        projected = self.proj(context, **reuse)
        results = (*(projected if self.proj.return_bias else (projected,)), *normed)
        return results if len(results) > 1 else results[0]

    def _heads(self, mixed: Tensor, shares: tuple[int, ...]) -> list[Tensor]:
        """Split a projection's output into parts, each with `shares[i]` heads for every GQA group.

        In an interleaved weight each group's heads lie together. Otherwise the parts lie one after another.
        """
        core = self.core_attention
        groups, width = core.num_gqa_groups // core.tp_size, core.key_width
        if self.qkv_weight_interleaved:
            parts = mixed.unflatten(-1, (groups, sum(shares), width)).split(shares, -2)
            return [part.flatten(-3, -2) for part in parts]
        heads = mixed.unflatten(-1, (groups * sum(shares), width))
        return list(heads.split([groups * share for share in shares], -2))

    def _with_rope(
        self, x: Tensor, angles: Tensor, cache: InferenceParams | None, *offsets: Tensor | None
    ) -> Tensor:
        layout, positions, lengths = self.core_attention.qkv_format, None, None
        if cache is not None:
            step = cache._step(as_bshd(x, layout), layout)
            positions, lengths = step.tokens.position, step.total.on_host
        elif layout == "thd":
            packed = packing(x, *offsets)
            positions, lengths = packed.tokens.position[None], packed.lengths.on_host
        y = apply_angles(
            as_bshd(x, layout), angles, self.rotary_pos_interleaved, positions, max(lengths or [0])
        )
        return from_bshd(y, layout)
