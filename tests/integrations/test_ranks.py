import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octavo
from octavo.cli import main
from tests.integrations import ranks
from tests.support.checks import ROOT, run_python
from tests.support.process_group import PASSED, shared_outcomes
from tests.support.sweeps import sweep

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
ON_THIS_MACHINE = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
# These sweep over modes or recipes on two ranks already. Other checks cover three ranks' uneven shards.
SLOW_REPEATS = {
    "every_mode_follows_one_process-3_ranks",
    "merged_projections_are_gathered_under_the_scale_that_they_share-3_ranks",
    "codes_take_half_of_bf16s_bytes-3_ranks",
}


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    return shared_outcomes(ranks, request, tmp_path_factory)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
@pytest.mark.parametrize("case", sweep(ranks.CASES, usual=ranks.CASES.keys() - SLOW_REPEATS))
def test_on_gloo(case, outcomes):
    if outcomes[case] != PASSED:
        pytest.fail(outcomes[case], pytrace=False)


def passes():
    torch.distributed.barrier()


def fails_on_the_second_rank():
    assert torch.distributed.get_rank() == 0, "only here"


def crashes_the_second_rank():
    if torch.distributed.get_rank() == 1:
        os._exit(3)
    torch.distributed.barrier()


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_a_failing_check_is_reported_and_the_later_ones_still_run(tmp_path):
    code = """
        import json, sys
        from tests.integrations import test_ranks as here
        from tests.support.process_group import run_checks
        checks = here.passes, here.fails_on_the_second_rank, here.crashes_the_second_rank, here.passes
        print(json.dumps(run_checks(dict(zip("abcd", checks)), 2, sys.argv[1])))
    """
    first, failed, crashed, last = json.loads(run_python(code, tmp_path)).values()
    assert (first, last) == (PASSED, PASSED)
    assert failed.startswith("Rank 1: Traceback")
    assert "only here" in failed
    assert "Rank 1: It exited with status 3." in crashed


@pytest.mark.skipif(sys.platform != "linux", reason="it finds torchrun's workers in /proc")
def test_under_torchrun_a_killed_rank_ends_the_job_and_one_process_resumes(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("octavo.training.builtin.BuiltIn.sample_tokens", 2)
    (tmp_path / "text.txt").write_text("All work and no play. " * 50)
    flags = "--model tiny --device cpu --steps 40 --batch-size 2 --seq-len 8 --save-every 2 --parallel fsdp"
    line = [*TORCHRUN, *ON_THIS_MACHINE, "-m", "octavo", "train", *flags.split(), "--data", "text.txt"]
    with subprocess.Popen([*line, "--out", "run"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any(printed.startswith("step  4/40") for printed in job.stderr)
            children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(children[-1]), signal.SIGKILL)
            job.communicate(timeout=120)
        finally:
            job.terminate()
    assert job.returncode == 1
    assert main(["train", "--resume", "--out", str(tmp_path / "run")]) == 0
    assert "Resuming after step" in capfd.readouterr().err
    metrics = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(each)["step"] for each in metrics] == list(range(1, 41))


@pytest.mark.gpu
@pytest.mark.parametrize("job", ["ddp", "fsdp", "example"])
def test_two_gpus_train_on_nccl(tmp_path, job):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    train = ["-m", "octavo", "train", "--model", "tiny", "--steps", "20", "--out", "run", "--parallel", job]
    program = [str(ROOT / "examples" / "distributed.py")] if job == "example" else train
    subprocess.run([*TORCHRUN, *ON_THIS_MACHINE, *program], cwd=tmp_path, check=True, timeout=600)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gather_weights_in_8_bits", "call fully_shard"),
        ("exchange_gradients_in_8_bits", "takes a DistributedDataParallel"),
        ("check_ranks_agree", "init_process_group"),
    ],
)
def test_a_model_that_is_not_spread_is_refused(name, message):
    with pytest.raises(octavo.OctavoError, match=message):
        getattr(octavo.integrations, name)(octavo.nn.Linear(4, 4))
