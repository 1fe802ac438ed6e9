"""The import and the first step, in a fresh process with an empty kernel cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from octavo.bench.measure import Row, Setting

_SCRIPT = """
import sys, time, torch
began = time.perf_counter()
import octavo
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


def startup(setting: Setting) -> Iterator[Row]:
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
    yield Row("import octavo, after torch", imported, "s", target=0.3)
    yield Row("first fp8-delayed step, cold cache", stepped, "s", target=15.0)
