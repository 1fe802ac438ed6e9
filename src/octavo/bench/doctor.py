"""Reports what each recipe runs on here, and checks that it gives the reference's numbers."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import octavo
from octavo.bench.machine import describe_machine
from octavo.conversion.summary import execution
from octavo.core.presets import PRESETS
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.backends import backend_name
from octavo.kernels.runtime.cache import cache_folder
from octavo.kernels.runtime.registry import checking_all, verdicts

REPORT_VERSION = 1
_TOKENS, _IN_FEATURES, _OUT_FEATURES = 256, 384, 512
# As a share of the largest value. Back ends cast to the same bits, but sum in other orders and precisions.
_TOLERANCE = 2**-5


@dataclass(frozen=True)
class Route:
    """What one recipe runs on. If finding out failed, `backend` is None and `how` is the error."""

    recipe: str
    backend: str | None
    emulated: bool | None
    how: str


@dataclass(frozen=True)
class Check:
    """One self-check, which passed if `problem` is None. `kernel` is None for that of a whole layer."""

    recipe: str
    op: str
    kernel: str | None
    problem: str | None


def describe_setup(device: torch.device) -> dict[str, str]:
    backend_name(device)  # a wrong OCTAVO_BACKEND is the user's mistake, not twelve failed checks
    try:
        cache = str(cache_folder())
    except RuntimeError:
        cache = "none, as there is no home folder; set OCTAVO_CACHE"
    return {**describe_machine(device), "cache": cache}


def routes(device: torch.device) -> Iterator[Route]:
    for name, recipe in PRESETS.items():
        try:
            run = execution(recipe, device)
        except Exception as error:
            yield Route(name, None, None, _one_line(error))
        else:
            yield Route(name, run.backend, run.emulated, run.how)


def self_checks(device: torch.device) -> Iterator[list[Check]]:
    """Yields each recipe's checks: of a whole layer, and of the kernels that no earlier recipe used."""
    reported = 0
    for name, recipe in PRESETS.items():
        layer = Check(name, "Linear, forward and backward", None, _layer_problem(recipe, device))
        fresh = verdicts()[reported:]
        reported += len(fresh)
        yield [layer, *(Check(name, verdict.op, verdict.kernel, verdict.problem) for verdict in fresh)]


def _layer_problem(recipe: Recipe, device: torch.device) -> str | None:
    """Returns how a linear layer differs from the reference back end's, or None if it agrees."""
    try:
        with warnings.catch_warnings(), checking_all():
            warnings.filterwarnings("ignore", "Octavo refuses the kernel")  # the report says it
            ours = _two_steps(recipe, device)
        with octavo.backend("reference"):
            expected = _two_steps(recipe, device)
    except Exception as error:  # the other recipes may still work
        return _one_line(error)
    for part, wanted in expected.items():
        error_share = ((ours[part] - wanted).abs().max() / wanted.abs().max()).item()
        if not error_share <= _TOLERANCE:
            return f"the {part} differs from the reference by {error_share:.1%} of its largest value"
    return None


def _two_steps(recipe: Recipe, device: torch.device) -> dict[str, Tensor]:
    """Returns a layer's outputs and gradients over two steps, as delayed scales first act in the second."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    layer = nn.Linear(_IN_FEATURES, _OUT_FEATURES, device="meta")
    layer.weight, layer.bias = nn.Parameter(random(*layer.weight.shape)), nn.Parameter(random(_OUT_FEATURES))
    octavo.convert(layer, recipe)
    results = {}
    for number in (1, 2):
        x = random(_TOKENS, _IN_FEATURES).requires_grad_()
        y = layer(x)
        gradients = torch.autograd.grad(y, (x, layer.weight, layer.bias), random(*y.shape))
        octavo.step(layer)
        parts = ("output", "input gradient", "weight gradient", "bias gradient")
        for part, tensor in zip(parts, (y, *gradients), strict=True):
            results[f"{part} of step {number}"] = tensor.detach().float().cpu()
    return results


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
