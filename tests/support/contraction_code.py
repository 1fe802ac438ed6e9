"""Compiles the kernels of convolutions and grouped layers, as `machine_code.py` does a Linear's."""

import collections
import itertools
import json
import os
import sys

from octavo import RECIPES
from tests.support.contraction_steps import (
    convolution_step,
    grouped_step,
    strided_step,
    upsampling_step,
    video_step,
)
from tests.support.machine_code import (
    compiled,
    every_turn,
    inspect,
    specialisation,
    triton_launches,
    use_absent_gpu,
)

KERNELS = ("convolution", "weight_gradient", "pad_groups", "scale_groups", "grouped_matmul")
# By default the recipes take turns over the architectures.
RECIPES_OF = {
    convolution_step: {89: ["fp8"], 90: ["fp8"], 100: ["int8"], 120: ["mxfp8"]},
    strided_step: {89: [], 90: [], 100: [], 120: ["fp8"]},
    video_step: {89: [], 90: ["fp8"], 100: [], 120: []},
    upsampling_step: {89: [], 90: [], 100: ["fp8-rowwise"], 120: []},
    grouped_step: {89: ["fp8-block"], 90: ["fp8-rowwise"], 100: ["mxfp8"], 120: ["fp8"]},
}


def launches_of(arch, step, *arguments, turns):
    launches = triton_launches(arch, turns, step, *arguments)
    return [launch for launch in launches if launch.name.removesuffix("_kernel") in KERNELS]


def report(arch):
    use_absent_gpu(arch)
    everything, seen = os.environ.get("OCTAVO_TEST_EVERY_CONFIGURATION"), set()
    for turns, (step, recipes) in itertools.product(every_turn(), RECIPES_OF.items()):
        for recipe in RECIPES if everything else recipes[arch]:
            for launch in launches_of(arch, step, recipe, turns=turns):
                if (kernel := compiled(launch)).hash not in seen:
                    seen.add(kernel.hash)
                    how = launch.launcher.constants[-1]
                    facts = {
                        "how": str(how)[:160],
                        "promotes": getattr(how, "promote", False),
                        **inspect(kernel),
                    }
                    operand = launch.arguments[0]
                    dtype = (
                        str(operand.data.dtype) if getattr(how, "formats", None) is None else how.formats[0]
                    )
                    yield {"arch": arch, "recipe": recipe, "kernel": launch.name, "operands": dtype, **facts}


def require_one_kernel_for_all_sizes(arch):
    def keys(step, *sizes):
        turns = collections.defaultdict(itertools.count)
        launches = launches_of(arch, step, "fp8-rowwise", *sizes, turns=turns)
        return {specialisation(launch.launcher, launch.arguments) for launch in launches}

    assert keys(grouped_step, 8, 4096) == keys(grouped_step, 16, 1) == keys(grouped_step, 1, 1001)
    assert (
        keys(convolution_step, 3, 32, 56)
        == keys(convolution_step, 3, 1, 17)
        == keys(convolution_step, 3, 3, 16)
    )
    assert keys(upsampling_step, 3, 2, 24) == keys(upsampling_step, 3, 1, 1) == keys(upsampling_step, 3, 3, 7)


if __name__ == "__main__":
    architectures = [int(arch) for arch in sys.argv[1:]]
    print(json.dumps([kernel for arch in architectures for kernel in report(arch)]))
    require_one_kernel_for_all_sizes(architectures[-1])
