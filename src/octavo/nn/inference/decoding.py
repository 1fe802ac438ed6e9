"""Runs a packed decoder layer's decoding step as a whole, and not module by module.

On a GPU, or for a small model, Python takes longer over a token than the GEMMs do. The fused step runs only
where it cannot differ from the modules: for classes that Octavo knows, after a self-check, and while no part
is hooked or replaced.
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
from octavo.kernels.runtime.backends import backend_name, is_capturing
from octavo.nn.inference.packed import PackedLinear
from octavo.nn.inference.packed_weight import forget_with
from octavo.nn.operands import bias_of
from octavo.nn.transformers_internals import defining_module, is_output_hook
from octavo.ops.packed_step import PlannedStep, Projection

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
_DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.bfloat16, torch.float16)}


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


class DecodingSteps(nn.Module):
    """The base of the mixins of decoder layers that can take the step."""

    def _by_modules(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _decoded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Return the layer's output from the step, or None if that cannot serve this call."""
        if not (call := _decoding_call(self, args, kwargs)):
            return None
        x, steps = args[0], vars(self).get(STEPS_ATTRIBUTE) or {}
        step = steps.get(key := (x.shape, x.dtype, x.device, call[1]))
        if step is not None and step.is_outdated():
            steps.clear()
            step = None
        if step is None:
            if is_capturing(x.device):  # a self-check reads its result
                return None
            step = steps[key] = _Step(self, x, *call)
            vars(self)[STEPS_ATTRIBUTE] = steps
        tables = kwargs["position_embeddings"]
        if not (step.takes(*tables) and step.lock.acquire(blocking=False)):
            return None
        try:
            return step(x, tables, kwargs.get("attention_mask"), kwargs[call[0]])
        finally:
            step.lock.release()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        if STEPS_ATTRIBUTE in vars(self):
            vars(self)[STEPS_ATTRIBUTE] = {}
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {STEPS_ATTRIBUTE: {}} if STEPS_ATTRIBUTE in state else state


class DecodingLayer(DecodingSteps):
    """A mixin that goes before the decoder layer's own class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (y := self._decoded(args, kwargs)) is not None:
            return y
        return super().forward(*args, **kwargs)

    def _by_modules(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


def _decoding_call(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
    """Return the KV cache's keyword and the back end, if this call is one new token for a few samples."""
    if torch.is_grad_enabled() or layer.training or len(args) != 1 or type(x := args[0]) is not Tensor:
        return None
    if (
        x.ndim != 3
        or x.shape[1] != 1
        or x.is_meta
        or x.dtype not in _DTYPES.get(backend := backend_name(x.device), ())
    ):
        return None
    others = [key for key, value in kwargs.items() if key not in _UNDERSTOOD and _is_given(value)]
    mask = kwargs.get("attention_mask")
    plain = (
        len(others) == 1
        and others[0] in _CACHE_NAMES
        and type(kwargs[others[0]]).__name__ == "DynamicCache"
        and 0 < x.shape[0] <= _MOST_SAMPLES
        and kwargs.get("position_embeddings") is not None
        and (mask is None or (isinstance(mask, Tensor) and mask.shape[1:3] == (1, 1)))
        and not (torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") or torch.jit.is_tracing())
    )
    return (others[0], backend) if plain else None


def _stock_class(module: nn.Module) -> Any:
    """Return the module's class without the mixins of fusion and decoding."""
    classes = type(module).__mro__
    if isinstance(module, DecodingLayer):
        return classes[classes.index(DecodingSteps) + 1]
    is_fused = "_stock_class" in vars(classes[0])  # and not a subclass of a fused class
    return module._stock_class if is_fused else classes[0]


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

    def __init__(self, layer: nn.Module, x: Tensor, cache_name: str, backend: str) -> None:
        self.lock, self._like, self._backend = threading.Lock(), torch.empty_like(x), backend
        self._worker_count: Any = None
        if backend == "cpu":
            from octavo.kernels.cpu.launch import worker_count  # Numba is slow to import

            self._worker_count = worker_count
        self._attention: Any = layer._modules.get("self_attn")
        self._modules = list(layer.modules())[1:]
        self._stock: Any = _stock_class(layer)
        self._unfused = [_stock_class(own) for own in self._modules if "_fusion" in vars(own)]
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
        codes = [table["codes"] for table in self._tensors if "codes" in table]
        self._watch = forget_with(codes[0], layer, STEPS_ATTRIBUTE) if codes else None  # type: ignore[arg-type]
        self._block: Any = None
        if self._is_stock(_parts(layer)) and not self._is_intercepted():
            with torch.inference_mode(False), torch.no_grad():
                self._prepare(layer, cache_name)
        self._state = self._current_state()

    def is_outdated(self) -> bool:
        return self._current_state() != self._state

    def takes(self, cos: Tensor, sin: Tensor) -> bool:
        """Whether the step passed its self-check, and its kernels can read these tables of RoPE."""
        if self._block is None:
            return False
        return (cos.shape, cos.dtype, cos.device) in self._tables and (sin.shape, sin.dtype, sin.device) == (
            cos.shape,
            cos.dtype,
            cos.device,
        )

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
            self._worker_count and self._worker_count(1 << 20, 1 << 40),
        )

    def _functions(self) -> list[Any]:
        """Return the functions that the fused step replaces."""
        return [
            self._stock.forward,
            *[type(own).forward for own in self._modules],
            *[own.forward for own in self._unfused],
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
            cls = _stock_class(part)
            own_class = cls.__module__.startswith("transformers.") and cls.__bases__ == (nn.Module,)
            stock = own_class and name in _STOCK_PARTS and cls.__name__.endswith(_STOCK_PARTS[name])
            if not (isinstance(part, PackedLinear) if name in _PROJECTIONS else stock):
                return False
            if part.training or "forward" in vars(part) or bias_of(part) is not part._parameters.get("bias"):
                return False
        if getattr(getattr(vars(self._attention).get("_fusion"), "config", None), "fp8", False):
            return False  # it attends in FP8
        weights = [weight for part in parts.values() for weight in part.parameters(recurse=False)]
        kind = nn.Parameter, self._like.device, self._like.dtype, True
        return self._attention.config._attn_implementation == "sdpa" and all(
            (type(own), own.device, own.dtype, own.is_contiguous()) == kind for own in weights
        )

    def _prepare(self, layer: Any, cache_name: str) -> None:
        parts, like, head_size = _parts(layer), self._like, self._attention.head_dim
        generator, table = torch.Generator().manual_seed(0), (len(like), 1, head_size)
        x, cos, sin, past = (
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(like)
            for shape in (like.shape, table, table, (3, head_size))
        )
        options = {"position_embeddings": (cos, sin), cache_name: _SelfCheckCache(past)}
        expected = layer._by_modules(x, **options)  # it also refuses an input that does not fit
        self._tables = [((rows, *table[1:]), like.dtype, like.device) for rows in (1, len(like))]
        self._block = self._built(parts, head_size)
        if self._block is None:
            return
        casts = any(parts[name].packed.recipe.forward.lhs for name in _PROJECTIONS)
        if not _agrees(self(x, (cos, sin), None, _SelfCheckCache(past)), expected, x, casts):
            self._block = None
            warnings.warn(
                f"In a self-check, {type(layer).__name__} differs from Octavo's decoding step, so it decodes "
                "module by module, which is slower.",
                stacklevel=1,
            )

    def _built(self, parts: dict[str, Any], head_size: int) -> Any:
        """Return the back end's step, or None if some GEMM does not read the codes."""
        like, layers = self._like, {}
        for name in _PROJECTIONS:
            weight, bias = parts[name].packed, parts[name]._parameters.get("bias")
            gemm = weight.prepared_for(like.new_zeros((len(like), weight.shape[1])), bias)
            if gemm is None or (self._backend == "cpu" and gemm.rounding is not None):
                return None
            layers[name] = Projection(gemm, bias, weight.shape[0])
        norms = {name: (part.weight, part.variance_epsilon) for name, part in parts.items() if "norm" in name}
        if self._backend == "cuda":
            return PlannedStep(like, head_size, layers, norms)
        from octavo.kernels.cpu.decoding import BlockStep, Linear, Norm

        linears = {name: Linear(own.gemm.call, *own[1:]) for name, own in layers.items()}
        return BlockStep(len(like), head_size, linears, {name: Norm(*own) for name, own in norms.items()})


def _agrees(actual: Tensor, expected: Tensor, x: Tensor, casts_inputs: bool) -> bool:
    """Whether two outputs for `x` differ only by rounding, which can tip a cast input to the next code."""
    step = torch.finfo(x.dtype).eps
    actual, expected, x = actual.float(), expected.float(), x.float()
    share = 0.2 if casts_inputs else max(1e-4, 6 * step)
    return bool((actual - expected).norm() <= share * (expected - x).norm() + max(1e-6, step) * x.norm())


class _SelfCheckCache:
    """A KV cache with a fixed past, for the self-check."""

    def __init__(self, past: Tensor) -> None:
        self._past = past

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        past = self._past.expand(*keys.shape[:2], -1, -1)
        return torch.cat([past, keys], 2), torch.cat([past.flip(2), values], 2)
