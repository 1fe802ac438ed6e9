"""Rotary positions, as one registered op that is its own backward pass when transposed."""

from typing import Any

from torch import Tensor

from octavo.kernels.runtime.registry import Kernel
from octavo.ops.fused import noise, require_alike, run
from octavo.ops.library import register


def _turn(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, backend: str) -> Tensor:
    tensors, variant = [part.contiguous() for part in (x, cos, sin)], (*x.shape[2:], cos.shape[2], transposed)
    return run(("rotary", "forward"), backend, x, variant, _check, *tensors, transposed)


def _check(kernel: Kernel, fallback: Kernel, arguments: tuple[Any, ...]) -> None:
    x, cos, sin, transposed = arguments
    tables = noise(cos, 1, 3, cos.shape[2], salt=1), noise(sin, 1, 3, cos.shape[2], salt=2)
    sample = (noise(x, 2, 3, *x.shape[2:]), *tables, transposed)
    require_alike(kernel(*sample), fallback(*sample))


register(
    "rotary_v1",
    "(Tensor x, Tensor cos, Tensor sin, bool transposed, str backend) -> Tensor",
    _turn,
    lambda x, *_: x.new_empty(x.shape),
)
