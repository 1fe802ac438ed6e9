"""A fake timer, so that no test depends on how fast this machine is."""

from dataclasses import dataclass, field

import torch

from octavo.kernels.runtime.timer import Timing
from octavo.nn.layer import RecipeLayer


@dataclass
class Pass:
    """What one run of a candidate called: (layer, its recipe or None, input, output)."""

    calls: list = field(default_factory=list)

    @property
    def recipes(self):
        return {str(recipe) if recipe else None for _, recipe, _, _ in self.calls}


class FakeTimer:
    """Really runs each candidate. A converted layer "takes" `cost(layer)` seconds, and a plain one 1."""

    def __init__(self):
        self.cost = lambda layer: 0.5
        self.benchmarks = []

    def __call__(self, candidates, device, rounds):
        passes, timings = {}, {}
        self.benchmarks.append(passes)
        for name, work in candidates.items():  # a layer's cost is asked while it has this candidate's form
            passes[name] = [self._watch(work) for _ in range(2)]
            seconds = sum(self.cost(layer) if recipe else 1 for layer, recipe, *_ in passes[name][-1].calls)
            timings[name] = Timing([seconds] * rounds)
        return timings

    def _watch(self, work):
        seen = Pass()

        def note(module, args, output):
            if isinstance(module, torch.nn.Linear):
                recipe = module.recipe if isinstance(module, RecipeLayer) else None
                seen.calls.append((module, recipe, args[0], output))

        with torch.nn.modules.module.register_module_forward_hook(note):
            work()
        return seen


def install(monkeypatch):
    """Kernels are autotuned too: there the shipped one always wins."""
    timer = FakeTimer()
    monkeypatch.setattr("octavo.tuning.block_benchmark.benchmark", timer)
    monkeypatch.setattr(
        "octavo.kernels.runtime.registry.benchmark",
        lambda candidates, *_, **__: dict.fromkeys(candidates, Timing([1.0])),
    )
    monkeypatch.setattr("octavo.kernels.runtime.registry.load_seconds", lambda *_: {})
    monkeypatch.setattr("octavo.kernels.runtime.registry.store_seconds", lambda *_: None)
    monkeypatch.setattr("octavo.kernels.runtime.registry._choices", {})
    monkeypatch.setattr("octavo.kernels.runtime.registry._resolved", {})
    return timer
