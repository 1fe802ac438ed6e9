"""Estimates the KL divergence that each layer adds at each width, from one backward pass a batch.

To second order, an error `d` in a layer's output adds `E[(g·d)²] / 2`, where `g` is that output's gradient
of the log-probability of a label drawn from the model itself.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import UsageError
from octavo.core.recipe import Recipe
from octavo.insight.copies import converted_copy
from octavo.insight.operands import first_float, token_matrix
from octavo.insight.outputs import log_probabilities, run
from octavo.nn.module_names import named_modules


def sensitivities(
    model: nn.Module, names: list[str], ladder: Mapping[int, str | Recipe], batches: list[Any]
) -> tuple[dict[str, dict[int, float]], list[Tensor]]:
    """Returns each named layer's KL divergence at each width, and each batch's float32 logits."""
    exact = converted_copy(model, "fp32")
    layers = dict(named_modules(exact))
    candidates = {
        width: dict(named_modules(converted_copy(model, recipe))) for width, recipe in ladder.items()
    }
    kl = {name: dict.fromkeys(ladder, 0.0) for name in names}
    # Asking only for this tensor's gradient runs backward through all layers, but for no weight.
    anchor = torch.zeros((), requires_grad=True)

    def weigh(name: str, args: Any, kwargs: Any, y: Tensor, gradient: Tensor) -> None:
        for width, candidate in candidates.items():
            rounded = first_float(candidate[name](*args, **kwargs))
            assert rounded is not None
            by_token = token_matrix(layers[name], (rounded - y) * gradient).sum(1)
            kl[name][width] += by_token.double().square().sum().item() / 2

    def watch(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = first_float(output)
        assert y is not None
        # The model may go on to change either tensor in place.
        passed_on = y + anchor
        saved_args = [each.detach().clone() if isinstance(each, Tensor) else each for each in args]
        passed_on.register_hook(partial(weigh, name, saved_args, kwargs, y.detach()))
        return passed_on if output is y else tuple(passed_on if each is y else each for each in output)

    for name in names:
        layers[name].register_forward_hook(partial(watch, name), with_kwargs=True)
    outputs, generator = [], torch.Generator().manual_seed(0)
    for batch in batches:
        logits = run(exact, batch).logits
        log_probs = log_probabilities(logits)
        if log_probs.isnan().any():
            raise UsageError("The model's output is not finite in float32; octavo.validate names the layer.")
        if not logits.requires_grad:
            raise UsageError("No gradient leads from the model's output to its layers; remove its no_grad.")
        labels = torch.multinomial(log_probs.detach().exp().cpu(), 1, generator=generator)
        torch.autograd.grad(log_probs.gather(1, labels.to(logits.device)).sum(), anchor)
        outputs.append(logits.detach())
    positions = sum(len(logits) for logits in outputs)
    return {name: _means(sums, positions) for name, sums in kl.items()}, outputs


def _means(sums: dict[int, float], positions: int) -> dict[int, float]:
    """Averages over the positions. A width that overflowed gets a KL above that of any other."""
    return {width: total / positions if math.isfinite(total) else 1e30 for width, total in sums.items()}
