"""The selector, with a wrong kernel and a slow one among the real ones."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from octavo.kernels.common import precision
from octavo.kernels.cpu import matmul, quantize, tiled_gemm
from octavo.kernels.runtime import cache, registry, timings
from octavo.kernels.runtime.timer import Timing
from tests.support import layers
from tests.support.checks import SAMPLES, assert_all_same, relative_error
from tests.support.layers import batch, forward_backward

SECONDS = {"slow": 3.0, "fast": 1.0, "wrong": 0.1}


@pytest.fixture
def offer(monkeypatch, tmp_path):
    """Offers the named kernels for an op. Gives the log of those that run, and of each autotuning."""
    log = []

    def autotune(candidates, device, rounds, device_time):
        log.append("autotune")
        return {name: Timing([SECONDS[name]]) for name in candidates}

    def logged(name, kernel):
        return lambda *arguments: log.append(name) or kernel(*arguments)

    def set_kernels(op, **kernels):
        monkeypatch.setattr(
            {"cast": quantize, "gemm": matmul}[op],
            "kernels",
            lambda *_: {name: logged(name, kernel) for name, kernel in kernels.items()},
        )
        registry.reset()
        return log

    monkeypatch.setattr(registry, "benchmark", autotune)
    monkeypatch.setattr(tiled_gemm, "preference", lambda: None)  # one GEMM candidate, on any CPU
    monkeypatch.setattr(precision, "has_bf16_instructions", lambda: False)
    # Only the timings move, so that Numba's kernels need not compile again.
    monkeypatch.setattr(timings, "_entry", lambda *key, entry=timings._entry: str(tmp_path / entry(*key)))
    yield set_kernels
    registry.reset()


def gemm(*arguments):
    return matmul._blas_matmul("ieee", *arguments)


def gemm_with_one_wrong_corner(*arguments):
    result = gemm(*arguments)
    result[-1, -1] = 0
    return result


def cast_that_loses_nan(x, request, state):
    return quantize.cast(x.nan_to_num(), request, state)


def cast_that_forgets_the_amax(x, request, state):
    return quantize.cast(x, request, state._replace(amax=None))


def cast_with_one_wrong_code(x, request, state):
    x = x.clone()
    x[-1, 0] *= 1.2
    return quantize.cast(x, request, state)


def crash(*_):
    raise RuntimeError("no kernel image")


def step():
    return forward_backward(layers.layer("fp8-delayed"), batch(0))


@pytest.mark.parametrize(
    ("op", "wrong", "right"),
    [
        ("gemm", gemm_with_one_wrong_corner, gemm),
        ("gemm", crash, gemm),
        ("cast", cast_that_loses_nan, quantize.cast),
        ("cast", cast_that_forgets_the_amax, quantize.cast),
        ("cast", cast_with_one_wrong_code, quantize.cast),
    ],
)
def test_a_wrong_kernel_is_refused_with_a_warning_and_checked_once(op, wrong, right, offer):
    offer(op, fast=right)
    expected = step()
    log = offer(op, wrong=wrong, fast=right)
    with pytest.warns(UserWarning, match="refuses the kernel 'wrong'"):
        assert_all_same(step(), expected)
    log.clear()
    step()
    assert set(log) == {"fast"}


@pytest.mark.parametrize("op", ["cast", "gemm"])
def test_plain_pytorch_runs_when_no_kernel_is_verified(op, offer):
    expected = step()
    offer(op, wrong=crash)
    with pytest.warns(UserWarning, match="plain PyTorch: RuntimeError: no kernel image"):
        assert max(map(relative_error, step(), expected)) < 1e-6


def test_a_step_never_measures_and_draws_no_random_numbers(offer):
    log, layer = offer("cast", slow=quantize.cast, fast=quantize.cast), layers.layer("nvfp4")
    before = torch.get_rng_state()
    for tokens in (24, 7, 300):
        forward_backward(layer, batch(0, tokens, 48))
    assert set(log) == {"slow"}
    assert torch.equal(torch.get_rng_state(), before)


def measured():
    with registry.measuring() as table:
        step()
    return table


def used_in_a_step(log):
    step()
    log.clear()
    step()
    return set(log)


def test_measuring_passes_over_the_slow_and_the_wrong_and_a_plan_applies_it(offer):
    log = offer("gemm", slow=gemm, wrong=gemm_with_one_wrong_corner, fast=gemm)
    with pytest.warns(UserWarning, match="'wrong'"):
        table = measured()
    assert {(each.shipped, each.best, *each.seconds) for each in table.values()} == {
        ("slow", "fast", "slow", "fast")
    }
    assert used_in_a_step(log) == {"slow"}  # another GEMM kernel would change the sums
    registry.use_choices({key: each.best for key, each in table.items()})
    assert used_in_a_step(log) == {"fast"}


def test_a_planned_kernel_that_does_not_exist_gives_way_with_a_warning(offer):
    log = offer("gemm", slow=gemm, fast=gemm)
    registry.use_choices(dict.fromkeys(measured(), "gone"))
    with pytest.warns(UserWarning, match="'gone' does not exist here"):
        assert used_in_a_step(log) == {"slow"}


def test_timings_outlive_the_process_but_not_a_change_of_library(offer, monkeypatch):
    log = offer("cast", slow=quantize.cast, fast=quantize.cast)
    measured()
    registry.reset()
    assert used_in_a_step(log) == {"fast"}
    measured()
    assert "autotune" not in log
    monkeypatch.setattr(timings, "_libraries", lambda: ("another torch",))
    registry.reset()
    assert used_in_a_step(log) == {"slow"}


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-5], lambda content: content.replace(b"3.0", b"0.3"), lambda _: b""]
)
def test_damaged_timings_are_measured_again(damage, offer, tmp_path):
    log = offer("cast", slow=quantize.cast, fast=quantize.cast)
    expected = measured()
    for path in tmp_path.glob("*/*/*"):
        path.write_bytes(damage(path.read_bytes()))
    log.clear()
    assert measured() == expected
    assert log.count("autotune") == len(expected)


def test_a_cache_that_cannot_be_written_costs_only_time(offer, tmp_path):
    (tmp_path / "timings-v1").write_text("a file where the folder would be")
    offer("cast", slow=quantize.cast, fast=quantize.cast)
    assert {each.best for each in measured().values()} == {"fast"}


def test_readers_see_whole_entries_while_others_write(tmp_path, monkeypatch):
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path))
    contents = [bytes([writer]) * 200_000 for writer in range(4)]

    def write_and_read(content):
        cache.write_entry("entry", content)
        return cache.read_entry("entry")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 20)) <= set(contents)
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]


def test_version_1_timings_open(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES / "cache", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("OCTAVO_CACHE", str(tmp_path))
    monkeypatch.setattr(timings, "_machine", lambda device: "sample")
    assert timings.load_seconds("sample key", torch.device("cpu")) == {"first": 2.0, "second": 1.0}
