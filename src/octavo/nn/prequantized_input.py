"""Codes or outputs that were computed for a tensor before the layers that consume it are called.

They travel as attributes of the tensor until the layers take them, so the model's own code stays as it is.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from octavo.kernels.runtime.backends import backend_name
from octavo.nn.scaling.state import Scaling


@dataclass
class PrequantizedInput:
    """One cast of a tensor, for all the layers that consume it."""

    parts: tuple[Tensor, ...]
    made_for: tuple[str, str, torch.dtype]  # recipe, back end and the layers' dtype
    has_columnwise: bool  # whether the weight gradient's operand is among the parts
    cast_by: Scaling  # the layer whose scales made the codes, and which recorded the amax
    consumers_left: int
    version: int | None = None


def _version(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def attach_codes(x: Tensor, codes: PrequantizedInput) -> Tensor:
    """Attach codes to `x`, which must be a tensor object that only the caller has seen."""
    codes.version = _version(x)
    x._octavo_codes = codes  # type: ignore[attr-defined]
    return x


def has_codes(x: Tensor) -> bool:
    return getattr(x, "_octavo_codes", None) is not None


def take_codes(
    x: Tensor, scaling: Scaling, dtype: torch.dtype, keep: bool, merged: bool
) -> tuple[Tensor | None, tuple[Tensor, ...] | None]:
    """Return the amax that another layer recorded for `x`, and the codes, if there are any for this layer."""
    codes: PrequantizedInput | None = getattr(x, "_octavo_codes", None)
    if codes is None or codes.made_for != (scaling.recipe_json, backend_name(x.device), dtype):
        return None, None
    changed = codes.version is not None and _version(x) not in (None, codes.version)
    if changed or (keep and scaling.keeps_codes and not codes.has_columnwise):
        return None, None
    codes.consumers_left = 0 if merged else codes.consumers_left - 1
    if codes.consumers_left == 0:  # something else may keep the tensor until backward
        x._octavo_codes = None  # type: ignore[attr-defined]
    has_recorded = codes.cast_by is scaling and not merged
    return None if has_recorded or x.is_meta else codes.cast_by.tensors.get("forward_amax"), codes.parts


def _context(x: Tensor) -> tuple[object, ...]:
    """Return what must not change between computing a layer's output and taking it."""
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return _version(x), torch.is_grad_enabled(), autocast


def attach_outputs(x: Tensor, outputs: list[tuple[nn.Module, Tensor]]) -> Tensor:
    """Attach layers' outputs to `x`, which must be a tensor object that only the caller has seen."""
    x._octavo_outputs = outputs, _context(x)  # type: ignore[attr-defined]
    return x


def take_output(x: Tensor, layer: nn.Module) -> Tensor | None:
    """Return the output of `layer` for `x`, if a merged GEMM has computed it and nothing has changed."""
    outputs, context = x._octavo_outputs  # type: ignore[attr-defined]
    own = [y for owner, y in outputs if owner is layer]
    x._octavo_outputs = [pair for pair in outputs if pair[0] is not layer], context  # type: ignore[attr-defined]
    return own[0] if len(own) > 0 and context == _context(x) else None


def already_saved(x: Tensor) -> Tensor:
    """Mark `x` as saved for backward anyway, so that a layer casts it again then and saves no codes."""
    x._octavo_saved = True  # type: ignore[attr-defined]
    return x


def is_already_saved(x: Tensor) -> bool:
    return getattr(x, "_octavo_saved", False)
