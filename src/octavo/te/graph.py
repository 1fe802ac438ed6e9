"""Implements `make_graphed_callables` on PyTorch's function of that name.

PyTorch's takes only tensors, trusts each call to match the capture, and leaves its warm-up's writes in place.
This file adds the other arguments, the checks, and the host's part of the scaling state.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from octavo.core.errors import UsageError, require_flag, require_integer
from octavo.nn.autograd import autocast_dtype
from octavo.nn.layer import RecipeLayer
from octavo.nn.scaling import step_hook
from octavo.ops.weight_cache import drop_weight_casts
from octavo.te.context import autocast, region
from octavo.te.module import GemmModule


def _on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _fuses_wgrad(module: nn.Module) -> bool:
    return isinstance(module, GemmModule) and module.fuse_wgrad_accumulation


def _tensors(leaves: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple([leaf for leaf in leaves if isinstance(leaf, Tensor)])


def _with_tensors(leaves: Sequence[Any], layout: TreeSpec, tensors: Sequence[Tensor]) -> Any:
    """Rebuild a flattened structure, with `tensors` in place of its own."""
    new = iter(tensors)
    return tree_unflatten([next(new) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} with requires_grad={value.requires_grad}"
    return f"{value!r:.60}"


def _fits(given: Any, sample: Any) -> bool:
    if not (isinstance(given, Tensor) and isinstance(sample, Tensor)):
        return given is sample or (type(given) is type(sample) and given == sample)
    loses_gradient = given.requires_grad and not sample.requires_grad and torch.is_grad_enabled()
    return given.shape == sample.shape and given.dtype == sample.dtype and not loses_gradient


class _TensorsOnly(nn.Module):
    """A module's forward pass as PyTorch can capture it: tensors in, tensors out, and no outer region."""

    def __init__(self, module: nn.Module, sample: tuple[Any, ...], chosen: autocast) -> None:
        super().__init__()
        self.module, self.chosen, self.eager = module, chosen, module.forward
        if isinstance(self.eager, _Graphed):
            self.eager = self.eager.captured.eager
        self.leaves, self.layout = tree_flatten(sample)
        self.tensors = [*_tensors(self.leaves), *module.parameters(), *module.buffers()]
        device = next((own.device for own in self.tensors if _on_gpu(own)), torch.device("cpu"))
        dtype = autocast_dtype(device)
        self.amp = functools.partial(torch.autocast, device.type, dtype, dtype is not None, False)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = _with_tensors(self.leaves, self.layout, tensors)
        drop_weight_casts()  # a graph must hold its own casts
        with self.chosen, self.amp():
            leaves, layout = tree_flatten(self.eager(*args, **kwargs))
        # The tensors are left out, since they would keep this pass's autograd nodes alive.
        self.returned = [torch.empty(0) if isinstance(own, Tensor) else own for own in leaves], layout
        return _tensors(leaves)


class _Graphed:
    """Takes the place of a module's `forward`. It replays the graph if the call matches the capture."""

    def __init__(self, captured: _TensorsOnly, recipes: Sequence[Any], ignored: Sequence[str]) -> None:
        self.captured, self.recipes, self.ignored = captured, recipes, ignored
        self.training, self.replays, self.clones_grads = captured.module.training, 0, False
        self.keywords = tree_unflatten(captured.leaves, captured.layout)[1]
        self.signature = inspect.signature(captured.eager).parameters
        modules = list(captured.module.modules())
        with captured.chosen:
            self.layers = {
                layer: layer._scalings
                for layer in modules
                if isinstance(layer, RecipeLayer)
                and (not isinstance(layer, GemmModule) or layer._follow_region())
            }
        self.tables = [(own._parameters, _fuses_wgrad(own)) for own in modules if own._parameters]
        self.addresses: list[tuple[int, int, bool]] | None = None  # None while there is no graph

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module runs eagerly, since the graph reads the original's weights."""
        return functools.partial, (self.captured.eager,)

    def find_addresses(self) -> list[tuple[int, int, bool]]:
        return [
            (
                getattr(own, "codes", own).data_ptr(),
                own.main_grad.data_ptr() if fuses and hasattr(own, "main_grad") else 0,
                own.requires_grad and self.training,
            )
            for table, fuses in self.tables
            for own in table.values()
            if own is not None
        ]

    def follow_weights(self) -> None:
        """Do for the scaling state what the host does in an eager pass."""
        for layer, scalings in self.layers.items():
            replaced = getattr(layer, "_scalings", None) != scalings
            if replaced and not isinstance(layer, GemmModule):
                raise UsageError("A layer was converted or reverted after the capture; graph it again.")
            if replaced:  # an eager pass ran under another recipe, but the graph has these tensors
                layer._attach(*scalings)
            if replaced or step_hook.own_weights_changed(layer):
                step_hook.reset_history(layer)
            for scaling in scalings:
                scaling.ran |= layer.training

    def _checked_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        if (now := (region().recipe, region().fp8_attention)) not in self.recipes:
            raise UsageError(
                f"This module was graphed under {self.recipes[0][0] or 'no recipe'} and is called under "
                f"{now[0] or 'no recipe'}, or with other settings; give te.autocast and "
                "make_graphed_callables the same `enabled` and `recipe`."
            )
        for name, value in kwargs.items():
            if name not in self.keywords and name not in self.ignored:
                default = self.signature[name].default if name in self.signature else None
                if not _fits(value, default):
                    raise UsageError(f"This module was graphed without {name!r}; add it to sample_kwargs.")
        named = {name: kwargs.get(name) for name in self.keywords if name in kwargs or name in self.ignored}
        leaves, layout = tree_flatten((args, named | {name: None for name in self.ignored if name in named}))
        if layout != self.captured.layout:
            raise UsageError(
                "A graphed module takes its arguments as sample_args and sample_kwargs gave them, with the "
                f"keywords {list(self.keywords)}; pass them in that form."
            )
        for given, sample in zip(leaves, self.captured.leaves, strict=True):
            if not _fits(given, sample):
                raise UsageError(
                    f"This module was graphed with {_described(sample)} and is called with "
                    f"{_described(given)}; graph it with samples like the real arguments."
                )
        return _tensors(leaves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.captured.module.training != self.training:
            return self.captured.eager(*args, **kwargs)
        tensors = self._checked_tensors(args, kwargs)
        if self.addresses is not None:
            if self.find_addresses() != self.addresses:
                raise UsageError(
                    "A parameter or its main_grad was moved, replaced, frozen or unfrozen after the capture; "
                    "change them only in place, or graph the module again."
                )
            self.follow_weights()
            self.replays += 1
        outputs = self.captured.forward(*tensors)
        if self.addresses is not None and (node := next((y.grad_fn for y in outputs if y.grad_fn), None)):
            node.register_hook(functools.partial(self._after_backward, self.replays))
        return _with_tensors(*self.captured.returned, outputs)

    def _after_backward(self, replay: int, grads: tuple[Tensor | None, ...], _: object) -> Any:
        if replay != self.replays:
            raise UsageError(
                "A graphed module ran again before the backward pass of an earlier call, whose saved tensors "
                "it overwrote; call backward after each forward pass."
            )
        # Autograd would adopt the graph's own buffer as `.grad`, and the next replay would overwrite it.
        return tree_map_only(Tensor, Tensor.clone, grads) if self.clones_grads else None


@contextlib.contextmanager
def _without_a_trace(graphs: Sequence[_Graphed]) -> Iterator[None]:
    """Undo what warm-up writes. Its gradients are uninitialised memory, so they may be anything."""
    written: list[Tensor] = []
    for graph in graphs:
        for layer in graph.layers:
            layer._follow_weights()
        graph.follow_weights()
        for scaling in (scaling for scalings in graph.layers.values() for scaling in scalings):
            scaling.scales_were_replaced()  # warm-up then runs the guarded casts, which a graph uses
            written += scaling.tensors.values()
        module = graph.captured.module
        written += [own.main_grad for own in module.parameters() if hasattr(own, "main_grad")]
        written += [own for layer in module.modules() if layer.training for own in layer.buffers(False)]
    before = [own.detach().to("cpu", copy=True) for own in written]
    gpus = {own.device for graph in graphs for own in graph.captured.tensors if own.is_cuda}
    try:
        with torch.random.fork_rng(list(gpus)):
            yield
    finally:
        drop_weight_casts()
        for own, values in zip(written, before, strict=True):
            own.data.copy_(values)


def _either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    if value is not None and old_value is not None:
        raise UsageError(f"{old_name} is the older name of {name}; give only one of them.")
    return old_value if value is None else value


def _reset(module: nn.Module) -> None:
    if isinstance(module.forward, _Graphed):
        module.forward = module.forward.captured.eager


def make_graphed_callables(
    modules: nn.Module | tuple[nn.Module, ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: dict[str, Any] | tuple[dict[str, Any], ...] | None = None,
    fp8_enabled: bool | tuple[bool, ...] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Any = None,
    fp8_group: object = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Any = None,
    amax_reduction_group: object = None,
    cache_quantized_params: bool | None = None,
    _order: list[int] | None = None,
    _num_layers_per_chunk: list[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], object] | None = None,
    post_warmup_hook: Callable[[], object] | None = None,
    capture_time_hooks: list[Any] | None = None,
) -> Any:
    """Make modules replay CUDA graphs of their forward and backward passes.

    Call them inside a `te.autocast` of the same recipe, with arguments like the samples; any other call
    raises. A replay overwrites the sample tensors and the last call's outputs. A module runs eagerly in the
    other of training and evaluation mode, after `module.reset()`, and, with a warning, on the CPU.

    Args:
        modules: A module, or a tuple of modules in the order in which they run.
        sample_args: A tuple of its positional arguments, or a tuple of such tuples. Whatever is not a tensor
            is a constant of the graph.
        sample_kwargs: A dict of its keywords, or a tuple of such dicts.
        num_warmup_iters: The passes before the capture, which compile and check the kernels.
        allow_unused_input, pool: As in `torch.cuda.make_graphed_callables`.
        enabled: Whether to quantise, for all modules or as a tuple. The default is False.
        calibrating, recipe, amax_reduction_group: As in `autocast`.
        cache_quantized_params: Lets calls differ in `is_first_microbatch` even with
            `fuse_wgrad_accumulation`, and then they all add to `main_grad`. Every replay casts the weights.
        clone_param_grads_on_return: With False, a gradient is the graph's own buffer until the next replay.
        fp8_enabled, fp8_calibrating, fp8_recipe, fp8_group, fp8_weight_caching: The older names of
            `enabled`, `calibrating`, `recipe`, `amax_reduction_group` and `cache_quantized_params`.
        _order, _num_layers_per_chunk, retain_graph_in_backward, _reuse_graph_input_output_buffers,
            pre_warmup_hook, post_warmup_hook, capture_time_hooks: Refused unless left at their defaults.

    Returns:
        `modules`, each with a new `forward`.

    Raises:
        UsageError: If an argument is refused, or the samples do not fit the modules.
    """
    refused = {
        "_order": _order,
        "_num_layers_per_chunk": _num_layers_per_chunk,
        "retain_graph_in_backward": retain_graph_in_backward,
        "_reuse_graph_input_output_buffers": _reuse_graph_input_output_buffers,
        "pre_warmup_hook": pre_warmup_hook,
        "post_warmup_hook": post_warmup_hook,
        "capture_time_hooks": capture_time_hooks,
    }
    if given := [name for name, value in refused.items() if value]:
        raise UsageError(f"octavo.te's make_graphed_callables does not support {given[0]}; leave it out.")
    require_integer("num_warmup_iters", num_warmup_iters, 1, 1000)
    enabled = _either("enabled", enabled, "fp8_enabled", fp8_enabled) or False
    caches = _either(
        "cache_quantized_params", cache_quantized_params, "fp8_weight_caching", fp8_weight_caching
    )
    settings = (
        bool(_either("calibrating", calibrating, "fp8_calibrating", fp8_calibrating)),
        _either("recipe", recipe, "fp8_recipe", fp8_recipe),
        _either("amax_reduction_group", amax_reduction_group, "fp8_group", fp8_group),
    )
    columns: Any = (modules, sample_args, sample_kwargs)
    group, args, kwargs = columns if isinstance(modules, tuple) else [(own,) for own in columns]
    kwargs = kwargs or (None,) * len(group)
    flags = enabled if isinstance(enabled, tuple) else (enabled,) * len(group)
    if not (
        all(isinstance(own, nn.Module) for own in group)
        and len(set(group)) == len(group) == len(args) == len(kwargs) == len(flags)
        and all(isinstance(own, tuple | list) for own in args)
        and all(isinstance(own, dict | None) for own in kwargs)
    ):
        raise UsageError(
            "make_graphed_callables takes an nn.Module with a tuple of sample_args and a dict of "
            "sample_kwargs, or a tuple of different modules with one of each, and of `enabled`, for each."
        )
    recipes = {}
    for flag in flags:
        require_flag("enabled", flag)
        with autocast(flag, *settings):
            recipes[flag] = region().recipe, region().fp8_attention

    seen: set[int] = set()

    def unshared(sample: Tensor) -> Tensor:
        """A replay copies its inputs into the samples, so two of them must not be the same memory."""
        if sample.data_ptr() in seen:
            return sample.detach().clone().requires_grad_(sample.requires_grad)
        seen.add(sample.data_ptr())
        return sample

    graphs, has_main_grad = [], any(_fuses_wgrad(own) for one in group for own in one.modules())
    # Without weight casts to keep, this keyword only decides whether `main_grad` is overwritten.
    ignored = ("is_first_microbatch",) if caches or not has_main_grad else ()
    for module, positional, keywords, flag in zip(group, args, kwargs, flags, strict=True):
        named = {name: None if name in ignored else value for name, value in (keywords or {}).items()}
        sample = tree_map_only(Tensor, unshared, (tuple(positional), named))
        # A module that is left in full precision may be called in its quantised neighbours' region.
        allowed = [recipes[flag], recipes[any(flags)]]
        graphs.append(_Graphed(_TensorsOnly(module, sample, autocast(flag, *settings)), allowed, ignored))
    if any(_on_gpu(own) for graph in graphs for own in graph.captured.tensors):
        samples = tuple([_tensors(graph.captured.leaves) for graph in graphs])
        if not all(_on_gpu(own) for tensors in samples for own in tensors):
            raise UsageError("A CUDA graph cannot read a new CPU tensor; put every sample tensor on the GPU.")
        # A weight whose gradient goes to `main_grad` looks unused to autograd.
        options = num_warmup_iters, allow_unused_input or has_main_grad, pool
        with _without_a_trace(graphs):
            torch.cuda.make_graphed_callables(tuple([own.captured for own in graphs]), samples, *options)
        for graph in graphs:
            graph.addresses, graph.clones_grads = graph.find_addresses(), clone_param_grads_on_return
    else:
        warnings.warn(
            "These modules are not on a GPU, so they run eagerly, with no CUDA graph.", stacklevel=2
        )
    for module, graph in zip(group, graphs, strict=True):
        vars(module).update(forward=graph, reset=functools.partial(_reset, module))
    return modules
