"""Measures what one layer of Hugging Face's Llama saves for backward, and its time, stock and fused."""

import copy
import functools
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from octavo.bench.layers import saved_bytes
from octavo.bench.measure import Row, Setting, ratio_rows
from octavo.bench.peers import peer_conversions
from octavo.conversion import convert
from octavo.kernels.runtime.timer import Work
from octavo.nn.scaling.model_state import step
from octavo.training.model import Size

NEEDS_TRANSFORMERS = 'this needs transformers: pip install "octavo[hf]"'
SAVED_SIZE, _SAVED_TOKENS = Size(width=256, layers=1, ffn=896, heads=4), 256
_GPU_SEQUENCE, _GPU_SPEED_UP = 8192, 1.6


def llama_config(size: Size, kv_heads: int, vocabulary: int = 16) -> Any:
    """Returns the `LlamaConfig` of a model of this size, with a tied head and SDPA attention."""
    from transformers import LlamaConfig

    return LlamaConfig(
        hidden_size=size.width,
        intermediate_size=size.ffn,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation="sdpa",
    )


def _layer(size: Size, kv_heads: int, x: Tensor) -> tuple[nn.Module, dict[str, Any]]:
    """Returns a layer for inputs like `x`, and the keywords to call it with."""
    from transformers import LlamaModel

    with x.device:
        model = LlamaModel(llama_config(size, kv_heads)).to(x.dtype)
        return model.layers[0], {"position_embeddings": model.rotary_emb(x, torch.arange(x.shape[1])[None])}


def _saved(setting: Setting) -> Iterator[Row]:
    """Yields the bytes that each conversion saves for backward, as a share of the stock BF16 layer's."""
    x = setting.random(1, _SAVED_TOKENS, SAVED_SIZE.width).bfloat16().requires_grad_()
    layer, options = _layer(SAVED_SIZE, SAVED_SIZE.heads, x)
    stock, peers = saved_bytes(layer, x, **options), peer_conversions(setting.on_gpu)
    candidates: dict[str, Any] = {
        "fp8": convert,
        "fp8, fused, exact activations": functools.partial(convert, fuse=True, exact_activations=True),
        "fp8, fused": functools.partial(convert, fuse=True),
        "fp8, fused, FP8 attention": functools.partial(convert, fuse=True, fp8_attention=True),
        **{name: peers[name] for name in ("torchao fp8, eager",) if name in peers},
    }
    for name, conversion in candidates.items():
        share = saved_bytes(conversion(copy.deepcopy(layer)), x, **options) / stock
        yield Row(name, share, "× BF16's saved bytes", target=0.45 if name == "fp8, fused" else None)


def _timed(setting: Setting) -> Iterator[Row]:
    """Yields each recipe's time for a fused layer, as a multiple of the stock layer's."""
    length = _GPU_SEQUENCE if setting.on_gpu and setting.tokens >= _GPU_SEQUENCE else min(setting.tokens, 256)
    x, g = (setting.random(setting.tokens // length, length, setting.block.width) for _ in range(2))
    stock, options = _layer(setting.block, setting.block.heads // 4, x.requires_grad_())

    def work(recipe: str | None) -> Work:
        layer = stock if recipe is None else convert(copy.deepcopy(stock), recipe, fuse=True)

        def run() -> None:
            torch.autograd.grad(layer(x, **options), [x, *layer.parameters()], g)
            if recipe is not None:
                step(layer)

        return run

    candidates = {f"{name}, fused": functools.partial(work, name) for name in setting.recipes}
    targets = {"fp8-delayed, fused": 1 / _GPU_SPEED_UP} if setting.on_gpu else {}
    return ratio_rows(setting, (f"{setting.dtype_name}'s time", work(None)), candidates, targets)


def llama_layer(setting: Setting) -> Iterator[Row]:
    if not find_spec("transformers"):
        yield Row("Llama", None, "", error=NEEDS_TRANSFORMERS)
        return
    yield from _saved(setting)
    yield from _timed(setting)
