"""Compiles every launch of the `cuda` path for one architecture, and prints what its machine code holds.

It runs as a program of its own, since Triton cannot compile in a process that has the interpreter on.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import octavo
from octavo.kernels import selection
from octavo.kernels.cuda import history
from octavo.kernels.operands import DelayedScales
from tests.support.cases import QUANTISED
from tests.support.launches import linear_step, traced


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


def run_every_kernel(key, describe, *arguments):
    site = describe()
    results = [kernel(*arguments) for kernel in site.kernels.values()]
    return results[0] if results else site.twin(*arguments)


def scenarios():
    for recipe in QUANTISED:
        yield recipe, lambda recipe=recipe: linear_step(recipe)
    yield "rescale", lambda: linear_step(octavo.recipe("fp8-delayed", overflow="rescale"))
    for name in ("e4m3", "int8", "mxfp6", "nvfp4"):
        yield "quantize", lambda name=name: quantize_and_back(name)
    yield "step", advance


def quantize_and_back(name):
    from octavo.core.plan import codes_use
    from octavo.core.presets import named_cast
    from octavo.kernels import ops
    from octavo.kernels.operands import CastRequest, CastState

    x = torch.empty(4096, 4096, device="meta")
    (matrix,), _ = ops.cast(
        "cuda", x, CastRequest((codes_use(named_cast(name), 1),), x.dtype, x.dtype), CastState()
    )
    ops.dequantize("cuda", matrix)


def advance():
    state = octavo.nn.Linear(4, 4, recipe="fp8-delayed")._scaling.delayed_scales()
    history.advance([DelayedScales(state.slots, *state.tensors[:3], state.histories)])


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
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][A-Z0-9_.x]+)", code))),
        "length": len(re.findall(r";$", code, re.MULTILINE)),
        "approximate": sorted(
            set(re.findall(r"\b(?:div\.(?:full|approx)|(?:mul|add|div|cvt)\S*\.ftz)\S*", kernel.asm["ptx"]))
        ),
    }


def main(arch, only):
    use_absent_card(arch)
    seen, report = {}, []
    for name, scenario in scenarios():
        if only and name not in only:
            continue
        with traced(arch) as launches:
            real, selection.run = selection.run, run_every_kernel
            scenario()
            selection.run = real
        for launch in launches:
            if launch.kernel is not None:
                kernel = compiled(launch)
                facts = seen.get(kernel.hash) or seen.setdefault(kernel.hash, inspect(kernel))
                report.append({"scenario": name, "kernel": launch.name, "options": launch.options, **facts})
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
