"""Transformer Engine 2.21's PyTorch API on Octavo's ops: `import octavo.te as te`.

The classes take Transformer Engine's arguments, in its order. Each docstring lists which of them are
supported, which are ignored because they change no result here, and which are refused with a `UsageError`
unless they have their default value.
"""

import sys

from octavo.ops.fp8_weight import Fp8Weight as QuantizedTensor
from octavo.te import (
    distributed,
    import_paths,
    inference,
    ops,
    optimizers,
    quantization,
    recipe,
    rotary,
    userbuffers,
)
from octavo.te.attention import DotProductAttention, InferenceParams
from octavo.te.availability import (
    get_default_recipe,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from octavo.te.context import autocast, checkpoint, fp8_autocast
from octavo.te.cpu_offload import get_cpu_offload_context
from octavo.te.cross_entropy import parallel_cross_entropy
from octavo.te.distributed import CudaRNGStatesTracker
from octavo.te.graph import make_graphed_callables
from octavo.te.linear import GroupedLinear, LayerNormLinear, LayerNormMLP, Linear
from octavo.te.module import GemmModule
from octavo.te.multihead import MultiheadAttention
from octavo.te.norm import LayerNorm, RMSNorm
from octavo.te.padding import Fp8Padding, Fp8Unpadding
from octavo.te.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from octavo.te.quantization import fp8_model_init, quantized_model_init
from octavo.te.rotary import RotaryPositionEmbedding
from octavo.te.transformer import TransformerLayer
from octavo.te.userbuffers import UserBufferQuantizationMode, destroy_ub, initialize_ub

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "destroy_ub",
    "distributed",
    "fp8_autocast",
    "fp8_model_init",
    "get_cpu_offload_context",
    "get_default_recipe",
    "initialize_ub",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "ops",
    "optimizers",
    "parallel_cross_entropy",
    "quantized_model_init",
    "recipe",
]

import_paths.register(
    sys.modules[__name__],
    {
        "attention.inference": inference,
        "attention.rope": rotary,
        "common": {},
        "common.recipe": recipe,
        "cpp_extensions": {"device_supports_multicast": userbuffers.device_supports_multicast},
        "fp8": quantization,
        "module.base": {
            "TransformerEngineBaseModule": GemmModule,
            "UserBufferQuantizationMode": UserBufferQuantizationMode,
            "destroy_ub": destroy_ub,
            "initialize_ub": initialize_ub,
        },
        "quantized_tensor": {"QuantizedTensor": QuantizedTensor},
        "tensor": {"QuantizedTensor": QuantizedTensor},
    },
)
