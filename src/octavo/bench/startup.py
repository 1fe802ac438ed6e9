"""Times `octavo --help`, the import and the first step, in fresh processes with an empty kernel cache."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch

from octavo.bench.measure import Row, Setting

_SCRIPT = """
import sys, time, torch
began = time.perf_counter()
import octavo
octavo.convert  # the package is lazy, so the first use of a name is what pays for the import
print(time.perf_counter() - began)

from octavo.training.model import SIZES, VOCABULARY, ByteLlama
size, device, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
model = ByteLlama(SIZES[size]).to(device)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(VOCABULARY, (16, 128), device=device)
began = time.perf_counter()
loss = octavo.convert(model, "fp8-delayed")(tokens).square().mean()
loss.backward()
optimizer.step()
loss.item()
print(time.perf_counter() - began)
"""


def _help() -> Row:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-P", "-m", "octavo", "--help"], capture_output=True, text=True)
    if done.returncode:
        return Row("octavo --help", None, "s", error=done.stderr.strip().rpartition("\n")[2])
    return Row("octavo --help", time.perf_counter() - began, "s", target=0.3)


def startup(setting: Setting) -> Iterator[Row]:
    """Yields the seconds of `--help`, of the import up to `octavo.convert`, and of a cold first step."""
    yield _help()
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-c", _SCRIPT, setting.model, str(setting.device), str(torch.get_num_threads())],
            env=os.environ | {"OCTAVO_CACHE": cache, "TRITON_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        yield Row("first step", None, "s", error=done.stderr.strip().rpartition("\n")[2])
        return
    imported, stepped = map(float, done.stdout.split())
    yield Row("import octavo and octavo.convert, after torch", imported, "s", target=0.3)
    yield Row("first fp8-delayed step, cold cache", stepped, "s", target=15.0)
