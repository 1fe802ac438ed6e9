"""The activations of `LayerNormMLP`: those that Octavo fuses, and the others in plain PyTorch."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from octavo.core.errors import UsageError, require_choice

# Transformer Engine's GELU is the tanh form.
FUSED = {"gelu": "gelu_tanh", "geglu": "geglu_tanh"} | {
    name: name for name in ("relu", "reglu", "srelu", "sreglu", "silu", "swiglu")
}
_QUICK_SLOPE = 1.702
_CLAMPED_OPTIONS = {"limit", "alpha", "glu_linear_offset"}


def _qgelu(x: Tensor, alpha: float = _QUICK_SLOPE) -> Tensor:
    return x * (alpha * x).sigmoid()


def _clamped_swiglu(
    gate: Tensor, up: Tensor, limit: float = 7.0, alpha: float = _QUICK_SLOPE, glu_linear_offset: float = 1.0
) -> Tensor:
    return _qgelu(gate.clamp(max=limit), alpha) * (up.clamp(-limit, limit) + glu_linear_offset)


_UNFUSED: dict[str, Callable[..., Tensor]] = {
    "qgelu": _qgelu,
    "qgeglu": lambda gate, up: _qgelu(gate) * up,
    "glu": lambda gate, up: gate.sigmoid() * up,
    "clamped_swiglu": _clamped_swiglu,
}


def is_gated(name: str) -> bool:
    return name.endswith("glu")


def check_activation(name: str, options: Mapping[str, float] | None) -> None:
    require_choice("activation for octavo.te", name, (*FUSED, *_UNFUSED))
    if options and (name != "clamped_swiglu" or not options.keys() <= _CLAMPED_OPTIONS):
        raise UsageError(
            f"activation_params={options!r} does not fit {name!r}; only 'clamped_swiglu' has any, and they "
            f"are {', '.join(sorted(_CLAMPED_OPTIONS))}."
        )


def _in_float32(x: Tensor, name: str, options: Mapping[str, float]) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return _UNFUSED[name](*wide.chunk(1 + is_gated(name), -1), **options).to(x.dtype)


def unfused(x: Tensor, name: str, options: Mapping[str, float] | None) -> Tensor:
    """Apply an activation that has no kernel. Backward computes it again, so that only `x` is saved."""
    run = functools.partial(_in_float32, name=name, options=options or {})
    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False) if x.requires_grad else run(x)
