"""Runs many checks in one gloo process group, and reports each of them as a test of its own.

Starting the ranks takes longer than most checks do, so they start once, and again only after a failure.
"""

import datetime
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from tests.support.checks import run_python

PASSED = "passed"


def run_checks(checks, ranks, folder):
    """Calls each of the named `checks` on every rank. Maps each name to `PASSED` or to the ranks' errors."""
    outcomes, waiting = {}, dict(checks)
    while waiting:
        logs, exit_codes = _run_until_a_failure(waiting, ranks, Path(tempfile.mkdtemp(dir=folder)))
        for name in list(waiting):
            del waiting[name]
            outcomes[name] = _outcome(name, logs, exit_codes)
            if outcomes[name] != PASSED:
                break
    return outcomes


def _outcome(name, logs, exit_codes):
    errors = []
    for rank, (log, code) in enumerate(zip(logs, exit_codes, strict=True)):
        # A check may end a rank on purpose, with status 0, to see what the first rank does then.
        outcome = log.get(name, PASSED if rank and code == 0 else f"It exited with status {code}.")
        if outcome != PASSED:
            errors.append(f"Rank {rank}: {outcome}")
    return "\n".join(errors) or PASSED


def _run_until_a_failure(checks, ranks, folder):
    # Forking spares each rank the imports.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    logs = [folder / f"rank-{rank}.jsonl" for rank in range(ranks)]
    processes = [context.Process(target=_rank, args=(checks, rank, logs)) for rank in range(ranks)]
    for log, process in zip(logs, processes, strict=True):
        log.touch()
        process.start()
    for process in processes:
        process.join()
    outcomes = [dict(map(json.loads, log.read_text().splitlines())) for log in logs]
    return outcomes, [process.exitcode for process in processes]


def _rank(checks, rank, logs):
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "Octavo refuses the kernel")
    store, timeout = f"file://{logs[0].parent}/store", datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=len(logs), timeout=timeout)
    with logs[rank].open("a") as log:
        for name, check in checks.items():
            try:
                dist.barrier()  # so that no rank starts a check after another has failed the one before
                check()
            except BaseException:  # pytest.raises fails with one
                print(json.dumps([name, traceback.format_exc()]), file=log, flush=True)
                sys.exit(1)  # which also ends the collective that the other ranks wait in
            print(json.dumps([name, PASSED]), file=log, flush=True)


def shared_outcomes(module, request, tmp_path_factory):
    """`module.main(folder, cases)` for the selected tests, in a fresh interpreter and once for a whole run.

    The tests are those of the requesting file that have a `case` parameter. xdist's workers share the
    result through a file.
    """
    parameters = [item.callspec.params for item in request.session.items if _is_case(item, request)]
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / module.__name__
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (result := folder / "outcomes.json").exists():
            code = f"""
                import json, pathlib, sys, {module.__name__} as module
                result = pathlib.Path(sys.argv[1])
                result.write_text(json.dumps(module.main(result.parent, sys.argv[2:])))
            """
            cases = [each["case"] for each in parameters]
            run_python(code, result, *cases, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        return json.loads(result.read_text())


def _is_case(item, request):
    return item.module is request.module and "case" in item.fixturenames
