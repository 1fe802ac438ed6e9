import json
import os

import pytest
import torch

from octavo import RECIPES, __version__
from octavo.bench import doctor
from octavo.core.presets import PRESETS
from octavo.kernels.cpu import matmul
from octavo.kernels.runtime import registry


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    monkeypatch.setattr(registry, "_verdicts", {})
    monkeypatch.setattr(registry, "_resolved", {})


@pytest.fixture
def two_recipes(monkeypatch):
    monkeypatch.setattr(doctor, "PRESETS", {name: PRESETS[name] for name in ("fp8", "int8")})


def test_it_describes_the_machine_and_checks_every_recipe(octavo):
    report = octavo("doctor --device cpu --json").json
    assert report["ok"]
    machine = report["machine"]
    assert (machine["octavo"], machine["torch"]) == (__version__, torch.__version__)
    assert machine["cache"] == os.environ["OCTAVO_CACHE"]
    routes = {route["recipe"]: (route["backend"], route["emulated"]) for route in report["recipes"]}
    assert (tuple(routes), routes["fp32"], routes["fp8"]) == (RECIPES, ("cpu", False), ("cpu", True))
    assert {check["recipe"] for check in report["checks"] if check["kernel"]} == set(RECIPES)


def test_a_wrong_kernel_fails_even_if_it_is_not_the_one_in_use(octavo, two_recipes, monkeypatch):
    def with_a_wrong_one(*arguments):
        kernels = gemm_kernels(*arguments)
        return {**kernels, "doubling": lambda *operands: 2 * next(iter(kernels.values()))(*operands)}

    gemm_kernels = matmul.kernels
    monkeypatch.setattr(matmul, "kernels", with_a_wrong_one)
    outcome = octavo("doctor --device cpu --json")
    report = json.loads(outcome.stdout)
    assert (outcome.status, report["ok"]) == (1, False)
    faults = {(check["recipe"], check["kernel"]) for check in report["checks"] if check["problem"]}
    assert faults == {("fp8", "doubling"), ("int8", "doubling")}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: 1 / 0, "ZeroDivisionError"),
        (lambda y: y * 1.1, "by 10.0%"),
        (lambda y: y * torch.nan, "by nan"),
    ],
)
def test_it_goes_on_after_a_layer_that_is_wrong_or_raises(octavo, two_recipes, fault, message):
    faults = [fault]
    with torch.nn.modules.module.register_module_forward_hook(
        lambda _, x, y: faults.pop()(y) if faults else y
    ):
        outcome = octavo("doctor --device cpu")
    assert outcome.status == 1
    [line] = [line for line in outcome.stdout.splitlines() if "FAILED" in line]
    assert message in line
    assert outcome.stdout.endswith("passed\n\nFailed checks: 1.\n")


def test_a_wrong_device_or_back_end_is_one_line(octavo, monkeypatch):
    assert "Unknown device 'tpu'" in octavo("doctor --device tpu").refusal
    monkeypatch.setenv("OCTAVO_BACKEND", "cdua")
    assert "Did you mean 'cuda'" in octavo("doctor").refusal
