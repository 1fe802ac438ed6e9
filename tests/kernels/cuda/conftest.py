import contextlib

import pytest
import torch

pytest.importorskip("triton")

from octavo.kernels.cuda import gpu
from octavo.kernels.runtime import registry
from tests.support.simulated_gpu import simulated_gpu


@pytest.fixture
def run_on():
    """`run_on(90)` simulates that architecture and gives the CPU; `run_on("gpu")` gives the real GPU."""
    with contextlib.ExitStack() as stack:

        def enter(target):
            if target == "gpu":
                return torch.device("cuda", 0), gpu.architecture(torch.device("cuda", 0))
            if torch.cuda.is_available():
                pytest.skip("Triton's interpreter is only on where there is no GPU")
            stack.enter_context(simulated_gpu(target))
            return torch.device("cpu"), target

        yield enter


@pytest.fixture
def unchecked(monkeypatch):
    """The interpreter is slow, and these tests hold the results to more than the self-checks do."""
    monkeypatch.setattr(registry, "_is_verified", lambda entry, name: True)
