"""Launches Triton kernels, and holds every use of Triton's private API.

At each call, Triton's own launcher binds and specialises every argument and hashes the constants, which costs
the host more than the launch. A `Launcher` goes through it once, and then calls the compiled kernel itself.
On an untested version of Triton it warns, and always goes through Triton.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.core.errors import TensorError, warn_private_api
from octavo.kernels.common.operands import NO_MEMORY
from octavo.kernels.runtime import torch_internals

# The releases whose compiled kernels are known to take arguments as `Launcher` passes them.
TESTED_TRITONS = ("3.6",)


@functools.cache
def _specialiser() -> Callable[[tuple[Any, ...]], Hashable] | None:
    """Return a function from arguments to what Triton compiles for: types, alignments and ones.

    Return None where kernels cannot be launched directly.
    """
    if torch.version.hip:
        return None
    if ".".join(triton.__version__.split(".")[:2]) not in TESTED_TRITONS:
        untested = NotImplementedError(f"only Triton {' and '.join(TESTED_TRITONS)} is supported")
        warn_private_api(
            "Triton", triton.__version__, "direct launches", "each takes more host time", untested
        )
        return None
    from triton.backends.compiler import BaseBackend
    from triton.runtime.jit import native_specialize_impl

    return lambda arguments: native_specialize_impl(BaseBackend, arguments, False, True, True)


@functools.cache
def _constant_names(function: Callable[..., None]) -> list[str]:
    """Return the names of a kernel's constants, which must come after its other parameters."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.annotation is tl.constexpr]


def require_memory(arguments: Sequence[Any], device: torch.device) -> None:
    """Raise if a tensor, even in a nested tuple, has a null address. Triton would let that through."""
    for own in arguments:
        if own is None or (kind := type(own)) is int:
            continue
        if kind is Tensor or isinstance(own, Tensor):
            if not own.data_ptr() and own.numel() and device.type != "meta":
                raise TensorError(NO_MEMORY)
        elif isinstance(own, tuple):
            require_memory(own, device)


class Launcher:
    """A kernel bound to its device, constants and options. A call gives the grid size and the arguments.

    With `checks_memory=False`, the caller answers for it that every tensor has memory. Casts and norms do
    so: most of their arguments were just allocated, so they `require_memory` only of their inputs.
    """

    def __init__(self, kernel: Any, device: torch.device, *constants: Any, **options: Any) -> None:
        named = [options.pop(name) for name in _constant_names(kernel.fn)[len(constants) :]]
        self._device, self._checks_memory = device, options.pop("checks_memory", True)
        self.kernel, self.constants = kernel, (*constants, *named)
        # Whether a multiply and an add fuse changes the rounding, and Triton's default differs by version.
        self.options = {"enable_fp_fusion": True} | options
        self._index, self._is_meta = device.index if device.type == "cuda" else None, device.type == "meta"
        self._specialise = None if self._index is None else _specialiser()
        self._compiled: dict[Hashable, tuple[Any, ...]] = {}
        self._has_run = False
        # The variant that another token count may need. It is compiled with this one, so none stalls a run.
        self.alternative: Launcher | None = None

    def __call__(self, programs: int, *arguments: Any) -> None:
        if self._is_meta:
            return
        if self._checks_memory:
            require_memory(arguments, self._device)
        if self._index is None:  # Triton's interpreter
            self.kernel.run(*arguments, *self.constants, grid=(programs,), warmup=False, **self.options)
        elif self._index != torch_internals.current_device():
            with torch.cuda.device(self._index):
                self(programs, *arguments)
        elif self._specialise is None or _is_profiled():
            self._through_triton(programs, arguments, not self._has_run)
        elif (compiled := self._compiled.get(key := self._specialise(arguments))) is None:
            self._remember(key, self._through_triton(programs, arguments, True))
        else:
            run, settled = compiled
            stream = torch_internals.current_stream(self._index)
            run(programs, 1, 1, stream, *settled, *arguments, *self.constants)

    def _through_triton(self, programs: int, arguments: tuple[Any, ...], may_be_new: bool) -> Any:
        if may_be_new and (other := self.alternative) is not None:
            other.kernel.run(*arguments, *other.constants, grid=(1,), warmup=True, **other.options)
        self._has_run = True
        return self.kernel[(programs,)](*arguments, *self.constants, **self.options)

    def _remember(self, key: Hashable, kernel: Any) -> None:
        """Keep what a direct launch of a compiled kernel needs."""
        if kernel is None or kernel.run.global_scratch_size or kernel.run.profile_scratch_size:
            return  # Triton allocates such scratch memory at each launch
        run = kernel.run
        flags = (run.launch_cooperative_grid, run.launch_pdl)
        # The Nones: two scratch buffers, then what hooks are told and the two hooks.
        settled = (kernel.function, *flags, None, None, kernel.packed_metadata, None, None, None)
        self._compiled[key] = run.launch, settled


def _is_profiled() -> bool:
    """Whether a profiler has hooked Triton's launcher, and so must see every launch."""
    before, after = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


@functools.cache
def launcher(kernel: Any, device: torch.device, *constants: Any, **options: Any) -> Launcher:
    """Return the `Launcher` for these arguments, which the plans for all token counts share."""
    return Launcher(kernel, device, *constants, **options)


def masked_or_not(make: Callable[[bool], Launcher], aligned: bool, could_be: bool) -> Launcher:
    """Return `make(aligned)`. If another token count `could_be` aligned, both variants compile together."""
    chosen = make(aligned)
    if could_be:
        chosen.alternative = make(not aligned)
    return chosen
