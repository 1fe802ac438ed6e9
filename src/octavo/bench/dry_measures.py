"""Measures a GPU training step's host time, memory traffic and instruction count, with no GPU.

`python -m octavo.bench.dry_measures MEASURE quick|full RECIPE...` prints the rows as JSON.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from octavo.bench import dry_run
from octavo.bench.dry_decoding import decoding
from octavo.bench.measure import Row, Setting, ratio_rows, setting_for
from octavo.kernels.runtime.backends import backend
from octavo.kernels.runtime.timer import Work
from octavo.training.model import Size

_LLAMA_8B = Size(width=4096, layers=1, ffn=14336, heads=32)
_TINY = Size(width=16, layers=16, ffn=16, heads=1)
_LINEARS = 64
_BASES = ("fp8", "nvfp4")
# An H100 SXM: 132 multiprocessors of four schedulers at 1.7 GHz, and what a copy reaches of its 3.35 TB/s.
_WARP_INSTRUCTIONS_A_SECOND, _BYTES_A_SECOND = 132 * 4 * 1.7e9, 2.7e12
_LAUNCH_TARGETS = {"fp8-delayed": 50, "fp8": 70}
_GB_TARGETS = {"fp8-delayed": 5.5, "fp8": 7.4, "fp8-block": 5.6}


def _python_calls(step: Work) -> int:
    events: list[str] = []
    step()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    step()
    sys.setprofile(None)
    return events.count("call")


def host(setting: Setting) -> Iterator[Row]:
    """Times the host's share of a step, on tensors so small that only Python and the dispatcher count."""

    def layers(recipe: str | None, count: int = _TINY.layers) -> Work:
        return dry_run.llama_step(recipe, replace(_TINY, layers=count), 1, 1, 16)

    def te_layers(recipe: str | None, count: int = _TINY.layers) -> Work:
        return dry_run.te_step(recipe, replace(_TINY, layers=count), 1, 1, 16) if recipe else layers(None)

    def linears(recipe: str | None) -> Work:
        chain = nn.ModuleList(nn.Linear(16, 16, bias=False, dtype=torch.bfloat16) for _ in range(_LINEARS))
        dry_run.in_steady_state(chain, recipe)
        return dry_run.step_through(chain, (1, 16, 16))

    dry_run.skip_scaled_gemms()
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # its set-up would slow the stock GEMMs
    for name, baseline, work, target in (
        ("layer", "stock BF16", layers, 1.0),
        ("TransformerLayer", "stock BF16", te_layers, 1.0),
        ("Linear", "nn.Linear", linears, 2.0),
    ):
        candidates = {f"{recipe}, {name}": functools.partial(work, recipe) for recipe in setting.recipes}
        for row in ratio_rows(setting, (baseline, work(None)), candidates, dict.fromkeys(candidates, target)):
            count = _LINEARS if work is linears else _TINY.layers
            yield replace(row, seconds=row.seconds and row.seconds / count)
    for recipe in (None, *setting.recipes):
        calls = _python_calls(layers(recipe, 2)) - _python_calls(layers(recipe, 1))
        yield Row(
            f"{recipe or 'stock BF16'}, layer", float(calls), "Python calls", target=700 if recipe else None
        )
    for recipe in setting.recipes:
        calls = _python_calls(te_layers(recipe, 2)) - _python_calls(te_layers(recipe, 1))
        yield Row(f"{recipe}, TransformerLayer", float(calls), "Python calls", target=700)


def _launches_of(recipe: str | None) -> list[dry_run.Launch]:
    return _recorded(dry_run.llama_step(recipe, _LLAMA_8B, 8, 2, 4096))


def _recorded(step: Work) -> list[dry_run.Launch]:
    with dry_run.recorded_launches() as launches:
        step()
        launches.clear()
        step()
    return launches


def launches(setting: Setting) -> Iterator[Row]:
    """Counts the launches of a Llama 3 8B layer, and the bytes that they move outside GEMMs and attention."""
    cases = [(recipe or "stock BF16", recipe, _launches_of(recipe)) for recipe in (None, *setting.recipes)]
    for own in setting.recipes:
        cases.append(
            (f"{own}, TransformerLayer", own, _recorded(dry_run.te_step(own, _LLAMA_8B, 8, 2, 4096)))
        )
    for name, recipe, recorded in cases:
        yield Row(name, float(len(recorded)), "launches", target=_LAUNCH_TARGETS.get(recipe or ""))
        moved = sum(launch.nbytes for launch in recorded if not launch.is_gemm_or_attention)
        yield Row(name, moved / 1e9, "GB outside GEMMs and attention", target=_GB_TARGETS.get(recipe or ""))


def lora(setting: Setting) -> Iterator[Row]:
    """Measures the host time and the bytes of a layer with LoRA over a packed base, against stock PEFT's."""

    def layers(base: str | None) -> Work:
        # A packed layer with few tokens would take the kernels of decoding.
        return dry_run.lora_step(base, 1, _TINY, 1, 1, 17)

    stock = 0
    for base in (None, *_BASES):
        recorded = _recorded(dry_run.lora_step(base, 16, _LLAMA_8B, 8, 2, 4096))
        moved = sum(launch.nbytes for launch in recorded if not launch.is_gemm_or_attention)
        name, stock = f"{base} base" if base else "stock PEFT", stock or moved
        yield Row(name, float(len(recorded)), "launches")
        yield Row(name, moved / 1e9, "GB outside GEMMs and attention")
        yield Row(name, sum(launch.nbytes for launch in recorded) / 1e9, "GB in all")
        if base:
            yield Row(name, moved / stock, "× stock PEFT's bytes outside them", target=0.5)
    dry_run.skip_scaled_gemms()
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    candidates = {f"{base} base": functools.partial(layers, base) for base in _BASES}
    baseline = "stock PEFT's host time", layers(None)
    for row in ratio_rows(setting, baseline, candidates, dict.fromkeys(candidates, 1.0)):
        yield replace(row, seconds=row.seconds and row.seconds / _TINY.layers)


@functools.cache
def _instruction_count(cubin: bytes) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        code = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name], text=True
        )
    return len(re.findall(r";$", code, re.MULTILINE))


def instructions(setting: Setting) -> Iterator[Row]:
    """Finds the Triton kernel that takes longest to issue its instructions, relative to moving its bytes.

    Each instruction counts once for each warp, which is too often in a skipped branch and too seldom in a
    loop.
    """
    hopper = GPUTarget("cuda", 90, 32)
    driver = {"get_current_target": lambda: hopper, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(types.SimpleNamespace(**driver))
    for recipe in setting.recipes:
        ratios: list[tuple[float, str]] = []
        for name, nbytes, call in _launches_of(recipe):
            if call is not None:
                kernel, programs, arguments, options = call
                binary: Any = dry_run.compile_or_launch(kernel, *arguments, grid=(1,), warmup=True, **options)
                issued = programs * binary.metadata.num_warps * _instruction_count(binary.asm["cubin"])
                source = next((own.op for own in arguments if hasattr(own, "op")), "")
                ratio = (issued / _WARP_INSTRUCTIONS_A_SECOND) / (nbytes / _BYTES_A_SECOND)
                ratios.append((ratio, f"{name} on {source}".removesuffix(" on ")))
        worst, name = max(ratios)
        yield Row(f"{recipe}, {name}", worst, "× the time to move its bytes", target=0.6)


def main(measure: str, sizes: str, *recipes: str) -> None:
    torch.set_num_threads(1)
    dry_run.pretend_hopper()
    setting = setting_for(torch.device("cpu"), recipes, sizes == "quick")
    rows = {
        "host": host,
        "launches": launches,
        "instructions": instructions,
        "lora": lora,
        "decoding": decoding,
    }[measure](setting)
    with backend("cuda"):
        print(json.dumps([asdict(row) for row in rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
