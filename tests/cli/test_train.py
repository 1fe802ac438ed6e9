import json
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from octavo.training.builtin import BuiltIn
from octavo.training.checkpoint import read_checkpoint
from octavo.training.model import SIZES, ByteLlama
from octavo.training.trainer import Trainer


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_the_loss_falls_in_fp8_and_nothing_is_written(train, contents):
    before = contents(".")
    outcome = train("--steps 30")
    losses = [float(loss) for loss in re.findall(r"step +\d+/30  loss (\S+)", outcome.stderr)]
    assert len(losses) == 16
    assert losses[-1] < 0.6 * losses[0]
    assert re.search(r"Back end +(cpu|reference) \(fp8-delayed", outcome.stdout)
    assert "Sample:\n" in outcome.stdout
    assert contents(".") == before


def test_without_data_it_reads_python_s_reference(octavo, monkeypatch):
    monkeypatch.setattr(BuiltIn, "validation_tokens", 64)
    outcome = octavo("train --model tiny --steps 1 --batch-size 2 --seq-len 16")
    assert outcome.status == 0
    assert re.search(r"\d{3},\d{3} training", outcome.stderr)


def test_json_is_one_object_and_is_kept_with_the_run(train):
    result = train("--json --out run").json
    assert result["backend"] in ("cpu", "reference")
    assert (result["recipe"], result["coverage"], result["steps"]) == ("fp8-delayed", 1, 6)
    assert result["tokens_per_s"] > 0
    assert result["peak_bytes"] > 2**20
    assert [line["step"] for line in metrics("run")] == [1, 2, 3, 4, 5, 6]
    assert result["loss"] == metrics("run")[-1]["loss"]
    assert json.loads(Path("run/result.json").read_text()) == result


def test_val_loss_is_the_saved_model_s_loss_on_the_end_of_the_file(train):
    result = train("--recipe fp32 --batch-size 4 --json --out run").json
    model = ByteLlama(SIZES["tiny"])
    model.load_state_dict(load_file("run/model/model.safetensors"))
    text = Path("text.txt").read_bytes()
    windows = torch.tensor(list(text[-(len(text) // 10) :])).unfold(0, 17, 16)
    expected = F.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
    assert result["val_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_recipe_and_the_seed_change_the_result(train):
    lines = ("--recipe fp32", "--recipe fp8", "--recipe fp8 --seed 1")
    assert len({train(f"{line} --steps 2 --json").json["val_loss"] for line in lines}) == 3


def test_accumulating_equals_a_larger_batch(train):
    train("--recipe fp32 --steps 3 --batch-size 4 --out whole")
    train("--recipe fp32 --steps 3 --batch-size 2 --accumulate 2 --out halves")
    for whole, halves in zip(metrics("whole"), metrics("halves"), strict=True):
        assert halves == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("flags", ["--data text.txt more.txt", "--data text.txt --data more.txt"])
def test_data_takes_several_files(octavo, flags):
    Path("more.txt").write_text("more text\n" * 10)
    assert octavo(f"train --model tiny {flags} --steps 1 --batch-size 1 --seq-len 8 --out run").status == 0
    stored = json.loads(Path("run/run.json").read_text())["options"]["data"]
    assert stored == [str(Path(name).absolute()) for name in ("text.txt", "more.txt")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe mxfp9", r"Did you mean 'mxfp\d'\? Choose from: fp32, "),
        ("--model smal", "Did you mean 'small'"),
        ("--model ./nowhere", "not a folder"),
        ("--data missing.txt", "missing.txt: No such file"),
        ("--seq-len 5000", "too short"),
        ("--steps 0", "--steps must be a whole number from 1"),
        ("--seed -1", "--seed must be"),
        ("--lr nan", "--lr must be a positive number"),
        ("--lr 0", "--lr must be a positive number"),
        ("--device tpu", "Unknown device 'tpu'"),
        ("--device cuda:99", "no device cuda:99"),
        ("--batch-size 1000000000", r"needs about [\d,.]+ GiB"),
        ("--out text.txt", "is a file"),
        ("--out text.txt/run", "Cannot use --out"),
        ("--out .", "holds other files"),
        ("--out=", "--out needs"),
        ("--resume", "holds no run to resume"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(train, flags, message):
    assert re.search(message, train(f"--json --out run {flags}").refusal)
    assert [path.name for path in Path().iterdir()] == ["text.txt"]


@pytest.mark.parametrize("flags", ["--resume", "--save-every 2"])
def test_flags_about_saving_need_out(train, flags):
    assert "needs --out" in train(flags).refusal


def test_a_missing_extra_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[hf]"' in train("--model someone/model").refusal


def test_a_diverging_run_names_the_step_and_keeps_its_last_good_checkpoint(train, at_step, monkeypatch):
    at_step(3, lambda: monkeypatch.setattr("octavo.training.trainer.learning_rate", lambda *_: 1e39))
    outcome = train("--save-every 2 --out run")
    assert (outcome.status, outcome.stdout) == (1, "")
    assert re.search(r"loss after step 4 is nan.* keeps step 2\.$", outcome.stderr.splitlines()[-1])
    kept = read_checkpoint(Path("run/checkpoint.safetensors"))
    assert kept.step == 2
    assert all(tensor.isfinite().all() for tensor in kept.tensors.values())


def test_a_non_finite_loss_is_not_logged(train):
    outcome = train("--lr 1e39 --out run")
    assert outcome.status == 1
    assert "The loss at step 2 is nan" in outcome.stderr
    assert [line["step"] for line in metrics("run")] == [1]


def test_a_non_finite_gradient_stops_the_run(train, monkeypatch):
    loss = Trainer._loss
    # The square root of zero is finite, and its slope is not.
    monkeypatch.setattr(Trainer, "_loss", lambda *arguments: (0 * loss(*arguments)).sqrt())
    outcome = train()
    assert outcome.status == 1
    assert "The gradient norm at step 1 is nan" in outcome.stderr


def test_a_terminal_gets_a_bar_and_paths_stay_text(train, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    Path("[/oops]").mkdir(parents=True)
    assert "[/oops]\\x1b[2J.txt" in train("--data", "[/oops]\x1b[2J.txt").stderr
    outcome = train("--out [/oops]")
    assert "━" in outcome.stderr
    assert "[/oops]" in outcome.stdout
