"""Compiles every launch of the `cuda` path for one architecture, and prints what its machine code holds.

It runs as a program of its own, since Triton cannot compile in a process that has the interpreter on.
"""

import collections
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import octavo
from octavo.core.plan import codes_spec
from octavo.core.presets import named_cast
from octavo.kernels.common.operands import CastRequest, CastState, DelayedScales
from octavo.kernels.cuda import amax_history, gpu
from octavo.kernels.runtime import registry
from octavo.ops import fsdp_gather
from octavo.ops.quantize import cast_matrix, dequantize_matrix
from tests.support.cases import QUANTISED, UNUSUAL
from tests.support.launches import adamw_step, linear_step, traced


def use_absent_card(arch):
    """Triton then specialises and compiles the arguments exactly as it would for a launch."""
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)


def compiled(launch):
    return launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)


def run_triton_kernels(turns, key, describe, *arguments):
    """All of a call's configurations, or by default one: they take turns from call to call."""
    site = describe()
    kernels = [kernel for name, kernel in site.kernels.items() if name.startswith("triton")]
    if kernels and not os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION"):
        kernels = [kernels[next(turns[tuple(site.kernels)]) % len(kernels)]]
    results = [kernel(*arguments) for kernel in kernels or site.kernels.values()]
    return results[0] if results else site.reference(*arguments)


def triton_launches(arch, turns, step, *arguments):
    """What `step` launches when every call that has a Triton kernel takes it."""
    with traced(arch) as launches:
        real, registry.run = registry.run, functools.partial(run_triton_kernels, turns)
        step(*arguments)
        registry.run = real
    return launches


def scenarios():
    for recipe in QUANTISED:
        yield recipe, lambda recipe=recipe: linear_step(recipe)
    yield "rescale", lambda: linear_step(octavo.recipe("fp8-delayed", overflow="rescale"))
    for name in ("e4m3", "int8", "mxfp6", "nvfp4"):
        yield "quantize", lambda name=name: quantize_and_back(name)
    for name, recipe in UNUSUAL.items():
        if os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION"):
            yield "unusual " + name, lambda recipe=recipe: linear_step(recipe, dtype=torch.float32)
    yield "step", advance
    for recipe in ("fp8", "fp8-block", "nvfp4"):
        yield "stand-in", functools.partial(make_stand_in, octavo.recipe(recipe).forward.rhs)
    for kind in (("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp8", torch.float32)):
        yield "adamw", functools.partial(adamw_step, *kind)


def quantize_and_back(name):
    x = torch.empty(4096, 4096, device="meta")
    (matrix,), _ = cast_matrix(
        "cuda", x, CastRequest((codes_spec(named_cast(name), 1),), x.dtype, x.dtype), CastState()
    )
    dequantize_matrix("cuda", matrix)


def make_stand_in(cast):
    weight = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    codes = torch.empty(4096, cast.element.packed_bytes(4096), dtype=torch.uint8, device="meta")
    fsdp_gather.fill_gathered_weight(weight, codes, torch.empty(3, 32, 32, device="meta"), cast)


def advance():
    state = octavo.nn.Linear(4, 4, recipe="fp8-delayed")._scaling.delayed_scales()
    amax_history.advance([DelayedScales(state.slots, *state.tensors[:3], state.histories)])


def token_counts_share_kernels():
    for recipe in QUANTISED:
        keys = []
        for tokens in (4096, 1, 17, 1000):
            with traced(triton.runtime.driver.active.get_current_target().arch) as launches:
                gpu.cuda_version = lambda: (12, 8)  # so that Triton does the block-scaled product
                linear_step(recipe, tokens)
            keys.append({specialisation(launch) for launch in launches if launch.kernel})
        assert all(key == keys[0] for key in keys), recipe


def specialisation(launch):
    binder = launch.kernel.device_caches[triton.runtime.driver.active.get_current_device()][-1]
    return launch.name, str(binder(*launch.arguments, **launch.options)[1:])


def inspect(kernel):
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
        code = subprocess.check_output(
            [tools.nvdisasm.path, "--print-code", "--no-dataflow", file.name], text=True
        )
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "dot_starts_from_zero": bool(re.search(r"tt\.dot %\w+, %\w+, %cst", kernel.asm["ttir"])),
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][A-Z0-9_.x]+)", code))),
        "length": len(re.findall(r";$", code, re.MULTILINE)),
        "approximate": sorted(
            set(re.findall(r"\b(?:div\.(?:full|approx)|(?:mul|add|div|cvt)\S*\.ftz)\S*", kernel.asm["ptx"]))
        ),
    }


def main(arch, only, chosen=None):
    use_absent_card(arch)
    seen, report, turns = {}, [], collections.defaultdict(itertools.count)
    for name, scenario in chosen or scenarios():
        if only and name not in only:
            continue
        for launch in triton_launches(arch, turns, scenario):
            if launch.kernel is not None:
                kernel = compiled(launch)
                facts = seen.get(kernel.hash) or seen.setdefault(kernel.hash, inspect(kernel))
                report.append(
                    {
                        "scenario": name,
                        "kernel": launch.name,
                        "options": launch.options,
                        "promotes": launch.name == "scaled_matmul_kernel" and launch.arguments[9],
                        **facts,
                    }
                )
    print(json.dumps(report, default=str))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
