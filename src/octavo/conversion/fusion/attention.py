"""Attention modules keep their forward, and gain one cast for q, k and v, fused rotary and FP8 products."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from octavo.conversion.fusion.module import FusedModule, Unfit, stock_class
from octavo.conversion.fusion.reads import Reads
from octavo.conversion.fusion.rotary import forward_with_fused_rotary, rotary_functions
from octavo.nn import functional
from octavo.nn.attention import Attention

# The layers that read the input, and the names that the output's layer may have.
_SPELLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("c_attn",),
    ("qkv_proj",),
)
OUTPUT_LAYERS = ("o_proj", "out_proj", "c_proj", "o")
_FUSED_ATTENTION_NAMES = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}


class Found(NamedTuple):
    input_name: str
    fp8: bool
    forward: Callable[..., Any] | None = None  # the class's own, with the fused RoPE op

    def __reduce__(self) -> tuple[Any, ...]:
        """A rebuilt function cannot be pickled, and the copy's own probe makes it again."""
        return Found, (self.input_name, self.fp8)


class _Fp8Products(TorchFunctionMode):
    """Answers calls of PyTorch's fused attention with the FP8 op."""

    answered = False

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            self.answered = True
            return functional.scaled_dot_product_attention(*args, **kwargs or {}, fp8=True)
        return function(*args, **kwargs or {})


class AttentionForward(FusedModule):
    kind = "attention"

    @staticmethod
    def examine(module: Any, before: Found) -> tuple[Found, None]:
        names = list(inspect.signature(stock_class(module).forward).parameters)
        if len(names) < 2:
            raise Unfit("its forward takes no input")
        return Found(names[1], before.fp8, forward_with_fused_rotary(stock_class(module))), None

    @staticmethod
    def reads(module: Any) -> Reads:
        reads = Reads(module, stock_class(module), called=module._modules, helpers=False)
        for function in rotary_functions(stock_class(module)).values():
            reads.enter(function)
        return reads

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        name, fp8, _ = self._fusion.found
        x, compiling = args[0] if args else kwargs.get(name), torch.compiler.is_compiling()
        if isinstance(x, Tensor):
            x = self._fusion.shared_input(self, x)
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, {**kwargs, name: x})
        # The compiler fuses the rotation itself.
        fusion = None if compiling else self.fusion_for(x)
        forward = (fusion and fusion.found.forward) or self._stock_class.forward
        if not fp8:
            return forward(self, *args, **kwargs)
        with _Fp8Products() as products:
            result = forward(self, *args, **kwargs)
        if not compiling and not products.answered:
            warnings.warn(
                f"{type(self).__name__} did not call scaled_dot_product_attention, so its products were not "
                'in FP8; use attn_implementation="sdpa".',
                stacklevel=1,
            )
        return result


def projections(module: nn.Module) -> tuple[nn.Module, ...]:
    """The layers that read an attention module's input; none if it is not one."""
    if "attention" not in stock_class(module).__name__.lower() or isinstance(module, Attention):
        return ()
    children = module._modules
    names = next((names for names in _SPELLINGS if all(children.get(name) is not None for name in names)), ())
    return tuple(module.get_submodule(name) for name in names)


def uses_fused_attention(module: nn.Module) -> bool:
    body = inspect.unwrap(stock_class(module).forward)
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None) or "sdpa"
    return implementation == "sdpa" and bool(_FUSED_ATTENTION_NAMES & set(body.__code__.co_names))
