"""Runs the `cuda` back end with no GPU: every plan is made and every launch issued, but nothing computed.

It patches Triton and PyTorch permanently, so it belongs in a process of its own.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo import te
from octavo.bench.llama import llama_config
from octavo.conversion import convert
from octavo.conversion.packing import Packing, commit_packings
from octavo.kernels.common.operands import Quantized, empty_codes, empty_scales
from octavo.kernels.reference.packed import _STRIP_ELEMENTS
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend
from octavo.kernels.runtime.timer import Work
from octavo.nn.inference import decoding
from octavo.nn.inference.packed import PackedLinear
from octavo.nn.inference.packed_weight import PackedWeight
from octavo.nn.scaling.model_state import load_scaling_state, scaling_state
from octavo.serving.formats import FORMATS
from octavo.te.module import GemmModule
from octavo.training.model import Size

compile_or_launch = triton.JITFunction.run
_NO_LAUNCH = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "_unsafe_view",
}


class Launch(NamedTuple):
    """One kernel launch. For Triton's, `triton_call` holds the kernel, grid size, arguments and options."""

    name: str
    nbytes: int  # each tensor that it is given counts as read or written whole
    triton_call: tuple[Any, int, tuple[Any, ...], dict[str, Any]] | None = None

    @property
    def is_gemm_or_attention(self) -> bool:
        return (
            not {"mm", "addmm", "linear", "matmul"}.isdisjoint(self.name.split("_"))
            or "attention" in self.name
        )


def pretend_hopper() -> None:
    """Makes the `cuda` back end plan for an H100 with CUDA 13, and its launches do nothing."""
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"  # which lets the `cuda` back end take CPU tensors
    from octavo.kernels.cuda import gpu

    gpu.cuda_version = lambda: (13, 0)
    _STRIP_ELEMENTS["cpu"] = _STRIP_ELEMENTS["cuda"]  # since CPU tensors stand for the GPU's
    registry._is_verified = lambda *_: True
    decoding._agrees = lambda *_: True
    triton.JITFunction.run = lambda *_, **__: None


def skip_scaled_gemms() -> None:
    """Replaces PyTorch's scaled matmuls by one that only allocates its result."""

    def gemm(a: Tensor, b: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.empty(a.shape[0], b.shape[1], dtype=torch.bfloat16)

    torch._scaled_mm = torch.nn.functional.scaled_mm = gemm  # type: ignore[assignment]


def _nbytes(*trees: Any) -> int:
    tensors = [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]
    return sum(min(own.nbytes, own.untyped_storage().nbytes()) for own in tensors)  # less if broadcast


def _placed(tree: Any, device: str) -> Any:
    """Replaces each tensor by an uninitialised one of the same layout on `device`."""
    return tree_map_only(
        Tensor, lambda own: torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=device), tree
    )


class _ShapesOnly(TorchDispatchMode):
    """Records each op and returns uninitialised results, whose pages the system never has to provide."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "octavo":  # what it launches counts, not the op
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if op.is_view or name in _NO_LAUNCH or not _nbytes(args, kwargs):
            result = op(*args, **kwargs)
        elif op._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            shapes = _placed(kwargs, "meta") | ({"device": "meta"} if "device" in kwargs else {})
            result = _placed(op(*_placed(args, "meta"), **shapes), "cpu")
        if not op.is_view and name not in _NO_LAUNCH and _nbytes(result):
            self._launches.append(Launch(name, _nbytes(args, result)))
        return result


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Yields a list that receives every Triton and PyTorch launch, none of which runs."""
    launches: list[Launch] = []

    def record(kernel: Any, *arguments: Any, grid: tuple[int], warmup: bool, **options: Any) -> None:
        # Autograd would copy a gradient that something else still holds.
        call = kernel, grid[0], _placed(arguments, "meta"), options
        launches.append(Launch(kernel.fn.__name__, _nbytes(arguments), call))

    before, triton.JITFunction.run = triton.JITFunction.run, record
    try:
        with _ShapesOnly(launches):
            yield launches
    finally:  # recording would count towards any host time that is measured next
        triton.JITFunction.run = before


def in_steady_state(model: nn.Module, recipe: str | None, **options: Any) -> nn.Module:
    """Converts the model and fills its delayed scales, since an empty history costs each cast a pass."""
    if recipe is not None:
        with backend("reference"):
            convert(model, recipe, **options)
        _fill_scales(model)
    return model


def _fill_scales(model: nn.Module) -> None:
    state = scaling_state(model)
    load_scaling_state(model, state | {key: own + 1 for key, own in state.items() if key.endswith("scales")})


def llama_step(recipe: str | None, size: Size, kv_heads: int, batch: int, length: int) -> Work:
    """Returns a forward and backward pass through a BF16 Llama's decoder layers.

    With a recipe they are fused and their projections merged. `kv_heads` is the number of key-value heads.
    """
    layers = in_steady_state(_llama_layers(size, kv_heads), recipe, fuse=True, merge_projections=True)
    return _llama_step(layers, size, batch, length)


def te_step(recipe: str, size: Size, kv_heads: int, batch: int, length: int) -> Work:
    """Returns that pass through `octavo.te`'s `TransformerLayer`, set up as a Llama's."""
    options: dict[str, Any] = {
        "activation": "swiglu",
        "normalization": "RMSNorm",
        "attn_input_format": "bshd",
        "bias": False,
    }
    sizes = size.width, size.ffn, size.heads, kv_heads, 1e-5, 0.0, 0.0
    layers = nn.ModuleList(te.TransformerLayer(*sizes, device="meta", **options) for _ in range(size.layers))
    layers, region = layers.bfloat16().to_empty(device="cpu"), te.autocast(recipe=recipe)
    with region:
        for layer in layers.modules():
            if isinstance(layer, GemmModule):
                layer._follow_region()
    _fill_scales(layers)
    angles = torch.zeros(length, 1, 1, size.width // size.heads)
    return region(step_through(layers, (batch, length, size.width), rotary_pos_emb=angles))


def lora_step(base: str | None, rank: int, size: Size, kv_heads: int, batch: int, length: int) -> Work:
    """Returns that pass with PEFT's LoRA on every projection, and the weights frozen.

    `base` is a format to pack them in, which also fuses the layers and gives them float32 adapters. With None
    the layers are stock and all in BF16, which is stock PEFT's fastest setting.
    """
    import peft

    layers = _llama_layers(size, kv_heads)
    if base is not None:
        commit_packings(
            layers, [_without_values(layer, base) for layer in layers.modules() if type(layer) is nn.Linear]
        )
    targets = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=r".*_proj")
    peft.inject_adapter_in_model(targets, layers)
    if base is not None:
        for weight in layers.parameters():
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        in_steady_state(layers, "bf16", fuse=True)
    return _llama_step(layers, size, batch, length)


def _without_values(layer: Any, name: str) -> Packing:
    """Packs a layer with uninitialised codes, and casts its input if the format has 8 bits."""
    chosen, shape, device = FORMATS[name], tuple(layer.weight.shape), layer.weight.device
    cast = chosen.weights
    matrix = Quantized(
        empty_codes(cast, shape, device), *empty_scales(cast, shape, 1, device), cast, shape, 1
    )
    activations = chosen.activations if cast.element.bits == 8 else None
    return Packing(layer, PackedLinear, PackedWeight(matrix, torch.bfloat16, activations))


def _llama_layers(size: Size, kv_heads: int) -> Any:
    from transformers import LlamaModel

    with torch.device("meta"):
        layers = LlamaModel(llama_config(size, kv_heads)).layers.bfloat16()
    return layers.to_empty(device="cpu")


def _llama_step(layers: Any, size: Size, batch: int, length: int) -> Work:
    tables = tuple(torch.zeros(1, length, size.width // size.heads, dtype=torch.bfloat16) for _ in range(2))
    return step_through(layers, (batch, length, size.width), position_embeddings=tables)


def step_through(layers: nn.ModuleList, shape: tuple[int, ...], **kwargs: Any) -> Work:
    """Returns a forward and backward pass through `layers` in turn, on an input of this shape."""
    x, g = (torch.empty(shape, dtype=torch.bfloat16) for _ in range(2))
    leaves, chain = [x.requires_grad_(), *layers.parameters()], list(layers)
    if x.numel() < 4096:  # small tensors are really computed on, and stray NaNs or subnormals would be slow
        for leaf in (g, *leaves):
            leaf.data.zero_()

    def step() -> None:
        y = x
        for leaf in leaves:
            leaf.grad = None
        for layer in chain:
            y = layer(y, **kwargs)
        y.backward(g)

    return step
