import json
from pathlib import Path

import pytest

from tests.tuning.fake_timer import install


@pytest.fixture
def timer(monkeypatch):
    return install(monkeypatch)


@pytest.mark.parametrize(("cost", "same_as"), [(0.5, "fp8-delayed"), (2, "fp32")])
def test_a_tuned_run_trains_as_its_plan_says(train, timer, cost, same_as):
    timer.cost = lambda layer: cost
    tuned = train("--tune --json")
    assert "layers.0" in tuned.stderr
    assert (tuned.json["tuned"], tuned.json["coverage"]) == (True, cost < 1)
    assert tuned.json["val_loss"] == pytest.approx(
        train(f"--recipe {same_as} --json").json["val_loss"], rel=1e-5
    )


def test_it_says_when_tuning_leaves_everything_unconverted(train, timer):
    timer.cost = lambda layer: 2
    outcome = train("--tune --steps 1")
    assert "no layer that is faster in fp8-delayed here, so the model trains in float32" in outcome.stderr
    assert "--tune left every layer unconverted, so fp8-delayed did not run" in outcome.stdout


@pytest.mark.parametrize("cost", [0.5, 2])
def test_resuming_keeps_the_plan_and_never_measures(octavo, train, timer, at_step, ctrl_c, trained, cost):
    timer.cost = lambda layer: cost
    train("--tune --out unbroken")
    at_step(3, ctrl_c)
    train("--tune --out run")
    timer.benchmarks.clear()
    assert octavo("train --resume --out run --json").json["tuned"]
    assert timer.benchmarks == []
    assert trained("run") == trained("unbroken")


def test_a_run_cannot_be_tuned_half_way(train):
    train("--steps 1 --out run")
    assert "started without --tune" in train("--out run --resume --tune").refusal


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda record: record.pop("plan"), "damaged"),
        (lambda record: record["plan"]["kernels"].update(op="other"), "differ in plan"),
    ],
)
def test_a_lost_or_changed_plan_is_refused(octavo, train, timer, edit, message):
    train("--tune --steps 1 --out run")
    record = json.loads(Path("run/run.json").read_text())
    edit(record)
    Path("run/run.json").write_text(json.dumps(record))
    assert message in octavo("train --resume --out run").refusal


@pytest.mark.parametrize(
    ("flags", "tried"),
    [
        ("", {"fused keeping", "keeping"}),
        ("--no-fuse", {"keeping"}),
        ("--parallel fsdp", set()),
        ("--reuse-weight-casts --accumulate 2", set()),
    ],
)
def test_it_tries_fusing_and_keeping_casts_only_where_the_run_allows(train, timer, monkeypatch, flags, tried):
    monkeypatch.setattr("octavo.tuning.headroom.spare_bytes", lambda device: 2**30)
    assert train(f"--tune --steps 1 --json {flags}").json["coverage"] == 1
    [candidates] = timer.benchmarks
    assert {name for name in candidates if "keeping" in name} == tried


def test_the_warning_names_the_type_that_unconverted_layers_run_in(train, timer):
    timer.cost = lambda layer: 2
    assert "so the model trains in BF16" in train("--tune --steps 1 --autocast").stderr
