"""A few thousand numbers a step: PyTorch's batched ops are as fast as a kernel would be."""

from octavo.kernels.runtime.registry import Kernel


def kernels() -> dict[str, Kernel]:
    return {}
