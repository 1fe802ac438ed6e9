"""The kernels of convolutions and grouped layers, compiled ahead of time for each architecture."""

import json

from tests.kernels.cuda.test_machine_code import (
    FP8_MMA,
    INT8_MMA,
    SHARED_KIB,
    has,
    without_interpreter,
)

WIDE_MMA = {89: "HMMA", 90: "HGMMA", 100: "UTCHMMA", 120: "HMMA"}
# For each type of operand. Names without a dtype are the formats of block-scaled GEMMs.
GEMMS = {
    "torch.float8_e4m3fn": FP8_MMA,
    "torch.float8_e5m2": FP8_MMA,
    "torch.int8": INT8_MMA,
    "torch.bfloat16": WIDE_MMA,
    "torch.float16": WIDE_MMA,
    "torch.float32": WIDE_MMA,
    "e4m3": {100: "UTCQMMA", 120: "QMMA.SF"},
    "e2m1": {100: "UTCOMMA", 120: "OMMA.SF"},
}


def faults(kernel):
    arch = kernel["arch"]
    wanted = {
        "fits shared memory": kernel["shared"] <= SHARED_KIB[arch] * 1024,
        "promotes to float32": kernel["dot_starts_from_zero"] or not kernel["promotes"],
        "rounds exactly": not kernel["approximate"],
        "no spills": kernel["stack"] == 0 and not has(kernel, "STL"),
        "128-bit loads": has(kernel, "LDG", "128"),
    }
    if "groups" not in kernel["kernel"] and kernel["recipe"] != "fp32":
        wanted["tensor cores"] = has(kernel, GEMMS[kernel["operands"]][arch])
    name = f"sm_{arch} {kernel['recipe']} {kernel['kernel']} {kernel['how']}"
    return [f"{name}: {what}" for what, met in wanted.items() if not met]


def test_kernels_use_tensor_cores_without_spills_and_serve_every_size():
    program = "import runpy; runpy.run_module('tests.support.contraction_code', run_name='__main__')"
    kernels = json.loads(without_interpreter(program, *SHARED_KIB))
    assert [fault for kernel in kernels for fault in faults(kernel)] == []
    gemms = ("convolution_kernel", "weight_gradient_kernel", "grouped_matmul_kernel")
    found = {(kernel["kernel"], kernel["arch"]) for kernel in kernels}
    assert found >= {(name, arch) for name in gemms for arch in SHARED_KIB} | {("scale_groups_kernel", 90)}
