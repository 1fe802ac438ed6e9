import contextlib

import pytest
import torch

import octavo
from octavo.kernels.runtime import registry


@pytest.fixture(params=["reference", "cpu", "hopper", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request, monkeypatch):
    """Each back end, with the `cuda` one both interpreted and real. Gives the device."""
    with contextlib.ExitStack() as stack:
        if request.param == "hopper":
            if torch.cuda.is_available():
                pytest.skip("Triton's interpreter is only on where there is no GPU")
            from tests.support.simulated_gpu import simulated_gpu

            stack.enter_context(simulated_gpu(90))
            # The interpreter is slow, and these tests ask more than the self-checks do.
            monkeypatch.setattr(registry, "_is_verified", lambda entry, name: True)
        elif request.param != "gpu":
            stack.enter_context(octavo.backend(request.param))
        yield "cuda" if request.param == "gpu" else "cpu"
