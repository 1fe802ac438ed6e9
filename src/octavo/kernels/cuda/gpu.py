"""The GPU's architecture and CUDA version."""

import functools

import torch

AMPERE, ADA, HOPPER, BLACKWELL = 80, 89, 90, 100


@functools.cache
def architecture(device: torch.device) -> int:
    """Return 90 for sm_90, and 0 for a GPU that is not NVIDIA's. Other devices take Hopper's path."""
    if device.type != "cuda":
        return HOPPER
    if torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def cuda_version() -> tuple[int, ...]:
    return tuple(int(part) for part in (torch.version.cuda or "0.0").split(".")[:2])
