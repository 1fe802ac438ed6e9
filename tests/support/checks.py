import collections
import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"


def assert_same_bits(actual, expected):
    """Any NaN equals any other; zeros must agree in sign."""
    if expected is None:
        assert actual is None
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if expected.element_size() == 1:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all()


def assert_same_quantized(actual, expected):
    assert (actual.shape, actual.axis) == (expected.shape, expected.axis)
    for part in ("scales", "tensor_scale", "codes"):
        assert_same_bits(getattr(actual, part), getattr(expected, part))


def assert_all_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], expected.values()
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm())


@contextlib.contextmanager
def allocations():
    """Once the block ends, the list has the bytes of each allocation in order. Releases are negative."""
    changes = []
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        yield changes
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes += [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def run_python(code, *arguments, env=None):
    """Run code in a fresh interpreter and give what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT, timeout=3600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def cpu_casts(monkeypatch):
    """From now on, the list gets the shape of each matrix that the `cpu` back end casts."""
    from octavo.kernels.cpu import quantize

    real, shapes = quantize.CastLaunch, []
    monkeypatch.setattr(
        quantize,
        "CastLaunch",
        lambda x, *rest, **outputs: shapes.append(x.shape) or real(x, *rest, **outputs),
    )
    return shapes


def node_names(y):
    """How many autograd nodes of each kind lie behind `y`."""
    seen, waiting = set(), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return collections.Counter(type(node).__name__ for node in seen)
