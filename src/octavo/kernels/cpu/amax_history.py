"""The CPU has no kernel for the amax histories, since the reference is as fast on so few numbers."""

from octavo.kernels.runtime.registry import Kernel


def kernels() -> dict[str, Kernel]:
    return {}
