"""Where a private API of PyTorch or Numba has changed, Octavo warns and gives the same results."""

import subprocess
import sys

import pytest
import torch

# PyTorch's and Numba's own code needs these names, so they are hidden only while Octavo looks them up.
WITHOUT_TORCH_INTERNALS = """
from unittest import mock
import pytest, torch
with (
    mock.patch.object(torch._C, "_len_torch_dispatch_stack", lambda: []),
    mock.patch.object(torch._C, "DispatchKey", None),
    mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cpu", lambda shape: None),
    mock.patch.object(torch.autograd, "_get_sequence_nr", None),
    pytest.MonkeyPatch.context() as patch,
):
    patch.delattr(torch.utils._python_dispatch, "_disable_current_modes")
    patch.delattr(torch._C, "_set_sdp_priority_order")
    import octavo.kernels.runtime.torch_internals
"""
WITHOUT_NUMBA_INTERNALS = """
from numba.core.compiler import CompileResult
del CompileResult._rebuild, CompileResult._reduce
"""
STEP = """
import sys, torch, octavo
torch.manual_seed(0)
layer = octavo.nn.Attention(32, 2, recipe="fp8-delayed", fp8_attention=True)
layer(torch.randn(2, 8, 32)).square().sum().backward()
torch.save([weight.grad for weight in layer.parameters()], sys.argv[1])
assert octavo.summary(octavo.convert(torch.nn.LayerNorm(8), fuse=True)).fused[0].fused
"""


def run_step(preamble, path):
    command = [sys.executable, "-c", preamble + STEP, path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return torch.load(path), [line for line in done.stderr.splitlines() if "Octavo cannot use" in line]


@pytest.fixture(scope="module")
def usual_gradients(tmp_path_factory):
    gradients, warnings = run_step("", tmp_path_factory.mktemp("usual") / "gradients.pt")
    assert warnings == []
    return gradients


@pytest.mark.parametrize(
    ("preamble", "features"),
    [
        (
            WITHOUT_TORCH_INTERNALS,
            [
                "dispatcher's state",
                "dispatch key guards",
                "Inductor's allocator",
                "autograd engine",
                "dispatch modes",
                "attention back ends",
            ],
        ),
        (WITHOUT_NUMBA_INTERNALS, ["kernel cache in Numba"]),
    ],
    ids=["torch", "numba"],
)
def test_the_public_route_gives_the_same_gradients(preamble, features, usual_gradients, tmp_path):
    gradients, warnings = run_step(preamble, tmp_path / "gradients.pt")
    assert all(feature in warning for feature, warning in zip(features, warnings, strict=True))
    torch.testing.assert_close(gradients, usual_gradients, rtol=0, atol=0)
