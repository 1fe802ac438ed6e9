"""Measures the peak memory of a step of SmolLM2-135M's shape, and the largest batch that fits a budget.

Each step runs in a process of its own, whose allocator hands large blocks straight back. On a CPU the figure
is then the growth of resident memory, which counts every buffer that any library takes.
"""

import contextlib
import functools
import gc
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.bench import resident
from octavo.bench.llama import NEEDS_TRANSFORMERS, llama_config
from octavo.bench.measure import Row, Setting
from octavo.conversion import convert
from octavo.optim import AdamW
from octavo.training.model import Size

SMOL, KV_HEADS, VOCABULARY = Size(width=576, layers=30, ffn=1536, heads=9), 3, 49152
BATCH, LENGTH, BUDGET_GIB = 4, 512, 1
# Each model's size, key-value heads and vocabulary. The search for a batch is slow, so its model is narrow.
_MODELS = {"smol": (SMOL, KV_HEADS, VOCABULARY), "narrow": (Size(256, 8, 768, 4), 2, 8192)}
FP32, BF16, EVERYTHING = "FP32", "BF16 autocast", "everything on"


class _WithoutArithmetic(TorchDispatchMode):
    """Replaces stock GEMMs by zeros. Memory does not depend on values, and BF16 can take a CPU minutes."""

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            return args[0].new_zeros((args[0].shape[0], args[1].shape[1]))
        return op(*args, **kwargs or {})


def _train(setup: str, name: str, layers: int | None, batch: int, length: int, device: torch.device) -> None:
    """Builds the model `name` and trains it for two steps. `setup` is `FP32`, `BF16` or `EVERYTHING`."""
    from transformers import LlamaForCausalLM

    size, kv_heads, vocabulary = _MODELS[name]
    with device:
        model = LlamaForCausalLM(
            llama_config(replace(size, layers=layers or size.layers), kv_heads, vocabulary)
        )
    if setup == EVERYTHING:
        convert(model, "fp8-delayed", fuse=True, fuse_loss=True, fp8_attention=True)
    build: Any = functools.partial(AdamW, state_format="fp8") if setup == EVERYTHING else torch.optim.AdamW
    optimizer = build(model.parameters())
    for shape in ((1, 16), (batch, length)):  # the first step only makes the optimizer's state
        tokens = torch.randint(vocabulary, shape, device=device)
        with (
            _WithoutArithmetic() if setup != EVERYTHING and device.type == "cpu" else contextlib.nullcontext()
        ):
            with torch.autocast(device.type, torch.bfloat16, enabled=setup != FP32):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _peak_here(
    setup: str, name: str, layers: int | None, batch: int, length: int, device: torch.device
) -> int:
    """Returns a step's peak bytes in this process."""
    _train(setup, name, 1, 1, 16, device)  # loads the libraries and the kernels
    gc.collect()
    work = functools.partial(_train, setup, name, layers, batch, length, device)
    if device.type != "cuda":
        return resident.rise_during(work)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device)


@functools.cache
def _peak_gib(setup: str, name: str, batch: int, device: torch.device, quick: bool) -> float:
    """Returns a step's peak GiB, measured in a new process."""
    job = [setup, name, 1 if quick else None, batch, 16 if quick else LENGTH, str(device)]
    environment = resident.environment()
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(job)], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise ChildProcessError(done.stderr.strip().rpartition("\n")[2] or "the step was killed")
    return int(done.stdout.split()[-1]) / 2**30


def largest_batch(peak: Callable[[int], float], budget: float) -> int:
    """Returns the largest batch whose `peak` is within the budget, having run it and the next larger one.

    It guesses by linear extrapolation, so `peak` must never fall, and should grow about linearly.
    """
    fits, too_large, batch = 0, None, BATCH
    while too_large is None or too_large > fits + 1:
        fits, too_large = (batch, too_large) if peak(batch) <= budget else (fits, batch)
        other = BATCH if batch != BATCH else 2 * BATCH if fits else BATCH // 2
        slope = (peak(batch) - peak(other)) / (batch - other)
        guess = int(batch + (budget - peak(batch)) / slope) if slope > 0 else 2 * batch
        batch = max(fits + 1, min(guess, 4 * batch if too_large is None else too_large - 1))
    return fits


def _rows(
    setting: Setting, name: str, measure: Callable[[Callable[[str, int], float]], list[Row]]
) -> Iterator[Row]:
    """Yields the rows that `measure` makes of the model's peaks, or one row that says why it cannot."""
    if not find_spec("transformers"):
        yield Row("Llama", None, "", error=NEEDS_TRANSFORMERS)
    elif not setting.on_gpu and not resident.can_measure():
        yield Row("Llama", None, "", error=resident.NEEDS_LINUX)
    else:
        try:
            yield from measure(
                lambda setup, batch: _peak_gib(setup, name, batch, setting.device, setting.model == "tiny")
            )
        except ChildProcessError as error:
            yield Row("Llama", None, "", error=str(error))


def peak_memory(setting: Setting) -> Iterator[Row]:
    def measure(peak: Callable[[str, int], float]) -> list[Row]:
        rows = [Row(setup, peak(setup, BATCH), "GiB") for setup in (FP32, BF16, EVERYTHING)]
        return [*rows, Row(EVERYTHING, peak(EVERYTHING, BATCH) / peak(BF16, BATCH), f"× {BF16}", target=0.5)]

    return _rows(setting, "smol", measure)


def largest_batches(setting: Setting) -> Iterator[Row]:
    budget = BUDGET_GIB / 10 if setting.model == "tiny" else BUDGET_GIB

    def measure(peak: Callable[[str, int], float]) -> list[Row]:
        return [
            Row(setup, float(largest_batch(functools.partial(peak, setup), budget)), "sequences")
            for setup in (FP32, BF16, EVERYTHING)
        ]

    return _rows(setting, "narrow", measure)


if __name__ == "__main__":
    *_job, _device = json.loads(sys.argv[1])
    print(_peak_here(*_job, torch.device(_device)))  # type: ignore[call-arg]
