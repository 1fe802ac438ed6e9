"""Codes or outputs that were made ahead of the layers that read a tensor. They ride on it until taken."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from octavo.kernels.runtime.backends import backend_name
from octavo.nn.scaling.state import Scaling


@dataclass
class InputCodes:
    parts: tuple[Tensor, ...]
    made_for: tuple[str, str, torch.dtype]  # recipe, back end and the layers' dtype
    kept: bool  # whether the weight gradient's operand is among the parts
    caster: Scaling  # whose scales made them, and whose amax saw the tensor
    readers: int
    version: int | None = None


def _version(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def attach_codes(x: Tensor, codes: InputCodes) -> Tensor:
    """`x` must be a tensor object that only the caller has seen."""
    codes.version = _version(x)
    x._octavo_codes = codes  # type: ignore[attr-defined]
    return x


def has_codes(x: Tensor) -> bool:
    return getattr(x, "_octavo_codes", None) is not None


def take_codes(
    x: Tensor, scaling: Scaling, dtype: torch.dtype, keep: bool, merged: bool
) -> tuple[Tensor | None, tuple[Tensor, ...] | None]:
    """The amax that a sibling recorded for `x`, and the codes, if there are any that suit this layer."""
    codes: InputCodes | None = getattr(x, "_octavo_codes", None)
    if codes is None or codes.made_for != (scaling.recipe_json, backend_name(x.device), dtype):
        return None, None
    changed = codes.version is not None and _version(x) not in (None, codes.version)
    if changed or (keep and scaling.keeps_codes and not codes.kept):
        return None, None
    codes.readers = 0 if merged else codes.readers - 1
    if codes.readers == 0:  # something else may keep the tensor until backward
        x._octavo_codes = None  # type: ignore[attr-defined]
    amax = (
        None
        if (codes.caster is scaling and not merged) or x.is_meta
        else codes.caster.tensors.get("forward_amax")
    )
    return amax, codes.parts


def _circumstances(x: Tensor) -> tuple[object, ...]:
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return _version(x), torch.is_grad_enabled(), autocast


def attach_outputs(x: Tensor, outputs: list[tuple[nn.Module, Tensor]]) -> Tensor:
    """`x` must be a tensor object that only the caller has seen."""
    x._octavo_outputs = outputs, _circumstances(x)  # type: ignore[attr-defined]
    return x


def take_output(x: Tensor, layer: nn.Module) -> Tensor | None:
    """What `layer` gives for `x`, if a merged GEMM has computed it and nothing has changed since."""
    outputs, circumstances = x._octavo_outputs  # type: ignore[attr-defined]
    own = [y for owner, y in outputs if owner is layer]
    x._octavo_outputs = [pair for pair in outputs if pair[0] is not layer], circumstances  # type: ignore[attr-defined]
    return own[0] if len(own) > 0 and circumstances == _circumstances(x) else None


def already_saved(x: Tensor) -> Tensor:
    """Tells a layer that backward has `x` anyway, so it should cast it again then and keep no codes."""
    x._octavo_saved = True  # type: ignore[attr-defined]
    return x


def is_already_saved(x: Tensor) -> bool:
    return getattr(x, "_octavo_saved", False)
