"""Implements `TransformerLayer`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.core.errors import UsageError, require_choice
from octavo.nn.norm import Device
from octavo.te.arguments import ordered
from octavo.te.attributes import forwarded
from octavo.te.distributed import tensor_parallel_size
from octavo.te.half_blocks import in_half_blocks
from octavo.te.inference import InferenceParams
from octavo.te.linear import LayerNormMLP
from octavo.te.masks import Masks, Window
from octavo.te.module import Initialiser, Module, in_activation_dtype
from octavo.te.multihead import MultiheadAttention
from octavo.te.norm import LayerNorm, RMSNorm


def _sequences(
    side: str, offsets: Tensor | None, padded: Tensor | None, longest: int | None
) -> dict[str, Any]:
    """Return the keywords that describe the sequences of the queries, "q", or of the keys, "kv"."""
    return {f"cu_seqlens_{side}": offsets, f"cu_seqlens_{side}_padded": padded, f"max_seqlen_{side}": longest}


class TransformerLayer(Module):
    """A Transformer block: self-attention, cross-attention in a decoder, and an MLP, each with a residual.

    Args:
        hidden_size, num_attention_heads, num_gqa_groups, kv_channels, attention_dropout, layernorm_epsilon,
            fuse_qkv_params, qkv_weight_interleaved, rotary_pos_interleaved, layer_number, softcap,
            softmax_type, qk_norm_type, qk_norm_eps, qk_norm_before_rope: As in `MultiheadAttention`.
        ffn_hidden_size, activation, activation_params, normalization, zero_centered_gamma, bias,
            params_dtype, device, tp_group, tp_size, set_parallel_mode, sequence_parallel,
            get_rng_state_tracker: As in `LayerNormMLP`.
        fuse_wgrad_accumulation: As in `Linear`. It needs `fuse_qkv_params`.
        init_method: A function that initialises the q, k and v weights and the MLP's first weight in place.
        output_layer_init_method: The same for attention's output projection and the MLP's second weight.
        hidden_dropout: The dropout probability before each residual addition.
        drop_path_rate: The probability that training drops the output of self-attention, and that of the MLP,
            for an index of the first axis. That is a sample in "bshd", but a position in the other layouts.
        self_attn_mask_type, window_size, bottom_right_diagonal: The mask of self-attention, as in
            `DotProductAttention`.
        enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal: The same for
            cross-attention.
        apply_residual_connection_post_layernorm: Whether each residual is the norm's output, and not its
            input.
        output_layernorm: Whether the first norm moves from before self-attention to the end of the block.
        parallel_attention_mlp: Whether attention and the MLP both read the block's input.
        layer_type: "encoder", or "decoder" to add cross-attention.
        attn_input_format: The layout of the input: "sbhd", "bshd" or "thd".
        seq_length, micro_batch_size, ub_overlap_ag, ub_overlap_rs, ub_overlap_rs_dgrad, ub_bulk_dgrad,
            ub_bulk_wgrad, ub_tp_comm_overlap, name: Ignored.

    Raises:
        UsageError: If an argument is refused or unknown, or `parallel_attention_mlp` is combined with a
            decoder, `output_layernorm` or `apply_residual_connection_post_layernorm`.
    """

    drop_path_rate = 0.0  # pickles from earlier releases lack it
    self_attn_mask_type = forwarded("self_attention", "attn_mask_type")
    window_size = forwarded("self_attention", "window_size")
    bottom_right_diagonal = forwarded("self_attention", "bottom_right_diagonal")
    layer_number = forwarded("self_attention", "layer_number")
    enc_dec_attn_mask_type = forwarded("inter_attention", "attn_mask_type")
    enc_dec_window_size = forwarded("inter_attention", "window_size")
    enc_dec_bottom_right_diagonal = forwarded("inter_attention", "bottom_right_diagonal")
    softcap = forwarded("self_attention", "softcap")

    @ordered(
        """hidden_size ffn_hidden_size num_attention_heads num_gqa_groups layernorm_epsilon hidden_dropout
        attention_dropout init_method output_layer_init_method layer_number kv_channels self_attn_mask_type
        window_size bottom_right_diagonal softcap enc_dec_attn_mask_type enc_dec_bottom_right_diagonal
        enc_dec_window_size tp_group tp_size params_dtype get_rng_state_tracker fuse_wgrad_accumulation
        seq_length micro_batch_size sequence_parallel apply_residual_connection_post_layernorm
        output_layernorm parallel_attention_mlp layer_type drop_path_rate set_parallel_mode fuse_qkv_params
        rotary_pos_interleaved zero_centered_gamma qkv_weight_interleaved ub_tp_comm_overlap ub_overlap_ag
        ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad bias activation activation_params
        normalization device attn_input_format name qk_norm_type qk_norm_eps qk_norm_before_rope
        softmax_type"""
    )
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initialiser | None = None,
        output_layer_init_method: Initialiser | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        require_choice("layer_type", layer_type, ("encoder", "decoder"))
        from_norm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or from_norm or output_layernorm):
            raise UsageError(
                "parallel_attention_mlp is for an encoder layer with its norms and residuals as usual."
            )
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise UsageError("fuse_wgrad_accumulation=True needs fuse_qkv_params=True.")
        if not 0 <= drop_path_rate <= 1:
            raise UsageError(f"drop_path_rate is a probability from 0 to 1, not {drop_path_rate!r}.")
        self.drop_path_rate = drop_path_rate
        self.hidden_dropout, self.parallel_attention_mlp = hidden_dropout, parallel_attention_mlp
        sequence_parallel = sequence_parallel and tensor_parallel_size(tp_group, tp_size) > 1
        norm: Any = {
            "sequence_parallel": sequence_parallel,
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        common = norm | {"bias": bias, "normalization": normalization, "return_layernorm_output": from_norm}
        common |= {"init_method": init_method, "output_layer_init_method": output_layer_init_method}
        common |= {"tp_group": tp_group, "tp_size": tp_size, "set_parallel_mode": set_parallel_mode}
        common["get_rng_state_tracker"] = get_rng_state_tracker
        common["fuse_wgrad_accumulation"] = fuse_wgrad_accumulation

        def attention(
            kind: str, normed: bool, mask: str, window: Window, aligned: bool | None
        ) -> MultiheadAttention:
            return MultiheadAttention(
                *(hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon),
                attn_mask_type=mask,
                window_size=window,
                bottom_right_diagonal=aligned,
                num_gqa_groups=num_gqa_groups,
                input_layernorm=normed,
                attention_type=kind,
                fuse_qkv_params=fuse_qkv_params,
                qkv_weight_interleaved=qkv_weight_interleaved,
                rotary_pos_interleaved=rotary_pos_interleaved,
                qkv_format=attn_input_format,
                layer_number=layer_number,
                softcap=softcap,
                softmax_type=softmax_type,
                qk_norm_type=qk_norm_type,
                qk_norm_eps=qk_norm_eps,
                qk_norm_before_rope=qk_norm_before_rope,
                **common,
            )

        self.self_attention = attention(
            "self", not output_layernorm, self_attn_mask_type, window_size, bottom_right_diagonal
        )
        cross = (enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal)
        self.inter_attention = attention("cross", True, *cross) if layer_type == "decoder" else None
        if self.inter_attention is None:
            self.enc_dec_attn_mask_type, self.enc_dec_window_size, self.enc_dec_bottom_right_diagonal = cross
        self.layernorm_mlp = LayerNormMLP(
            *(hidden_size, ffn_hidden_size, layernorm_epsilon),
            activation=activation,
            activation_params=activation_params,
            **common,
        )
        last = LayerNorm if normalization == "LayerNorm" else RMSNorm
        self.layernorm = last(hidden_size, layernorm_epsilon, **norm) if output_layernorm else None

    @ordered(
        """hidden_states attention_mask self_attn_mask_type window_size bottom_right_diagonal encoder_output
        enc_dec_attn_mask enc_dec_attn_mask_type enc_dec_window_size enc_dec_bottom_right_diagonal
        is_first_microbatch checkpoint_core_attention inference_params rotary_pos_emb core_attention_bias_type
        core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv cu_seqlens_q_padded cu_seqlens_kv_padded
        max_seqlen_q max_seqlen_kv fast_zero_fill pad_between_seqs thd_attention_policies
        thd_attention_policy_dispatch softcap"""
    )
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Masks = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Masks = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
    ) -> Tensor:
        """Apply the block.

        Args:
            hidden_states: The input, with its leading axes in the order of `attn_input_format`.
            attention_mask: The mask of self-attention, as in `DotProductAttention.forward`.
            enc_dec_attn_mask: The same for cross-attention.
            self_attn_mask_type, window_size, bottom_right_diagonal, enc_dec_attn_mask_type,
                enc_dec_window_size, enc_dec_bottom_right_diagonal: Override the constructor's values.
            encoder_output, rotary_pos_emb, checkpoint_core_attention, core_attention_bias_type,
                core_attention_bias, alibi_slopes, pad_between_seqs, softcap, is_first_microbatch: As in
                `MultiheadAttention.forward`.
            cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q: The sequences of `hidden_states`, as in
                `DotProductAttention.forward`.
            cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv: The same for `encoder_output`.
            inference_params: The KV cache. A layer with cross-attention refuses it.
            fast_zero_fill: Ignored.
            thd_attention_policies, thd_attention_policy_dispatch: Refused unless left at the default.

        Returns:
            The output, in the shape of `hidden_states`.

        Raises:
            UsageError: If an argument is refused or unknown, or a decoder has no `encoder_output`.
            TensorError: If an input, a mask or the angles do not fit the layer.
        """
        x = in_activation_dtype(hidden_states)
        shared: dict[str, Any] = {
            "checkpoint_core_attention": checkpoint_core_attention,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "softcap": self.softcap if softcap is None and self.inter_attention is not None else softcap,
            "is_first_microbatch": is_first_microbatch,
            "inference_params": inference_params,
            "pad_between_seqs": pad_between_seqs,
            **_sequences("q", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q),
        }
        own = shared | _sequences("kv", cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        own |= {"attention_mask": attention_mask, "attn_mask_type": self_attn_mask_type}
        own |= {"window_size": window_size, "bottom_right_diagonal": bottom_right_diagonal}
        if (y := in_half_blocks(self, x, is_first_microbatch, own)) is not None:
            return y
        attended = self.self_attention(x, **own)
        if self.parallel_attention_mlp:
            return self._added(attended + self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch), x)
        x = self._added(attended, x)
        if self.inter_attention is not None:
            cross = (enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal)
            keys = _sequences("kv", cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
            attended = self.inter_attention(x, enc_dec_attn_mask, encoder_output, *cross, **shared, **keys)
            x = self._added(attended, x, drops_path=False)
        x = self._added(self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch), x)
        return x if self.layernorm is None else self.layernorm(x)

    def _added(self, result: Any, x: Tensor, drops_path: bool = True) -> Tensor:
        """Add a sublayer's output to its norm's output if it returned that too, and otherwise to `x`."""
        y, residual = result if isinstance(result, tuple) else (result, x)
        if self.training and 0 < self.hidden_dropout < 1:  # on a CPU, `F.dropout` would round its factor
            y = torch.native_dropout(y, self.hidden_dropout, True)[0]
        else:
            y = F.dropout(y, self.hidden_dropout, self.training)
        if drops_path and self.drop_path_rate and self.training:
            y = y * F.dropout(y.new_ones(len(y), *(1,) * (y.ndim - 1)), self.drop_path_rate)
        return residual + y
