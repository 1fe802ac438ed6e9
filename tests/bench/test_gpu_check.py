"""The running of the parts, with fakes for those that need a GPU."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from octavo.bench import gpu_check, gpu_check_parts
from octavo.bench.gpu_check import Part, Stage, check, stages_for
from octavo.bench.measure import Row
from octavo.bench.suite import SECTIONS


def script(name, code):
    return Part(name, [sys.executable, "-S", "-c", f"import json, os, time\n{code}"])


MACHINE = Stage([script("machine", "print(json.dumps({'gpu': True}))")], 60)


@pytest.fixture
def run(tmp_path):
    def run(*stages, **options):
        ok = check([MACHINE, *stages], tmp_path, tmp_path / "report.json", **options)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["ok"] == ok
        return ok, report["parts"]

    return run


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Time stands still but for a jump of 100 s when a part makes the file `late`."""
    now = SimpleNamespace(monotonic=lambda: 100 * (tmp_path / "late").exists(), sleep=gpu_check.time.sleep)
    monkeypatch.setattr(gpu_check, "time", now)


HANGING = script("hanging", "print('{\"done\": 1}\\n{\"cut', flush=True); open('late', 'w'); time.sleep(600)")


def test_it_goes_on_after_a_missing_package_and_a_timeout(run, clock):
    reader = script("reader", "print(json.dumps(json.load(open('report.json'))['parts']['hanging']))")
    ok, parts = run(Stage([script("broken", "import absent"), HANGING], 50), Stage([reader], 50))
    assert not ok
    assert [part["status"] for part in parts.values()] == ["passed", "failed", "timed out", "passed"]
    assert "No module named 'absent'" in parts["broken"]["output"]
    assert parts["hanging"]["rows"] == [{"done": 1}]
    assert parts["reader"]["rows"] == [parts["hanging"]]  # it was on the disk before the next part began


def test_nothing_starts_once_the_whole_time_is_spent(run, clock):
    ok, parts = run(Stage([HANGING], 500), Stage([script("last", "")], 50), seconds=90)
    assert (ok, parts["hanging"]["status"], parts["last"]["status"]) == (False, "timed out", "not run")


def test_the_parts_of_a_wide_stage_run_side_by_side(run):
    meet = "open('{}', 'w')\nwhile not os.path.exists('{}'): time.sleep(0.01)"
    ok, _ = run(Stage([script("a", meet.format("a", "b")), script("b", meet.format("b", "a"))], 60, width=2))
    assert ok


def test_only_gpu_tests_run_and_each_is_counted(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "tests").mkdir()
    marked = "import pytest\npytestmark = pytest.mark.gpu\n"
    for name, text in {
        "mixed": f"{marked}def test_good(): pass\ndef test_bad(): assert 0, 'wrong sum'",
        "old_gpu": f"{marked}def test_it(): pytest.skip()",
        "plain": "def test_it(): assert 0",
    }.items():
        (tmp_path / "tests" / f"test_{name}.py").write_text(text)
    tests = [part for stage in stages_for(tmp_path) for part in stage.parts if part.is_pytest]
    _, mixed, old_gpu, plain = run(Stage(tests, 120, width=3))[1].values()
    assert (mixed["tests"], mixed["failures"]) == (
        {"passed": 1, "failed": 1},
        ["tests/test_mixed.py::test_bad"],
    )
    assert "wrong sum" in mixed["output"]
    assert [part["status"] for part in (mixed, old_gpu, plain)] == ["failed", "skipped", "no tests"]


def test_every_section_is_timed_and_each_alone(pytestconfig):
    timing = [s for s in stages_for(pytestconfig.rootpath) if any("bench " in part.name for part in s.parts)]
    assert {len(stage.parts) for stage in timing} == {1}
    assert {stage.parts[0].command[3] for stage in timing} == {
        name for name, section in SECTIONS.items() if section.by_default
    }


def test_without_a_gpu_it_says_so(tmp_path):
    environment = os.environ | {"OUT": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-S", gpu_check.__file__]  # -S: the script itself needs no package
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "sees no GPU" in done.stdout
    parts = json.loads((tmp_path / "gpu-check.json").read_text())["parts"]
    assert [name for name, part in parts.items() if part["status"] != "not run"] == ["machine"]


def test_a_benchmark_part_prints_a_line_for_each_row(brief, capsys):
    assert gpu_check_parts.main(["linear", "--quick", "--recipes", "fp8", "int8"]) == 0
    assert [json.loads(line)["name"] for line in capsys.readouterr().out.splitlines()] == ["fp8", "int8"]


@pytest.mark.parametrize(("name", "status"), [("fp8", 1), ("torchao fp8, eager", 0)])
def test_only_octavo_s_own_errors_fail_a_benchmark_part(monkeypatch, name, status):
    section = SimpleNamespace(run=lambda _: [Row(name, None, "s", error="broken")], title=lambda _: "")
    monkeypatch.setitem(SECTIONS, "linear", section)
    assert gpu_check_parts.main(["linear"]) == status
