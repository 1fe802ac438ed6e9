"""Times the fused ops, forward and backward, against the same work in eager and compiled PyTorch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.bench.measure import Row, Setting, ratio_rows
from octavo.core.formats import E4M3
from octavo.kernels.runtime.timer import Work
from octavo.nn import Linear, functional
from octavo.nn.fused.activation import activate
from octavo.nn.fused.consumers import Consumers, consumers_of
from octavo.nn.fused.norm import NormKind, normalise
from octavo.nn.scaling.model_state import step

_EPS, _HEAD_WIDTH = 1e-5, 64
_SHARE_OF_A_COPY = 0.85


@dataclass(frozen=True)
class _Case:
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    inputs: Sequence[Tensor]
    bytes_moved: int  # the least memory traffic for each element of a 16-bit input


def _then_cast(function: Callable[..., Tensor], setting: Setting) -> Callable[..., tuple[Tensor, ...]]:
    """Follows `function` by delayed scaling in plain PyTorch: a cast under a known scale, and the amax."""
    scale = torch.tensor(50.0, device=setting.device)

    def both(*inputs: Tensor) -> tuple[Tensor, ...]:
        y = function(*inputs)
        codes = (y.detach() * scale).clamp(-E4M3.largest, E4M3.largest).to(torch.float8_e4m3fn)
        return y, codes, y.detach().abs().amax()

    return both


def _into_a_layer(setting: Setting, width: int) -> Consumers:
    """Returns what makes a fused op quantise its output for an `fp8-delayed` layer of this width."""
    layer = Linear(width, 16, device=setting.device, dtype=setting.dtype, recipe="fp8-delayed")
    layer(setting.random(16, width))
    step(layer)
    return consumers_of([layer], save_fp8=True, only=True)


def _norm(setting: Setting, centred: bool) -> _Case:
    width = setting.linears[0][0]
    kind, consumers = NormKind((width,), _EPS, centred), _into_a_layer(setting, width)
    stock = functools.partial(F.layer_norm if centred else F.rms_norm, eps=_EPS)
    return _Case(
        lambda x, weight, bias=None: normalise(x, None, weight, bias, kind, consumers),
        _then_cast(lambda x, *affine: stock(x, (width,), *affine), setting),
        [setting.random(4 * setting.tokens, width), *(setting.random(width) for _ in range(1 + centred))],
        10,
    )


def _swiglu(setting: Setting) -> _Case:
    consumers = _into_a_layer(setting, setting.block.ffn)
    return _Case(
        lambda gate, up: [activate(gate, up, None, "swiglu", consumers)],
        _then_cast(lambda gate, up: F.silu(gate) * up, setting),
        [setting.random(setting.tokens * (1 if setting.on_gpu else 2), setting.block.ffn) for _ in range(2)],
        16,
    )


def _softmax(setting: Setting) -> _Case:
    length, scale = setting.cast_size // 4, 1 / math.sqrt(_HEAD_WIDTH)
    later = torch.ones(length, length, dtype=torch.bool, device=setting.device).triu(1)
    return _Case(
        lambda x: [functional.softmax(x, scale=scale, is_causal=True)],
        lambda x: [(x * scale).masked_fill(later, -math.inf).softmax(-1)],
        [setting.random(2, setting.block.heads, length, length)],
        7,
    )


def _work(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Work:
    leaves, g = [x.requires_grad_() for x in inputs], torch.randn_like(inputs[0])
    return lambda: torch.autograd.grad(function(*leaves)[0], leaves, g)


def fused_ops(setting: Setting) -> Iterator[Row]:
    """Times each fused op against eager and compiled PyTorch, and on a GPU against a copy of its bytes."""
    cases: dict[str, Callable[[Setting], _Case]] = {
        "RMSNorm, then cast": functools.partial(_norm, centred=False),
        "LayerNorm, then cast": functools.partial(_norm, centred=True),
        "SwiGLU, then cast": _swiglu,
        "scaled causal softmax": _softmax,
    }
    for name, build in cases.items():
        case = build(setting)
        ours = {name: functools.partial(_work, case.ours, case.inputs)}
        baselines = {"eager": (_work(case.stock, case.inputs), 0.5)}
        if setting.model != "tiny":  # compiling takes longer than the rest of a quick run
            baselines["compiled"] = (_work(torch.compile(case.stock, dynamic=False), case.inputs), 1.0)
        for label, (work, target) in baselines.items():
            rows = ratio_rows(setting, (label, work), ours, {name: target})
            yield from (replace(row, target=None) if setting.on_gpu else row for row in rows)
        if setting.on_gpu:
            source, copy = torch.empty(
                (2, case.inputs[0].numel() * case.bytes_moved // 2), dtype=torch.uint8, device=setting.device
            )
            baseline = ("a copy of as many bytes", functools.partial(copy.copy_, source))
            yield from ratio_rows(setting, baseline, ours, {name: 1 / _SHARE_OF_A_COPY}, device_time=True)
