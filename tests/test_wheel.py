"""The wheel is pure Python, and runs outside the checkout with no compiler."""

import json
import os
import subprocess
import sys
import zipfile

from tests.support.checks import ROOT


def test_the_wheel_trains_without_the_checkout_a_compiler_or_triton(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("octavo-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert (tmp_path / "site" / "octavo" / "py.typed").exists()
    script = """
import sys
sys.modules["triton"] = None
import octavo
assert "site" in octavo.__file__ and "numba" not in sys.modules
from octavo.cli import main
sys.exit(main("train --model tiny --steps 2 --device cpu --json".split()))
"""
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "PATH": "",
        "OCTAVO_CACHE": str(tmp_path / "cache"),
    }
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["backend"] == "cpu"
