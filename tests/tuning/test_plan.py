import errno
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import octavo
from octavo.kernels.runtime import registry
from octavo.tuning.tuning_plan import plan_fields
from tests.tuning.models import narrow_and_wide, only_wide_layers_gain, reasons, recipes

SAMPLE = Path(__file__).parent / "samples" / "plan-v1.json"
RECIPE = octavo.recipe("fp8-delayed", history=4)
CHOSEN = {"0": None, "2": "fp8-delayed*", "4": "fp8-delayed*"}


@pytest.fixture
def plan(timer):
    timer.cost = only_wide_layers_gain
    return octavo.tune(narrow_and_wide(), torch.ones(2, 16), recipe=RECIPE)


def test_overrides_give_convert_the_same_layers(plan):
    model = octavo.convert(narrow_and_wide(), overrides=plan.overrides)
    assert recipes(model) == CHOSEN
    assert (reasons(model), plan.fuse) == ({"0": "left out by overrides"}, False)


def test_names_with_glob_characters_mean_only_themselves(timer):
    timer.cost = only_wide_layers_gain
    model = nn.Sequential()
    for name, size in (("a1", 256), ("a[1]", 256), ("a*", 16)):
        model.add_module(name, nn.Linear(256, size))
    octavo.tune(model, torch.ones(256)).apply(model)
    assert recipes(model) == {"a1": "fp8", "a[1]": "fp8", "a*": None}


def test_it_survives_a_file_and_a_pickle(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert octavo.TuningPlan.load(str(tmp_path / "plan.json")) == plan == pickle.loads(pickle.dumps(plan))
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


def test_a_plan_in_format_1_still_applies():
    """Never regenerate the sample: a new format gets a new one."""
    model = octavo.TuningPlan.load(SAMPLE).apply(narrow_and_wide())
    assert (recipes(model), model[2].recipe) == (CHOSEN, RECIPE)
    assert "slower" in reasons(model)["0"]
    assert registry._choices == {"op: variant: small": "quick"}


def test_it_applies_to_a_model_on_the_meta_device(plan):
    with torch.device("meta"):
        model = narrow_and_wide()
    assert recipes(plan.apply(model)) == CHOSEN


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.pop(4), "no convertible layer '4'"),
        (lambda model: model.append(nn.Linear(256, 2)), "does not know the layer '5'"),
        (lambda model: model.__setitem__(4, nn.Linear(256, 2)), r"has shape \(2, 256\), not \(256, 256\)"),
    ],
)
def test_another_model_is_refused_untouched(change, message):
    model = narrow_and_wide()
    change(model)
    with pytest.raises(octavo.OctavoError, match=f"made for another model.*{message}"):
        octavo.TuningPlan.load(SAMPLE).apply(model)
    assert (set(recipes(model).values()), registry._choices) == ({None}, {})


def edited(**changes):
    return json.dumps(json.loads(SAMPLE.read_text()) | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ('{"format": "octavo tun', "cut short"),
        ("[1]", "not a plan"),
        (edited(version=4), "version 4.*upgrade"),
        (edited(recipes=[]), "damaged"),
        (edited(recipes=[{"version": 1}]), "not a recipe"),
        (edited(layers=[]), "damaged"),
        (edited(layers={"0": {"shape": ["wide"], "recipe": 0, "reason": None}}), "damaged"),
        (edited(kernels={"op": 3}), "damaged"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_named(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(octavo.OctavoError, match=f"plan.json.*{message}"):
        octavo.TuningPlan.load(tmp_path / "plan.json")


def test_a_missing_file_or_folder_is_named(plan, tmp_path):
    for action in (plan.save, octavo.TuningPlan.load):
        with pytest.raises(octavo.OctavoError, match=r"nowhere.plan\.json: No such file"):
            action(tmp_path / "nowhere" / "plan.json")


def test_a_full_disk_keeps_the_earlier_file(plan, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(octavo.OctavoError, match="No space left"):
        plan.save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


def test_the_version_2_sample_fuses():
    plan = octavo.TuningPlan.load(SAMPLE.with_name("plan-v2.json"))
    model = plan.apply(narrow_and_wide().append(torch.nn.LayerNorm(256)))
    assert (recipes(model), [row.name for row in octavo.summary(model).fused]) == (CHOSEN, ["5"])


@pytest.mark.parametrize("name", ["plan-v1.json", "plan-v2.json"])
def test_a_stored_plan_keeps_the_fields_that_its_run_s_checkpoints_hash(name):
    stored = SAMPLE.with_name(name)
    assert json.dumps(plan_fields(octavo.TuningPlan.load(stored))) == json.dumps(
        json.loads(stored.read_text())
    )
