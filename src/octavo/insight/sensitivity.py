"""How much KL divergence each layer adds at each width, all from one backward pass a batch.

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
from octavo.insight.copies import twin
from octavo.insight.operands import first_float, token_matrix
from octavo.insight.outputs import log_probabilities, run
from octavo.nn.module_names import named_modules


def sensitivities(
    model: nn.Module, names: list[str], ladder: Mapping[int, str | Recipe], batches: list[Any]
) -> tuple[dict[str, dict[int, float]], list[Tensor]]:
    """Each layer's KL by width, and the exact logits of each batch."""
    exact = twin(model, "fp32")
    layers = dict(named_modules(exact))
    rivals = {width: dict(named_modules(twin(model, recipe))) for width, recipe in ladder.items()}
    harm = {name: dict.fromkeys(ladder, 0.0) for name in names}
    # Backward stops here, and so works out no weight's gradient.
    anchor = torch.zeros((), requires_grad=True)

    def weigh(name: str, args: Any, kwargs: Any, y: Tensor, gradient: Tensor) -> None:
        for width, rival in rivals.items():
            rounded = first_float(rival[name](*args, **kwargs))
            assert rounded is not None
            by_token = token_matrix(layers[name], (rounded - y) * gradient).sum(1)
            harm[name][width] += by_token.double().square().sum().item() / 2

    def watch(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = first_float(output)
        assert y is not None
        # The model may go on to change either tensor in place.
        passed_on = y + anchor
        kept = [each.detach().clone() if isinstance(each, Tensor) else each for each in args]
        passed_on.register_hook(partial(weigh, name, kept, kwargs, y.detach()))
        return passed_on if output is y else tuple(passed_on if each is y else each for each in output)

    for name in names:
        layers[name].register_forward_hook(partial(watch, name), with_kwargs=True)
    outputs, generator = [], torch.Generator().manual_seed(0)
    for batch in batches:
        logits = run(exact, batch).logits
        chances = log_probabilities(logits)
        if chances.isnan().any():
            raise UsageError("The model's output is not finite in float32; octavo.validate names the layer.")
        if not logits.requires_grad:
            raise UsageError("No gradient leads from the model's output to its layers; remove its no_grad.")
        labels = torch.multinomial(chances.detach().exp().cpu(), 1, generator=generator)
        torch.autograd.grad(chances.gather(1, labels.to(logits.device)).sum(), anchor)
        outputs.append(logits.detach())
    positions = sum(len(logits) for logits in outputs)
    return {name: _means(sums, positions) for name, sums in harm.items()}, outputs


def _means(sums: dict[int, float], positions: int) -> dict[int, float]:
    """A width that overflows is worse than any that does not."""
    return {width: total / positions if math.isfinite(total) else 1e30 for width, total in sums.items()}
