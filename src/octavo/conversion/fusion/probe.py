"""Runs a module and its fused replacement on made-up input, in float64 on the CPU, and compares them.

A probe uses weights of its own. So it costs the same for any model on any device, and a weight that is all
ones or zeros cannot hide a difference.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from octavo.kernels.common.precision import autocast_disabled
from octavo.kernels.runtime.torch_internals import without_dispatch_modes
from octavo.nn.transformers_internals import Function

MAGNITUDES = (1e-3, 1.0, 30.0, 3000.0)  # small enough for an epsilon to count, large enough to meet a clamp
_TOLERANCE = 2e-5  # stock modules may compute in float32


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Make a probe repeatable, and isolate it from the user's RNG state, modes and saved-tensor hooks."""
    with (
        without_dispatch_modes(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        autocast_disabled(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def random_values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def spread_input(*shape: int) -> Tensor:
    """Return an input of shape [magnitudes, 3, *shape], whose mean is not zero."""
    return torch.stack([(random_values(3, *shape) + 0.5) * magnitude for magnitude in MAGNITUDES])


def modules_agree(stock: nn.Module, fused: nn.Module, x: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Whether two probe clones agree, in training mode and in evaluation mode."""
    return all(agree(stock.train(mode), fused.train(mode), x, parameters) for mode in (True, False))


def agree(stock: Function, fused: Function, x: Tensor, parameters: Sequence[Tensor] = ()) -> bool:
    """Whether the outputs match, and the gradients of `x` and `parameters`. An error counts as a mismatch."""
    results = []
    for function in (stock, fused):
        leaf = x.clone().requires_grad_()
        try:
            y = function(leaf * 1)  # not the leaf itself, since the function may work in place
            upstream = torch.arange(y.numel(), dtype=y.dtype).sin().add(0.3).view(y.shape)
            results.append([y, *torch.autograd.grad(y, [leaf, *parameters], upstream)])
        except Exception:
            return False
    return all(map(_close, *results))


def _close(expected: Tensor, actual: Tensor) -> bool:
    """Whether two tensors match. Each of the input's magnitudes is compared relative to its own norm."""
    if expected.shape != actual.shape:
        return False
    rows = len(expected) if expected.ndim > 2 else 1
    expected, actual = expected.double().reshape(rows, -1), actual.double().reshape(rows, -1)
    return bool(((actual - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all())
