"""Runs a `TransformerLayer` as two autograd nodes, one before attention and one after.

That saves host time and launches. The layer's linear modules are never called, so a layer in which one of
them is hooked, wrapped or replaced runs module by module.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from octavo.kernels.runtime.torch_internals import in_dispatch_mode
from octavo.nn.fused.consumers import runs_own_forward
from octavo.nn.fused.half_block import planned_step
from octavo.nn.fused.layer_shapes import Options
from octavo.nn.operands import bias_of
from octavo.te.activations import FUSED
from octavo.te.context import region
from octavo.te.linear import LayerNormLinear, LayerNormMLP, Linear
from octavo.te.multihead import MultiheadAttention, Projected
from octavo.te.rotary import tables_for

_KINDS = (MultiheadAttention, LayerNormLinear, Linear, LayerNormMLP)
_FORWARDS = tuple([kind.forward for kind in _KINDS])
_NORM = ("layer_norm_weight", "layer_norm_bias")


def _parts(layer: Any) -> tuple[Any, ...] | None:
    """Return the attention and the three linear modules, or None if the layer is no plain pre-norm block."""
    attention, mlp = layer._modules["self_attention"], layer._modules["layernorm_mlp"]
    if type(attention) is not MultiheadAttention:
        return None
    parts: Any = attention, attention._modules.get("layernorm_qkv"), attention._modules["proj"], mlp
    if tuple(map(type, parts)) != _KINDS or not all(map(runs_own_forward, parts)):
        return None
    if tuple([kind.forward for kind in _KINDS]) != _FORWARDS:  # a class was patched
        return None
    _, qkv, proj, _ = parts
    unusual = (
        *(layer.parallel_attention_mlp, layer.inter_attention, layer.layernorm, qkv.return_layernorm_output),
        *(mlp.return_layernorm_output, mlp.checkpoint, mlp.activation not in FUSED, proj.save_original_input),
        *(qkv.return_bias, proj.return_bias, mlp.return_bias, mlp.tp_size > 1, qkv._modules, proj._modules),
        *(mlp._modules, layer.training and (layer.drop_path_rate or layer.hidden_dropout >= 1)),
    )
    same_mode = layer.training == qkv.training == proj.training == mlp.training
    return parts if same_mode and not any(unusual) else None


@functools.cache
def _siblings(count: int) -> tuple[tuple[int, ...], ...]:
    return tuple(range(count)), (count,), (count + 1,), (count + 2,)


def _fused_rope(attention: Any, core: Any, x: Tensor, given: dict[str, Any]) -> tuple[Any, Any]:
    """Return RoPE's cosines and sines for the rows of `x`, or Nones if attention must apply it."""
    angles = given["rotary_pos_emb"]
    if (
        type(angles) is not Tensor
        or core.qkv_format == "thd"
        or given["inference_params"] is not None
        or attention.rotary_pos_interleaved
        or (attention.qkv_weight_interleaved and core.num_gqa_groups > 1)
        or (attention.qk_norm_type and attention.qk_norm_before_rope)
        or angles.shape[-1:] != (core.key_width,)
    ):
        return None, None
    by_batch = core.qkv_format == "bshd"
    return tables_for(angles, x.shape[by_batch], 0 if by_batch else x.shape[1], x.device)


def in_half_blocks(layer: Any, x: Tensor, is_first: bool | None, given: dict[str, Any]) -> Tensor | None:
    """Return the layer's output, or None if it must run module by module.

    `given` holds the arguments of self-attention.
    """
    if region().recipe is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if (in_dispatch_mode() and get_proxy_mode()) or (parts := _parts(layer)) is None:
        return None
    attention, qkv, proj, mlp = parts
    core, count = attention._modules["core_attention"], len(qkv.weight_names)
    if type(x) is not Tensor or x.ndim != len(core.qkv_format) - 1:
        return None
    rows = x.contiguous() if x.ndim == 3 else x.contiguous()[None]
    weights, biases, scalings = [], [], []
    for module in parts[1:]:
        own = module._parameters
        if not own.keys() >= module._initialisers.keys():  # a wrapper or a parametrization has taken one
            return None
        module._follow_region()
        module._start_microbatch(is_first)
        for index, name in enumerate(module.weight_names):
            scalings.append(scaling := module._scaling_for(own[name], index))
            weights.append(module._for_gemm(own[name], scaling, is_first))
            biases.append(own.get(bias := name.removesuffix("weight") + "bias"))
            if bias not in own and (other := bias_of(module, bias)) is not None and other.numel():
                return None
    tables, merged = _fused_rope(attention, core, rows, given), qkv.merges()
    keys = core.num_gqa_groups * core.key_width
    widths: tuple[int, ...] = (core.num_attention_heads * core.key_width, keys, keys)
    if tables[0] is None and (merged or count == 1):
        widths = (sum(widths),)
    dropout = layer.hidden_dropout if layer.training else 0.0
    shape = core.key_width, _siblings(count), widths, dropout, True
    options = Options((qkv._norm, mlp._norm), FUSED[mlp.activation], (True,) * 3, (merged, False), *shape)
    norms = [*map(qkv._parameters.get, _NORM), *map(mlp._parameters.get, _NORM)]
    if (
        step := planned_step(rows, tables, (norms, weights, biases), scalings, layer.training, options)
    ) is None:
        return None

    step.head_axis = (core.key_width,) if len(widths) > 1 else ()
    rows, *projected = step.before(rows, *tables)
    if x.ndim == 2:
        projected = [own[0] for own in projected]
    if len(widths) == 1:
        projected = attention._heads(*projected, (core.num_attention_heads // core.num_gqa_groups, 1, 1))
    context = attention.forward(
        Projected(projected), **given if tables[0] is None else given | {"rotary_pos_emb": None}
    )
    del projected
    if not step.fits(context := context if x.ndim == 3 else context[None], rows):
        y = layer._added(proj(context, is_first), rows)
        y = layer._added(mlp(y, is_first), y)
    else:
        y = step.after(context, rows)
    return y if x.ndim == 3 else y[0]
