"""What `octavo.te`'s modules share: their device, their loading, and GEMMs that follow `autocast`."""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.core import presets
from octavo.core.errors import UsageError
from octavo.core.recipe import Recipe
from octavo.kernels.runtime.backends import is_capturing
from octavo.nn.autograd import autocast_dtype, linear, output_dtype
from octavo.nn.fp8_parameter import Fp8WeightLayer, swap_in
from octavo.nn.fused.consumers import Consumer, Consumers, quantises
from octavo.nn.inference.packed import PackedLayer
from octavo.nn.linear import Linear, seed_from_generator
from octavo.nn.norm import Device
from octavo.nn.scaling import step_hook
from octavo.nn.scaling.state import Scaling
from octavo.nn.shards import is_dtensor
from octavo.ops.fp8_weight import Fp8Weight, held_as_fp8, reads_fp8_weights
from octavo.ops.library import are_plain
from octavo.ops.weight_cache import KeptCasts, is_reusing, stop_keeping
from octavo.te.context import region
from octavo.te.distributed import from_rows, tensor_parallel_size, to_columns
from octavo.te.main_grad import into_main_grad
from octavo.te.quantization import Holding, for_held_weights, holding

Initialiser = Callable[[Tensor], object]
DEFAULT_INITIALISER: Initialiser = functools.partial(nn.init.normal_, std=0.023)


def place(device: Device, dtype: torch.dtype | None) -> dict[str, Any]:
    """Return the keywords for new parameters. Without a device, they go to a GPU if there is one.

    A default device that the user has set in PyTorch is respected.
    """
    if device is None and torch.get_default_device().type == "cpu" and torch.cuda.is_available():
        device = "cuda"
    return {"device": device, "dtype": dtype}


def materialise(module: nn.Module) -> None:
    """Give memory to a module's own parameters if they are on the meta device."""
    if (first := next(module.parameters(recurse=False), None)) is not None and first.is_meta:
        device = first.device_mesh.device_type if is_dtensor(first) else place(None, None)["device"]  # type: ignore[attr-defined]
        module.to_empty(device=device or torch.get_default_device(), recurse=False)


def forked(initialiser: Initialiser | None, get_tracker: Any, name: str | None = None) -> Initialiser | None:
    """Make an initialiser draw from a stream of the tracker that `get_tracker` returns, if there is one."""

    def initialise(weight: Tensor) -> None:
        with get_tracker().fork(*[name] * bool(name)):
            (initialiser or DEFAULT_INITIALISER)(weight)

    return initialiser if get_tracker is None else initialise


def in_activation_dtype(x: Tensor) -> Tensor:
    """Return `x` in the dtype of `torch.autocast`, or unchanged outside it."""
    return x if (dtype := autocast_dtype(x.device)) is None else x.to(dtype)


def biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None or not bias.numel() else y + bias.to(y.dtype)


@functools.cache
def _unquantised() -> Scaling:
    return Scaling(Recipe(), 0, torch.device("cpu"))


def _child_name(matrix: str) -> str:
    """Name the child that holds a packed matrix: `fc1` for `fc1_weight`, `linear` for `weight`."""
    return matrix.removesuffix("_weight").replace("weight", "linear")


class Module(nn.Module):
    """A module that can load Transformer Engine's state dicts.

    Their `_extra_state` entries are pickles, so they are dropped unread. So are the empty tensors that stand
    for absent biases.
    """

    tp_group: Any = None
    tp_size = 1
    _marks: Mapping[str, dict[str, Any]] = MappingProxyType(
        {}
    )  # attributes that Megatron reads on parameters

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the module and those inside it their process group, if they were built with only its size."""
        modules = [own for own in self.modules() if isinstance(own, Module)]
        size = tensor_parallel_size(tp_group, 1)
        if others := {own.tp_size for own in modules if isinstance(own, GemmModule)} - {size}:
            raise UsageError(
                f"The layer was built with tp_size={min(others)}, but the group has {size} ranks."
            )
        for own in modules:
            own.tp_group = tp_group

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_parameters()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._mark_parameters()  # `to_empty` makes new ones
        return self

    def _mark_parameters(self) -> None:
        for name, marks in self._marks.items():
            if (own := self._parameters.get(name)) is not None:
                vars(own).update(marks | vars(own))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name, value = key.removeprefix(prefix), state_dict[key]
            unused_bias = name.endswith("bias") and "." not in name and name not in self._parameters
            if name.rpartition(".")[2] == "_extra_state" or (unused_bias and value.numel() == 0):
                del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._mark_parameters()  # with `assign`, they are new


class GemmModule(Module, Fp8WeightLayer):
    """The base of the layers with weights, which take their recipe from the enclosing `autocast`.

    The scaling state belongs to the recipe that the layer last ran under. A pass in full precision keeps it.
    A packed matrix lives in a child layer, and ignores `autocast`.
    """

    sets_own_recipe = True
    fuse_wgrad_accumulation = sequence_parallel = False
    _holding: Holding | None = None
    _kept_casts: KeptCasts | None = None
    _to_hold: frozenset[str] = frozenset()  # matrices that become codes once they have values
    _followed: tuple[Recipe | None, bool] = (
        None,
        False,
    )  # the region's recipe, and whether weights were held

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype | None,
        fuse_wgrad_accumulation: bool,
        tp_group: Any,
        tp_size: int,
        sequence_parallel: bool,
    ) -> None:
        super().__init__()
        self.tp_group, self.tp_size = tp_group, tensor_parallel_size(tp_group, tp_size)
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        self.fuse_wgrad_accumulation, self._holding, self._marks = fuse_wgrad_accumulation, holding(), {}
        self._place: dict[str, Any] = place(device, dtype)
        self._initialisers: dict[str, Initialiser] = {}
        self.weight_names: list[str] = []

    @classmethod
    def _linear_maps(cls, layer: Any) -> dict[str, str]:
        return {name: name for name in layer.weight_names}

    def _add(
        self,
        name: str,
        shape: Sequence[int],
        initialiser: Initialiser | None,
        wanted: bool = True,
        axis: int | None = None,
    ) -> None:
        """Add a parameter. One that is not `wanted` becomes an empty tensor, as in Transformer Engine.

        `axis` is the one along which ranks split it. A parameter that they all hold whole has None.
        """
        if not wanted:
            return setattr(self, name, torch.empty(0, **self._place))
        self.register_parameter(name, nn.Parameter(torch.empty(tuple(shape), **self._place)))
        self._initialisers[name] = initialiser or DEFAULT_INITIALISER
        marks = {"tensor_model_parallel": True, "partition_dim": axis, "partition_stride": 1}
        self._marks = {
            **self._marks,
            name: {"sequence_parallel": self.sequence_parallel} if axis is None else marks,
        }
        return None

    def _finish(self, weight_names: Sequence[str]) -> None:
        """End construction: initialise the parameters, and create the scaling state of the default recipe."""
        self.weight_names = list(weight_names)
        self._to_hold = frozenset(self._matrix_names() if self._holding else ())
        device = self.get_parameter(weight_names[0]).device
        self.reset_parameters(defer_init=device.type == "meta")
        self._seed = seed_from_generator(device)
        self._use(presets.recipe("fp8-delayed"))

    def __getstate__(self) -> dict[str, Any]:
        """Replace the user's weight initialisers with the default one, since lambdas cannot be pickled."""
        picklable = self._initialisers | dict.fromkeys(self._matrix_names(), DEFAULT_INITIALISER)
        return super().__getstate__() | {"_initialisers": picklable}

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._kept_casts = None  # they would keep the old weights' memory
        return super()._apply(*args, **kwargs)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._to_hold -= {name}  # the user's own tensor may be tied to another layer

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialise all parameters again, in place. Those on the meta device first get memory.

        Args:
            defer_init: With True, the parameters stay as they are.
        """
        self._mark_parameters()
        if defer_init:
            return
        materialise(self)
        for name, initialiser in self._initialisers.items():
            own = getattr(self, name)
            values = own.decoded() if isinstance(own, Fp8Weight) else own
            initialiser(values)
            if name in self._to_hold or isinstance(own, Fp8Weight):
                self._hold(own, values.detach())

    def _hold(self, weight: Tensor, values: Tensor) -> None:
        """Make a matrix hold `values` as codes."""
        if self._holding is None or weight.is_meta or is_dtensor(weight):
            return
        first = [values.to("cpu", copy=True)] if self._holding.keeps_initial_values else None
        held = held_as_fp8(values, self._holding.is_tiled)
        if isinstance(weight, Fp8Weight):
            weight.copy_(held)
        else:
            swap_in(weight, held)
        if first is not None:
            vars(weight)["get_high_precision_init_val"] = lambda: next(iter(first), None)
            vars(weight)["clear_high_precision_init_val"] = first.clear

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        before = {name: self._parameters.get(name) for name in self._to_hold}
        super()._load_from_state_dict(state_dict, prefix, *args)
        # `assign` counts as a replacement only if it brings a parameter, which may be another layer's.
        self._to_hold = frozenset(
            name
            for name, own in before.items()
            if (now := self._parameters.get(name)) is own or now is not state_dict.get(prefix + name)
        )
        for name in self._to_hold:
            if type(weight := self._parameters.get(name)) is nn.Parameter:  # it was built on the meta device
                self._hold(weight, weight.data)
                step_hook.accept_weight(self)

    def _matrix_names(self) -> list[str]:
        return [name for name in self._initialisers if "weight" in name and "norm" not in name]

    def _split_matrices(self) -> None:
        """Move each matrix into a child layer that has a copy of its scaling state."""
        scalings = self._current_scalings()
        for index, name in enumerate(self._matrix_names()):
            if (weight := self._parameters.pop(name, None)) is not None:
                child = Linear(weight.shape[1], weight.shape[0], False, "meta").train(self.training)
                child.weight = weight
                child._attach(copy.deepcopy(scalings[min(index, len(scalings) - 1)]))
                self._modules[_child_name(name)] = child

    def _join_matrices(self) -> None:
        """Take back the matrices that are not packed, in the parameters' first order."""
        own: dict[str, Any] = dict(self._parameters)
        for name in self._matrix_names():
            if (child := self._child(name)) is not None and not isinstance(child, PackedLayer):
                own[name] = self._modules.pop(_child_name(name)).weight  # type: ignore[union-attr]
        vars(self)["_parameters"] = {name: own[name] for name in self._initialisers if name in own} | own

    def _has_children(self) -> bool:
        return bool(self._modules) and any(map(self._child, self._matrix_names()))

    def _child(self, matrix: str) -> nn.Module | None:
        return self._modules.get(_child_name(matrix)) if self._modules else None

    def __getattr__(self, name: str) -> Any:
        if "weight" in name and (child := vars(self).get("_modules", {}).get(_child_name(name))) is not None:
            return child.weight
        return super().__getattr__(name)

    def _use(self, recipe: Any) -> None:
        """Switch to `recipe`, with new scaling state."""
        device = getattr(self, self.weight_names[0]).device
        seeds = range(self._seed, self._seed + len(self.weight_names))
        self._attach(*(Scaling(recipe, seed, device) for seed in seeds))

    def _follow_region(self) -> bool:
        """Switch to the enclosing region's recipe, and return whether there is one."""
        recipe, _, amax_group = region()
        if recipe is None:
            return False
        weight = self._parameters.get(self.weight_names[0])
        is_held = isinstance(weight, Fp8Weight)
        if recipe is not self._followed[0] or is_held != self._followed[1]:
            wanted = for_held_weights(recipe, weight.is_tiled) if isinstance(weight, Fp8Weight) else recipe
            if wanted != self.recipe or reads_fp8_weights(wanted) != reads_fp8_weights(self.recipe):
                self._use(wanted)
            if not torch.compiler.is_compiling():
                self._followed = recipe, is_held
                if self._holding and not is_held and not self._modules:
                    warnings.warn(
                        "A layer from quantized_model_init has ordinary weights in its params_dtype. Weights "
                        "that are sharded or replaced cannot be held as codes.",
                        stacklevel=1,
                    )
        if amax_group is not self._scalings[0].amax_group:
            for scaling in self._scalings:
                scaling.amax_group = amax_group
        return True

    def _attach(self, *scalings: Scaling) -> None:
        super()._attach(*scalings)
        self._followed = None, False

    def _start_microbatch(self, is_first: bool | None) -> None:
        """Keep the weights' casts from the first micro-batch for the others. With None, keep nothing."""
        if torch.compiler.is_compiling() or (is_first is None and not is_reusing()):
            return
        given = [self._parameters.get(name) for name in self._matrix_names()]
        weights = [own for own in given if own is not None and are_plain(own)]
        # Kept casts would undo FSDP's sharding, and a CUDA graph must hold the casts that it needs.
        if (
            is_first is None
            or len(weights) < len(given)
            or is_capturing(weights[0].device)
            or getattr(self, "_is_fsdp_managed_module", False)
        ):
            vars(self)["_kept_casts"] = None
            stop_keeping(weights)  # another layer may share them
            return
        if self._kept_casts is None:
            self._kept_casts = KeptCasts()
        if is_first or not all(map(self._kept_casts.keeps, weights)):
            self._kept_casts.clear()
            for weight in weights:
                self._kept_casts.keep(weight)

    def _for_gemm(self, weight: Tensor, scaling: Scaling | None, is_first: bool | None) -> Tensor:
        """Return the weight as the next GEMM under `scaling` must be given it."""
        if self.fuse_wgrad_accumulation and weight.requires_grad and torch.is_grad_enabled():
            return into_main_grad(weight, scaling, bool(is_first))
        if scaling is not None and scaling.wide_grads is not None:
            scaling.wide_grads = None
        return weight

    def _group(self) -> Any:
        if self.tp_group is None:
            raise UsageError(
                f"The layer was built with tp_size={self.tp_size} and no tp_group; call "
                "set_tensor_parallel_group(group) on it first."
            )
        return self.tp_group

    def _to_columns(self, x: Tensor) -> Tensor:
        return to_columns(x, self._group(), self.sequence_parallel)

    def _from_rows(self, y: Tensor, bias: Tensor | None) -> Tensor:
        return biased(from_rows(y, self._group(), self.sequence_parallel), bias)

    def _consumers(self, materialize: bool, index: int | None = None) -> Consumers:
        """Describe the GEMM of weight `index`, or by default all GEMMs, as consumers of a fused op's output.

        `materialize` says that other code needs the output's values too.
        """
        if self._has_children() or not self._follow_region():
            return Consumers()
        maps = [Consumer(self, getattr(self, name), at) for at, name in enumerate(self.weight_names)]
        return Consumers(maps if index is None else [maps[index]], quantises(self), materialize)

    def _gemm(self, x: Tensor, index: int, bias: Tensor | None, is_first: bool | None) -> Tensor:
        """Multiply by weight number `index`, in low precision if a recipe is in force."""
        bias = bias if bias is not None and bias.numel() else None
        if (child := self._child(self.weight_names[index])) is not None:
            return biased(child(x), bias)
        weight = getattr(self, self.weight_names[index])
        if self._follow_region():
            scaling = self._scaling_for(weight, index)
            return linear(x, self._for_gemm(weight, scaling, is_first), bias, scaling, self.training)
        return self._plain_gemm(x, weight, bias, is_first)

    def _plain_gemm(self, x: Tensor, weight: Tensor, bias: Tensor | None, is_first: bool | None) -> Tensor:
        # Octavo's layer can give a float32 gradient, and saves no decoded copy of a held weight.
        if isinstance(weight, Fp8Weight) or (self.fuse_wgrad_accumulation and weight.element_size() < 4):
            scaling = copy.copy(_unquantised())
            return linear(x, self._for_gemm(weight, scaling, is_first), bias, scaling, self.training)
        output_dtype(x, weight)  # raises clearer errors than `F.linear` would
        return F.linear(x, self._for_gemm(weight, None, is_first), bias)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={tuple(getattr(self, name).shape)}" for name in self.weight_names)
