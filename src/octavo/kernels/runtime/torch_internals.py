"""Every use of the private state of PyTorch's dispatcher, autograd engine and allocator.

Most save host time. Each is looked up and tried once, on import. If that fails on some version of PyTorch,
Octavo warns and takes a slower route that is public.
"""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo.core.errors import warn_private_api

Result = TypeVar("Result")


def _checked(feature: str, consequence: str, look_up: Callable[[], Any], public: Any) -> Any:
    """Return the private API that `look_up` finds, or warn and return `public` if it raises."""
    try:
        return look_up()
    except (AttributeError, TypeError, RuntimeError) as error:
        warn_private_api("PyTorch", torch.__version__, feature, consequence, error)
        return public


def _dispatcher_queries() -> tuple[Any, ...]:
    queries = torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active
    if not all(isinstance(query(), int) for query in queries):
        raise TypeError("a query no longer returns a number")
    return *queries, Tensor._is_zerotensor


# Without these queries Octavo assumes that a mode or a transform is active, and always uses the dispatcher.
in_dispatch_mode, in_functorch_transform, is_zero_tensor = _checked(
    "the dispatcher's state",
    "all ops use the dispatcher and decoder layers run module by module, which takes more host time",
    _dispatcher_queries,
    (lambda: True, lambda: True, lambda _: True),
)


def _bare_apply() -> Callable[[Any], Any]:
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda _, value: value)

    def bare_apply(function: Any) -> Any:
        return super(torch.autograd.Function, function).apply

    if bare_apply(Identity)(7) != 7:
        raise TypeError("it no longer returns the result of forward")
    return bare_apply


# Returns an autograd function's `apply` without the wrapper that inspects each argument for `torch.func`.
direct_apply = _checked(
    "autograd's own apply", "each layer takes more host time", _bare_apply, lambda function: function.apply
)

_EXCLUDED_INSIDE_OPS = ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")


def _autograd_guards() -> list[Any]:
    guard, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    return [functools.partial(guard, getattr(keys, name), False) for name in _EXCLUDED_INSIDE_OPS]


_AUTOGRAD_GUARDS = _checked(
    "the dispatch key guards", "FP8 attention's backward pass starts a thread", _autograd_guards, None
)


def run_with_autograd(work: Callable[[], Result], device: torch.device) -> Result:
    """Run `work` with autograd on, although the dispatcher has turned it off for a registered op's body."""
    if _AUTOGRAD_GUARDS is None:
        # The dispatcher's state belongs to a thread, and so does the current CUDA stream.
        stream: Any = torch.cuda.current_stream(device) if device.type == "cuda" else None
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_stream, initargs=(stream,)) as elsewhere:
            return elsewhere.submit(work).result()
    with contextlib.ExitStack() as stack:
        for guard in (*_AUTOGRAD_GUARDS, torch.enable_grad):
            stack.enter_context(guard())
        return work()


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


def _cuda_handles() -> tuple[Any, ...]:
    if not torch.backends.cuda.is_built():
        return torch.cuda.current_device, _public_stream
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


# The current GPU's index, and the address of a GPU's current stream.
current_device, current_stream = _checked(
    "the raw CUDA handles",
    "each launch takes more host time",
    _cuda_handles,
    (torch.cuda.current_device, _public_stream),
)


def _inductor_allocators() -> dict[str, Any]:
    guards: Any = torch._C._dynamo.guards
    if guards._empty_strided_cpu((2, 3), (3, 1), torch.int8).shape != (2, 3):
        raise TypeError("it takes other arguments")
    return {"cpu": guards._empty_strided_cpu, "cuda": guards._empty_strided_cuda}


# `torch.empty` parses its arguments and goes through the dispatcher, which takes three times as long as the
# allocation. Inductor's generated code calls these functions instead.
_EMPTY_STRIDED = _checked(
    "Inductor's allocator", "each launch takes more host time", _inductor_allocators, {}
)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Return a function that allocates an uninitialised, contiguous tensor."""
    public = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if (empty_strided := _EMPTY_STRIDED.get(device.type)) is None:
        return public
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    direct = functools.partial(empty_strided, tuple(shape), tuple(strides), dtype)
    if device.type == "cpu":
        return direct
    index = device.index
    return lambda: direct() if current_device() == index else public()


def _autograd_queries() -> tuple[Any, ...]:
    task_id, next_number = torch._C._current_graph_task_id, torch.autograd._get_sequence_nr
    top_hooks, running_node = (
        torch._C._autograd._top_saved_tensors_default_hooks,
        torch._C._current_autograd_node,
    )
    hook_class = importlib.import_module("torch.utils.checkpoint")._recomputation_hook.__qualname__
    top_hooks(True)
    if not isinstance(task_id() + next_number(), int) or not hasattr(
        torch.autograd.graph.Node, "_sequence_nr"
    ):
        raise TypeError("graph tasks or nodes are no longer numbered")

    def recomputing_for() -> int | None:
        hooks = top_hooks(True)
        if hooks is None or not getattr(hooks[0], "__qualname__", "").startswith(hook_class):
            return None
        return running_node()._sequence_nr()

    return task_id, next_number, recomputing_for


# `graph_task_id()` is -1 outside a backward pass. `next_node_number()` is the sequence number that the next
# autograd node gets. `recomputing_for()` is the number of the node for which a non-reentrant checkpoint is
# recomputing, or None. Without these queries `next_node_number` is None, and callers must do without it.
graph_task_id, next_node_number, recomputing_for = _checked(
    "the autograd engine's state",
    "decoder layers run module by module and FSDP's 8-bit all-gather reduces its amaxes more often",
    _autograd_queries,
    (lambda: -1, None, lambda: None),
)

# A context manager that hides its block from the active `TorchDispatchMode`s.
without_dispatch_modes = _checked(
    "the switch for dispatch modes",
    "an active mode also sees the test inputs that `convert` gives to modules",
    lambda: torch.utils._python_dispatch._disable_current_modes,
    contextlib.nullcontext,
)

# These read and set the order in which PyTorch tries its attention back ends. The public `sdpa_kernel` does
# so only for a block, and enables or disables back ends too. They are not tried here, which would start CUDA.
sdpa_order, set_sdpa_order = _checked(
    "the order of attention back ends",
    "PyTorch chooses the attention back end, whatever a tuning plan says",
    lambda: (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    (list, lambda order: None),
)

# Returns a true value while this thread compiles. On torch 2.11 the public `is_compiling` is false in the
# compiler's own code, such as a back end.
compile_context = _checked(
    "Dynamo's compile context",
    "a compilation may fail if the last converted model is garbage-collected during it",
    lambda: torch._guards.CompileContext.try_get,
    lambda: None,
)
