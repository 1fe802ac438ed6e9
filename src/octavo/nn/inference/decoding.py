"""Runs a packed decoder layer's decoding step on a CPU as a whole, and not module by module.

For a small model, Python takes longer over a token than the GEMMs do. The fused step runs only where it
cannot differ from the modules: for classes that Octavo knows, after a self-check, and while no part is hooked
or replaced.
"""

import sys
import threading
import warnings
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name
from octavo.nn.inference.packed import PackedLinear
from octavo.nn.transformers_internals import defining_module, is_output_hook

STEPS_ATTRIBUTE = "_octavo_steps"
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
_STOCK_PARTS = {
    "input_layernorm": "RMSNorm",
    "post_attention_layernorm": "RMSNorm",
    "q_norm": "RMSNorm",
    "k_norm": "RMSNorm",
    "self_attn": "Attention",
    "mlp": "MLP",
    "act_fn": "SiLUActivation",
}
_STOCK_SOURCES = ("transformers.", "kernels.", "torch.nn.", "octavo.")  # `kernels` wraps, if installed
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has used both
_UNDERSTOOD = {"attention_mask", "position_embeddings", "position_ids", "cache_position", "use_cache"}
_MOST_SAMPLES = 16
_TOLERANCE = 1e-4
_CPU = torch.device("cpu")


def has_decoding_step(module: nn.Module) -> bool:
    """Whether `module` is a decoder layer of a known family whose projections are packed."""
    cls = type(module)
    known = (
        cls.__module__.startswith("transformers.") and cls.__name__.removesuffix("DecoderLayer") in _FAMILIES
    )
    # At any depth, since an adapter that wraps a projection now may be unloaded later.
    return known and sum(isinstance(own, PackedLinear) for own in module.modules()) >= len(_PROJECTIONS)


def _parts(layer: nn.Module) -> dict[str, Any]:
    """Return a layer's children and grandchildren by their own names."""
    parents = [layer, *layer.children()]
    return {name: child for parent in parents for name, child in parent.named_children()}


class DecodingLayer(nn.Module):
    """A mixin that goes before the decoder layer's own class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (cache_name := _decoding_cache(self, args, kwargs)):
            steps = vars(self).setdefault(STEPS_ATTRIBUTE, {})
            step = steps.get(args[0].shape)
            if step is not None and step.is_outdated():
                steps.clear()
                step = None
            if step is None:
                step = steps[args[0].shape] = _Step(self, args[0], cache_name)
            if step.is_ready() and step.lock.acquire(blocking=False):
                try:
                    mask, tables = kwargs.get("attention_mask"), kwargs["position_embeddings"]
                    return step(args[0], tables, mask, kwargs[cache_name])
                finally:
                    step.lock.release()
        return self._by_modules(*args, **kwargs)

    def _by_modules(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        vars(self).pop(STEPS_ATTRIBUTE, None)
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {STEPS_ATTRIBUTE: {}}


def _decoding_cache(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Return the KV cache's keyword, if this call is just one new token for each of a few samples."""
    if torch.is_grad_enabled() or layer.training or len(args) != 1 or type(x := args[0]) is not Tensor:
        return None
    if not x.is_cpu or x.dtype is not torch.float32 or x.ndim != 3 or x.shape[1] != 1:
        return None
    others = [key for key, value in kwargs.items() if key not in _UNDERSTOOD and _is_given(value)]
    mask = kwargs.get("attention_mask")
    plain = (
        len(others) == 1
        and others[0] in _CACHE_NAMES
        and type(kwargs[others[0]]).__name__ == "DynamicCache"
        and 0 < len(x) <= _MOST_SAMPLES
        and kwargs.get("position_embeddings") is not None
        and (mask is None or (isinstance(mask, Tensor) and mask.shape[1:3] == (1, 1)))
        and backend_name(_CPU) == "cpu"
        and not (torch.is_autocast_enabled("cpu") or torch.jit.is_tracing())
    )
    return others[0] if plain else None


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _is_patch(function: object) -> bool:
    """Whether a function was written outside transformers, PyTorch and Octavo.

    It looks at the function's globals, which `functools.wraps` does not hide. Other callables are left to the
    self-check.
    """
    home = defining_module(function)
    return bool(home) and not home.startswith(_STOCK_SOURCES)


class _Step:
    """A layer's fused step for one shape of input, and the state of the layer that it was built from."""

    def __init__(self, layer: nn.Module, x: Tensor, cache_name: str) -> None:
        from octavo.kernels.cpu.launch import worker_count  # Numba is slow to import

        self.lock, self._shape, self._worker_count = threading.Lock(), x.shape, worker_count
        self._attention: Any = layer._modules.get("self_attn")
        self._modules = list(layer.modules())[1:]
        classes = type(layer).__mro__
        self._stock: Any = classes[classes.index(DecodingLayer) + 1]
        self._source = vars(sys.modules[self._stock.__module__])
        self._norms = [own for own in self._modules if hasattr(own, "variance_epsilon")]
        self._children = [own._modules for own in (layer, *self._modules)]
        self._tensors = [table for own in self._modules for table in (own._parameters, own._buffers) if table]
        self._hooks = [
            table for own in self._modules for table in (own._forward_pre_hooks, own._forward_hooks)
        ]
        self._hooks += [module_globals._global_forward_pre_hooks, module_globals._global_forward_hooks]
        # While these live, no other tensor can take their addresses.
        self._pinned = [own.detach() for table in self._tensors for own in table.values() if own is not None]
        self._block: Any = None
        if self._is_stock(_parts(layer)) and not self._is_intercepted():
            with torch.inference_mode(False), torch.no_grad():
                self._prepare(layer, cache_name)
        self._state = self._current_state()

    def is_outdated(self) -> bool:
        return self._current_state() != self._state

    def is_ready(self) -> bool:
        return self._block is not None

    def __call__(self, x: Tensor, tables: tuple[Tensor, Tensor], mask: Tensor | None, cache: Any) -> Tensor:
        queries, keys, values = self._block.project(x, *tables)
        keys, values = cache.update(keys, values, self._attention.layer_idx)
        scale = self._attention.scaling
        return self._block.finish(F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale))

    def _current_state(self) -> tuple[Any, ...]:
        return (
            any(self._hooks) and [key for table in self._hooks for key in table],
            [child for table in self._children for child in table.values()],
            self._functions(),
            [(own.training, "forward" in own.__dict__) for own in self._modules],
            [own.variance_epsilon for own in self._norms],
            [own if own is None else own.data_ptr() for table in self._tensors for own in table.values()],
            getattr(getattr(self._attention, "config", None), "_attn_implementation", None),
            registry.epoch(),
            self._worker_count(1 << 20, 1 << 40),
        )

    def _functions(self) -> list[Any]:
        """Return the functions that the fused step replaces."""
        return [
            self._stock.forward,
            *[type(own).forward for own in self._modules],
            self._source.get("apply_rotary_pos_emb"),
            self._source.get("rotate_half"),
            self._source.get("ALL_ATTENTION_FUNCTIONS", {}).get("sdpa"),
        ]

    def _is_intercepted(self) -> bool:
        """Whether a hook or a patch is in the way. A self-check might not show its effect."""
        # transformers' hook on attention collects attention weights, which `sdpa` does not return.
        idle = {key for key, hook in self._attention._forward_hooks.items() if is_output_hook(hook)}
        return any(table.keys() - idle for table in self._hooks) or any(map(_is_patch, self._functions()))

    def _is_stock(self, parts: dict[str, Any]) -> bool:
        if not parts.keys() >= _PROJECTIONS | _STOCK_PARTS.keys() - {"q_norm", "k_norm"}:
            return False
        for name, part in parts.items():
            cls = type(part)
            own_class = cls.__module__.startswith("transformers.") and cls.__bases__ == (nn.Module,)
            stock = own_class and name in _STOCK_PARTS and cls.__name__.endswith(_STOCK_PARTS[name])
            if not (isinstance(part, PackedLinear) if name in _PROJECTIONS else stock):
                return False
            if part.training or "forward" in vars(part):
                return False
        weights = [weight for part in parts.values() for weight in part.parameters(recurse=False)]
        return self._attention.config._attn_implementation == "sdpa" and all(
            type(own) is nn.Parameter and own.is_cpu and own.dtype == torch.float32 and own.is_contiguous()
            for own in weights
        )

    def _prepare(self, layer: Any, cache_name: str) -> None:
        from octavo.kernels.cpu.decoding import BlockStep, Linear, Norm

        parts, batch, head_size = _parts(layer), self._shape[0], self._attention.head_dim
        generator = torch.Generator().manual_seed(0)
        x, cos, sin, past = (
            torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)
            for shape in (self._shape, (batch, 1, head_size), (batch, 1, head_size), (3, head_size))
        )
        options = {"position_embeddings": (cos, sin), cache_name: _SelfCheckCache(past)}
        expected = layer._by_modules(x, **options)  # this also picks the GEMMs' kernels
        layers = {
            name: Linear(part.packed.prepared_for(batch), part._parameters.get("bias"), part.packed.shape[0])
            for name, part in parts.items()
            if name in _PROJECTIONS
        }
        if any(own.call is None for own in layers.values()):
            return
        norms = {
            name: Norm(part.weight, part.variance_epsilon) for name, part in parts.items() if "norm" in name
        }
        self._block = BlockStep(batch, head_size, layers, norms)
        actual = self(x, (cos, sin), None, _SelfCheckCache(past))
        if not (actual - expected).norm() <= _TOLERANCE * (expected - x).norm() + 1e-6 * x.norm():
            self._block = None
            warnings.warn(
                f"In a self-check, {type(layer).__name__} differs from Octavo's decoding step, so it decodes "
                "module by module, which is slower.",
                stacklevel=1,
            )


class _SelfCheckCache:
    """A KV cache with a fixed past, for the self-check."""

    def __init__(self, past: Tensor) -> None:
        self._past = past

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        past = self._past.expand(*keys.shape[:2], -1, -1)
        return torch.cat([past, keys], 2), torch.cat([past.flip(2), values], 2)
