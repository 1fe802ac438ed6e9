"""Times packed weights: one token through a large layer, and a whole model of SmolLM2-135M's shape."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from octavo.bench.llama import NEEDS_TRANSFORMERS, llama_config
from octavo.bench.measure import Row, Setting, ratio_rows
from octavo.bench.peak import KV_HEADS, SMOL, VOCABULARY
from octavo.kernels.runtime.timer import Work, benchmark
from octavo.serving.formats import FORMATS
from octavo.serving.pack import pack

_BYTES = {8: 1.05, 6: 0.8, 4: 0.57}
_PROMPT, _NEW_TOKENS = 512, 16


def layer_shape(setting: Setting) -> tuple[int, int]:
    """Returns the layer's output and input features."""
    return (256, 512) if setting.model == "tiny" else (8192, 28672) if setting.on_gpu else (16384, 2048)


def _formats(setting: Setting) -> list[str]:
    asked = [name for name in FORMATS if name in setting.recipes]
    return asked or ["fp8"]


def _bits(name: str) -> int:
    return FORMATS[name].weights.element.bits


def one_token(setting: Setting) -> Iterator[Row]:
    """Yields each format's time for one token through a large packed layer, and its bytes a weight."""
    rows, cols = layer_shape(setting)
    plain, x = nn.Linear(cols, rows, False, setting.device, setting.dtype), setting.random(1, cols)
    layers = {name: pack(copy.deepcopy(plain), name) for name in _formats(setting)}

    def work(layer: nn.Module) -> Work:
        return torch.no_grad()(functools.partial(layer, x))

    candidates = {name: functools.partial(work, layer) for name, layer in layers.items()}
    targets = {"fp8": 1 / 1.8} if setting.on_gpu else {name: 0.5 for name in layers if _bits(name) != 6}
    yield from ratio_rows(setting, (setting.dtype_name, work(plain)), candidates, targets, device_time=True)
    for name, layer in layers.items():
        size = sum(buffer.nbytes for buffer in layer.buffers()) / (rows * cols)
        yield Row(name, size, "bytes a weight", target=_BYTES[_bits(name)])


def whole_model(setting: Setting) -> Iterator[Row]:
    """Times decoding through transformers' `generate`, and a prompt. The weights are random."""
    if not find_spec("transformers"):
        yield Row("SmolLM2", None, "", error=NEEDS_TRANSFORMERS)
        return
    from transformers import LlamaForCausalLM

    quick = setting.model == "tiny"
    config = llama_config(replace(SMOL, layers=1) if quick else SMOL, KV_HEADS, 256 if quick else VOCABULARY)
    with setting.device:
        stock, ids = LlamaForCausalLM(config).eval(), torch.randint(256, (1, 32 if quick else _PROMPT))

    def decode(model: Any) -> Work:
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        start = {"attention_mask": torch.ones_like(ids[:, :1]), "pad_token_id": 0, "use_cache": True}
        return torch.inference_mode()(functools.partial(model.generate, ids[:, :1], **lengths, **start))

    def read(model: Any) -> Work:
        return torch.inference_mode()(functools.partial(model, ids, logits_to_keep=1))

    typed = {"float32": stock, "bfloat16": copy.deepcopy(stock).bfloat16()}
    timings = benchmark({name: decode(model) for name, model in typed.items()}, setting.device, 2)
    faster = min(timings, key=lambda name: timings[name].seconds)
    base, setting = stock.to(setting.dtype), replace(setting, rounds=min(setting.rounds, 5))
    for name in _formats(setting):
        packed = pack(copy.deepcopy(base), name, head=True)
        cases: list[tuple[str, str, Any, Callable[[Any], Work], float]] = [
            (f"{name}, {_NEW_TOKENS} new tokens", faster, typed[faster], decode, 1 / 1.5),
            (f"{name}, a prompt of {ids.shape[1]}", setting.dtype_name, base, read, 1.15),
        ]
        for label, dtype_name, baseline, work, target in cases:
            candidate = {label: functools.partial(work, packed)}
            yield from ratio_rows(
                setting, (dtype_name, work(baseline)), candidate, {} if setting.on_gpu else {label: target}
            )
