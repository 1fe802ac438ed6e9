"""Octavo's hooks stand in PyTorch's global tables only while a model, scope or monitor needs them."""

import subprocess
import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.ops.process_hooks import ProcessHook
from tests.support.checks import run_python

LIFETIMES = """
import copy, gc, sys, torch, octavo
from torch.nn.modules.module import _global_module_registration_hooks as on_registration

tables = sys.modules["torch.optim.optimizer"]

def hooks():
    gc.collect()
    steps = tables._global_optimizer_pre_hooks, tables._global_optimizer_post_hooks
    return *map(len, steps), len(on_registration)

def converted():
    return octavo.convert(torch.nn.Sequential(torch.nn.Linear(16, 16)), "fp8-delayed")

def history_after_a_step(model):
    model(torch.ones(2, 16)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return octavo.scaling_state(model)["0.input_history"][:2].tolist()

octavo.convert, octavo.Monitor
assert hooks() == (0, 0, 0), "after the import"
first = converted()
second = copy.deepcopy(first)
assert hooks() == (0, 1, 1)
octavo.revert(first)
assert history_after_a_step(second) == [1, 0], "the copy still needs the hook"
del second
assert hooks() == (0, 0, 0), "after the last model"
with octavo.reuse_weight_casts(), octavo.Monitor(first):
    assert hooks() == (1, 1, 0), hooks()
assert hooks() == (0, 0, 0), "after the scope and the monitor"
assert history_after_a_step(converted()) == [1, 0], "a later model brings the hook back, once"
"""


def test_the_hooks_go_with_the_last_converted_model_and_come_back_with_the_next():
    done = subprocess.run([sys.executable, "-c", LIFETIMES], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_last_model_may_be_collected_during_a_compilation():
    run_python("""
        import gc, torch, octavo
        models = [octavo.nn.Linear(4, 4, recipe="fp8-delayed")]
        parent, child = torch.nn.Module(), torch.nn.ReLU()

        def collect(graph, inputs):
            models.clear()
            gc.collect()
            return graph

        @torch.compile(backend=collect)
        def set_a_submodule(x):
            parent.child = child
            return parent.child(x)

        assert set_a_submodule(-torch.ones(1)) == 0
    """)


def test_the_last_listener_may_be_collected_during_another_librarys_hook():
    calls, hook = [], ProcessHook(register_optimizer_step_post_hook)
    with register_optimizer_step_post_hook(lambda *_: listeners.clear()):
        listeners = [hook.add(lambda *_: calls.append("ours"))]
        with hook._handle, register_optimizer_step_post_hook(lambda *_: calls.append("theirs")):
            torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()
    assert calls == ["theirs"]
