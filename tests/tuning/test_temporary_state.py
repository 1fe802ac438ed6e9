"""Tune leaves no trace on the model, the batch or the random state."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import octavo


class Restless(nn.Module):
    """Changes in every way that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 16, max_norm=0.5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.3)) for _ in range(2)
        )
        self.gain = nn.Parameter(torch.ones(()))
        self.generator, self.sizes, self.calls = torch.Generator().manual_seed(1), [], 0
        self.blocks[1][2].eval()
        self.through = lambda x: self.blocks[1](self.blocks[0](x))

    def forward(self, tokens):
        self.calls += 1
        self.sizes.append(len(tokens))
        self.gain.data.mul_(1.01)
        noise = torch.rand((), generator=self.generator) + random.random() + np.random.rand()
        return self.through(self.table(tokens) + noise) * self.gain


def history(recipe, interlude):
    """All that can be seen of three steps, with `interlude` between the second's backward and its update."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model, tokens = Restless(), torch.arange(8)
    if recipe:
        octavo.convert(model, recipe)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
    model.blocks[0][0].weight.register_hook(lambda grad: seen.append(grad.clone()))
    for step in range(3):
        model(tokens[: 6 + step]).square().mean().backward()
        if step == 1:
            pending = model(tokens[:4]).sum()
            interlude(model, tokens)
            pending.backward()
        optimizer.step()
        seen += [
            tensor.clone() for tensor in (*model.state_dict().values(), *octavo.scaling_state(model).values())
        ]
        optimizer.zero_grad()
    modules = [
        (type(each), each.training, len(each._forward_hooks), set(vars(each))) for each in model.modules()
    ]
    return [tensor.tolist() for tensor in seen], modules, model.calls, model.sizes


@pytest.mark.parametrize("recipe", [None, "fp8-delayed", "nvfp4"])
@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_bit_for_bit(timer, recipe, fails):
    def interrupt(layer):
        raise KeyboardInterrupt

    def tune(model, tokens):
        with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
            octavo.tune(model, tokens)

    if fails:
        timer.cost = interrupt
    assert history(recipe, tune) == history(recipe, lambda *_: None)
    assert timer.benchmarks


def test_a_model_in_eval_mode_is_timed_as_in_training_and_stays_in_eval():
    model, modes = nn.Sequential(nn.Linear(4, 4)).eval(), set()
    model[0].register_forward_hook(lambda layer, *_: modes.add(layer.training))
    with torch.inference_mode():
        octavo.tune(model, torch.ones(2, 4))
    assert modes == {True}
    assert (model.training, model[0].training, model[0].weight.grad) == (False, False, None)


def test_the_model_s_own_error_comes_through():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(5, 4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        octavo.tune(model, torch.ones(2, 4))
    assert model[0].num_batches_tracked == 0


def test_a_weight_written_before_tuning_still_resets_its_scales():
    layer, x = octavo.nn.Linear(4, 4, recipe="fp8-delayed"), torch.ones(2, 4)
    layer(x)
    octavo.step(layer)
    with torch.no_grad():
        layer.weight.mul_(100)
    octavo.tune(layer, x)
    assert layer._scaling.tensors["scales"].any()
    layer(x)
    assert not layer._scaling.tensors["scales"].any()
