"""Casting a weight once for all micro-batches."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.ops import weight_cache
from tests.support import layers
from tests.support.checks import assert_all_same, cpu_casts
from tests.support.layers import batch


def accumulate(model, scope, call):
    optimizer = layers.sgd(model)
    with scope():
        for step in range(2):
            optimizer.zero_grad()
            for micro_batch in range(3):
                call(batch(3 * step + micro_batch).requires_grad_()).square().sum().backward()
            optimizer.step()
    return {**model.state_dict(), **octavo.scaling_state(model)}


@pytest.mark.parametrize("recipe", ["fp8-delayed", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("how", ["plain", "recomputed", "compiled"])
def test_each_weight_is_cast_once_a_step_and_no_bit_changes(recipe, how, monkeypatch):
    plain, model = layers.mlp(recipe), layers.mlp(recipe)
    expected = accumulate(plain, contextlib.nullcontext, plain)
    call = {
        "plain": lambda: model,
        "recomputed": lambda: functools.partial(checkpoint, model, use_reentrant=False),
        "compiled": lambda: torch.compile(model, fullgraph=True, backend="aot_eager"),
    }[how]()
    shapes = cpu_casts(monkeypatch)
    assert_all_same(accumulate(model, octavo.reuse_weight_casts, call), expected)
    assert shapes.count((64, 48)) == 2 * 2  # two steps, and one cast for each of the weight's two GEMMs


@pytest.mark.parametrize(
    "negate",
    [
        lambda layer: layer.weight.detach().neg_(),
        lambda layer: layer.load_state_dict({"weight": -layer.weight}),
        lambda layer: torch.optim.SGD([layer.weight], lr=2.0, fused=True).step(),
        lambda layer: (layer.weight.data.neg_(), octavo.step(layer)),
    ],
)
def test_a_write_inside_the_scope_is_seen(negate):
    layer = layers.layer("fp8", bias=False)
    layer.weight.grad = layer.weight.detach().clone()
    with octavo.reuse_weight_casts():
        before = layer(batch(0))
        negate(layer)
        assert torch.equal(layer(batch(0)), -before)


def test_nothing_outlives_the_scope():
    layer = layers.layer("fp8", bias=False)
    with contextlib.suppress(KeyError), octavo.reuse_weight_casts():
        before = layer(batch(0))
        raise KeyError
    layer.weight.data.neg_()
    assert torch.equal(layer(batch(0)), -before)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_another_thread_may_open_a_scope_or_a_monitor_during_a_step():
    stack, layer = contextlib.ExitStack(), layers.layer("fp8-delayed")
    openers = [octavo.reuse_weight_casts, lambda: octavo.Monitor(layer)]

    def open_one(*_):
        in_another_thread(lambda: stack.enter_context(openers[0]()))
        openers.reverse()

    # PyTorch notices a change to its table only if another hook is still to come.
    with (
        register_optimizer_step_post_hook(open_one),
        register_optimizer_step_post_hook(lambda *_: None),
        stack,
    ):
        for _ in openers:
            layers.sgd(layer).step()


def test_a_scope_outlives_that_of_another_thread(monkeypatch):
    layer, other = layers.layer("fp8", bias=False), octavo.reuse_weight_casts()
    layer(batch(0))
    in_another_thread(other.__enter__)
    with octavo.reuse_weight_casts():
        in_another_thread(lambda: other.__exit__(None, None, None))
        shapes = cpu_casts(monkeypatch)
        layer(batch(0))
        layer(batch(0))
    assert shapes.count((32, 48)) == 1


def test_scales_that_are_loaded_inside_the_scope_are_used():
    layer, identity = layers.layer("fp8-delayed", bias=False), torch.eye(48)
    layer(identity)
    octavo.step(layer)
    state, amax = octavo.scaling_state(layer), layer.weight.abs().max()
    state["scales"][1] *= 4  # the weight's, which now clips at a quarter of its amax
    with octavo.reuse_weight_casts():
        torch.testing.assert_close(layer(identity).abs().max(), amax)
        octavo.load_scaling_state(layer, state)
        torch.testing.assert_close(layer(identity).abs().max(), amax / 4)


@pytest.mark.parametrize("recipe", ["fp8", "fp32"])
def test_the_casts_of_a_weight_that_is_made_in_each_pass_do_not_pile_up(recipe):
    layer = octavo.convert(torch.nn.Conv2d(8, 8, 2, 2), recipe).to(memory_format=torch.channels_last)
    with octavo.reuse_weight_casts():
        for _ in range(3):
            layer(torch.randn(1, 8, 4, 4, requires_grad=True)).sum().backward()
        assert weight_cache._casts == {}
