"""Provides the same work in the peer libraries, torchao and Transformer Engine, if they are installed."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

Conversion = Callable[[nn.Module], Callable[..., Tensor]]
PEER_PREFIXES = ("torchao", "Transformer Engine")


def peer_casts() -> dict[str, Callable[[Tensor], object]]:
    if not find_spec("torchao"):
        return {}
    return {
        "torchao mxfp8": functools.partial(_torchao_mx, element=torch.float8_e4m3fn),
        "torchao mxfp4": functools.partial(_torchao_mx, element=torch.float4_e2m1fn_x2),
        "torchao nvfp4": _torchao_nvfp4,
    }


def peer_conversions(on_gpu: bool) -> dict[str, Conversion]:
    """Returns functions that each convert a module of `nn.Linear`s, and return what to call."""
    conversions: dict[str, Conversion] = {}
    if find_spec("torchao"):
        conversions["torchao fp8, eager"] = functools.partial(_torchao_float8, emulate=not on_gpu)
        if on_gpu:
            conversions["torchao fp8, compiled"] = lambda module: torch.compile(
                _torchao_float8(module, emulate=False)
            )
    if on_gpu and find_spec("transformer_engine"):
        for name in ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling"):
            conversions[f"Transformer Engine {name}"] = functools.partial(
                _transformer_engine, recipe_name=name
            )
    return conversions


def _torchao_mx(x: Tensor, element: torch.dtype) -> object:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    return to_mx(x, element, 32, ScaleCalculationMode.RCEIL)


def _torchao_nvfp4(x: Tensor) -> object:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

    return nvfp4_quantize(x, 16, per_tensor_amax_to_scale(x.abs().max()))


def _torchao_float8(module: nn.Module, emulate: bool) -> Any:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(module, config=Float8LinearConfig(emulate=emulate))


def _transformer_engine(module: nn.Module, recipe_name: str) -> Callable[..., Tensor]:
    """Swaps in `te.Linear`s, and returns a function that calls the module under the named recipe."""
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                options = {"bias": child.bias is not None, "params_dtype": child.weight.dtype}
                setattr(parent, name, te.Linear(child.in_features, child.out_features, **options))
    recipe = getattr(recipes, recipe_name)()

    def call(*inputs: Tensor) -> Any:
        with te.autocast(enabled=True, recipe=recipe):
            return module(*inputs)

    return call
