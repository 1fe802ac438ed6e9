"""Checks of `Launcher` against Triton's own launch path, for a process without the interpreter.

Triton binds, compiles and launches as it would on an H100. Only the driver and the generated C function that
it ends in are replaced.
"""

import types

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from octavo.kernels.cuda import launch
from octavo.kernels.cuda.output_spec import Tile
from octavo.kernels.runtime import torch_internals

DEVICE, STREAM = torch.device("cuda", 0), 77
X = torch.zeros(64)
launched, bound = [], []


@triton.jit
def fill_kernel(outs, count, value, TILE: tl.constexpr):
    place = tl.arange(0, 32)
    tl.store(outs[0] + place, value, None if TILE.aligned else place < count)


def use_recording_driver():
    nvidia.library_dirs = list
    nvidia.compile_module_from_src = lambda **_: types.SimpleNamespace(
        launch=lambda *own: launched.append(own)
    )
    utils = types.SimpleNamespace(
        load_binary=lambda *_: (object(), object(), 32, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 2**17},
    )
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: STREAM,
        launcher_cls=nvidia.CudaLauncher,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    torch_internals.current_device, torch_internals.current_stream = lambda: 0, lambda _: STREAM
    fill_kernel.add_pre_run_hook(lambda *_, **__: bound.append(None))


def new_launcher(aligned=False):
    return launch.Launcher(fill_kernel, DEVICE, Tile(1, 32, 1, aligned), num_warps=1)


def goes_through_triton(launcher, *arguments):
    bound.clear()
    launcher(5, *arguments)
    return bool(bound)


def direct_launches_equal_tritons():
    triton.knobs.runtime.launch_enter_hook = triton.knobs.runtime.launch_exit_hook = None  # not empty chains
    launcher = new_launcher()
    pointers = [(X, None), (X[1:], None), (X.half(), None), (X, X)]
    cases = [(outs, 32, 0.5) for outs in pointers] + [(pointers[0], count, 0.5) for count in (1, 17, 2**31)]
    for arguments in cases:
        assert goes_through_triton(launcher, *arguments)
    for arguments in [*cases, ((X[4:], None), 48, 2.0)]:
        assert not goes_through_triton(launcher, *arguments)
        fill_kernel[(5,)](*arguments, Tile(1, 32, 1), enable_fp_fusion=True, num_warps=1)
        assert launched[-2] == launched[-1]  # tuples compare their tensors and handles by identity first
    assert len({call[4] for call in launched}) == len(cases)


def an_untested_triton_launches_for_itself():
    launch._specialiser.cache_clear()
    tested, triton.__version__ = triton.__version__, "3.60.0"
    with pytest.warns(UserWarning, match="Triton 3.60.0.*more host time"):
        launcher = new_launcher()
    assert all(goes_through_triton(launcher, (X, None), 32, 0.5) for _ in range(3))
    launch._specialiser.cache_clear()
    triton.__version__ = tested


def profilers_see_every_launch():
    launcher = new_launcher()
    launcher(5, (X, None), 32, 0.5)
    for hooks in (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook):
        assert not goes_through_triton(launcher, (X, None), 32, 0.5)
        hooks.add(print)
        assert goes_through_triton(launcher, (X, None), 32, 0.5)
        hooks.remove(print)


def the_alternative_is_compiled_with_each_specialisation():
    aligned = launch.masked_or_not(new_launcher, True, True)
    kernels, cases = (
        fill_kernel.device_caches[0][0],
        [((x, None), 32, 0.5) for x in (X.double(), X.bfloat16())],
    )
    kernels.clear()
    for arguments in cases:
        aligned(5, *arguments)
    assert len({kernel.asm["ptx"] for kernel in kernels.values()}) == 4
    for arguments in cases:
        aligned.alternative(5, *arguments)
    assert len(kernels) == 4
