"""Describes the hardware and library versions that a figure was measured on."""

import platform

import torch

import octavo
from octavo.kernels.common.precision import has_bf16_instructions
from octavo.kernels.runtime.timings import installed_version

_PACKAGES = ("numba", "triton", "torchao", "transformer_engine")


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {
        "device": _device_name(device),
        "python": platform.python_version(),
        "octavo": octavo.__version__,
    }
    if torch.version.cuda:
        facts["cuda"] = torch.version.cuda
    facts["torch"] = str(torch.__version__)  # names the build, which the package's own version may not
    return facts | {package: version for package in _PACKAGES if (version := installed_version(package))}


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor})"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    bf16 = "with" if has_bf16_instructions() else "no"
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {bf16} BF16 instructions)"
