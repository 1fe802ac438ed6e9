import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor


def test_ranks_end_with_one_plan_or_one_error(tmp_path, pytestconfig):
    def run(rank):
        command = [sys.executable, "-m", "tests.tuning.ranks", str(rank), str(tmp_path)]
        return subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "converts 2 of 3 layers" in first.stdout
