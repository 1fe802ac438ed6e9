"""A trainable weight that is held only as E4M3 codes and scales.

The scales are powers of two, and the least under which nothing clips. So the values fit BF16 exactly, and
they determine the codes: a weight that is saved as plain values and loaded again has the same bits.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.core.cast import Cast
from octavo.core.errors import UsageError
from octavo.core.presets import ROW
from octavo.core.recipe import Recipe
from octavo.kernels.common.adamw_matrix import LEAST_SCALE, TILE
from octavo.kernels.common.operands import Quantized, ceil_div, round_up, rows_of
from octavo.kernels.reference.adamw_matrix import spread
from octavo.kernels.runtime.backends import backend_name
from octavo.ops.process_hooks import Listener, before_step
from octavo.ops.quantize import dequantize_matrix, quantize

BY_ROW, BY_TILE = Cast("e4m3", ROW, "pow2"), Cast("e4m3", (TILE, TILE), "pow2")
RECIPE_SUFFIX = "+fp8-weights"
_STRIP_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}
_ONLY_ADAMW = (
    "A weight that is held as FP8 would round small changes away, so only octavo.optim.AdamW can make them; "
    "use that optimizer or load_state_dict, or call octavo.revert first on the model or on its averaged "
    "copy. With octavo.te, use FusedAdam or the weight's quantize_, or build the layers outside "
    "quantized_model_init."
)
_aten = torch.ops.aten
# These replace every value, so rounding loses no small change.
_INITIALISERS = (_aten.fill_.Scalar, _aten.zero_.default, _aten.normal_.default, _aten.uniform_.default)
_guard: weakref.ref[Listener] | None = None


class _Readable(Tensor):
    """Answers from decoded values the calls that read a tensor's memory and so bypass dispatch."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def decoded(self) -> Tensor:
        raise NotImplementedError

    def tolist(self) -> list[Any]:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.decoded().numpy(force=force)
        values.flags.writeable = False  # a write would not reach the weight
        return values


class Fp8Weight(_Readable):
    """A matrix with the shape and type of the weight that it replaced, and so with its kind of gradient.

    Converted layers and Octavo's AdamW work on `codes` and `scales`. Any other op reads the decoded values.
    """

    codes: Tensor  # uint8 [out, in]
    scales: Tensor  # float32, [out, 1] or one for each tile
    is_tiled: bool
    _guard: Listener
    last_copy: tuple[Tensor, int] | None = (
        None  # shares the version of `state_dict`'s copy, and its first value
    )

    @staticmethod
    def __new__(cls: Any, codes: Tensor, scales: Tensor, is_tiled: bool, dtype: torch.dtype) -> "Fp8Weight":
        weight = Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)
        weight.codes, weight.scales, weight.is_tiled, weight._guard = codes, scales, is_tiled, _shared_guard()
        return weight

    @property
    def matrix(self) -> Quantized:
        if self.last_copy is not None and self.last_copy[0]._version != self.last_copy[1]:
            self.last_copy = None
            warnings.warn(
                "A tensor of state_dict() was changed in place, but it only copies a weight that is held "
                "as FP8, which stays as it was; pass the changed tensors to load_state_dict.",
                stacklevel=2,
            )
        cast = BY_TILE if self.is_tiled else BY_ROW
        return Quantized(self.codes, self.scales, None, cast, tuple(self.codes.shape), 1)

    def decoded(self, device: torch.device | None = None) -> Tensor:
        """Return the values as a plain tensor. Only a strip of them exists in float32 at a time."""
        if type(self.codes) is not Tensor or self.is_meta:  # a compiler is tracing, or only shapes exist
            scales = spread(self.scales, *self.codes.shape, self.is_tiled)  # type: ignore[call-arg]
            return self.codes.view(torch.float8_e4m3fn).to(self.dtype) * scales.to(self.dtype)
        values, backend = (
            self.codes.new_empty(self.shape, dtype=self.dtype, device=device),
            backend_name(self.device),
        )
        for rows in _strips(self.codes):
            values[rows] = dequantize_matrix(backend, rows_of(self.matrix, rows.start, rows.stop))
        return values

    def watched_copy(self) -> Tensor:
        """Return the values on the CPU, since a GPU may have no room. A write to them warns later."""
        with torch.inference_mode(False):
            values = self.decoded(torch.device("cpu"))
            watcher = values.detach()
            watcher.data = values.new_empty(0)
        self.last_copy = watcher, watcher._version
        return values

    def round_from(self, source: Tensor) -> None:
        """Round `source`, which may be on another device, to the nearest codes."""
        if isinstance(source, Fp8Weight) and (source.shape, source.is_tiled) == (self.shape, self.is_tiled):
            self.codes.copy_(source.codes)
            self.scales.copy_(source.scales)
            return
        values = source.decoded() if isinstance(source, Fp8Weight) else source.detach().expand(self.shape)
        for rows in () if self.is_meta else _strips(self.codes):
            strip = rows_of(self.matrix, rows.start, rows.stop)
            # An amax that rounds down may fit a smaller scale, which the second cast finds.
            rounded = quantize(values[rows].to(self.device, torch.float32), strip.cast).dequantize()
            codes, scales, _ = quantize(rounded, strip.cast).parts
            assert scales is not None
            assert strip.scales is not None
            strip.codes.copy_(codes)
            # A cast gives zeros the scale 1, on whose grid their first updates would be lost.
            strip.scales.copy_(
                torch.where(_all_zero(codes, self.is_tiled) & (scales == 1), LEAST_SCALE, scales)
            )

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        """Return the values, with a gradient, as Transformer Engine's method of this name does."""
        return self.to(dtype or self.dtype, copy=True)

    def quantize_(self, tensor: Tensor) -> "Fp8Weight":
        """Round `tensor` into the weight, however small the change. The name is Transformer Engine's."""
        self.round_from(tensor)
        torch.autograd.graph.increment_version(self)
        return self

    def _would_round_away(self, source: Tensor) -> bool:
        """Whether rounding would lose much of the change to `source`, as it would of a step or an average."""
        if isinstance(source, Fp8Weight) or self.is_meta or type(self.codes) is not Tensor:
            return False
        lost = changed = self.scales.new_zeros(())
        for rows in _strips(self.codes):
            strip = rows_of(self.matrix, rows.start, rows.stop)
            new = source.detach().expand(self.shape)[rows].to(self.device, torch.float32)
            lost = lost + (new - quantize(new, strip.cast).dequantize()).square().sum()
            changed = changed + (new - dequantize_matrix(backend_name(self.device), strip)).square().sum()
        return bool(4 * lost > changed)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        own = args[0]
        if isinstance(own, cls):
            if op in (_aten.detach.default, _aten.alias.default):
                return cls(own.codes, own.scales, own.is_tiled, own.dtype)
            if op is _aten.copy_.default:
                if own._would_round_away(args[1]):
                    raise UsageError(_ONLY_ADAMW)
                own.round_from(args[1])
                return own
            if op in _INITIALISERS:
                own.round_from(op(own.decoded(), *args[1:], **kwargs or {}))
                return own
        return _on_values(op, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple[bool, torch.dtype]]:
        return ["codes", "scales"], (self.is_tiled, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], kind: tuple[bool, torch.dtype], *_: object
    ) -> "Fp8Weight":
        return Fp8Weight(parts["codes"], parts["scales"], *kind)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        parts = self.codes, self.scales, self.is_tiled, self.dtype
        return _rebuilt, (*parts, isinstance(self, torch.nn.Parameter), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        _, (codes, scales, *rest) = self.__reduce_ex__(None)
        return memo.setdefault(id(self), _rebuilt(codes.clone(), scales.clone(), *rest))

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        """PyTorch would swap only the wrapper's metadata, and the old codes would stay."""
        if getattr(values, "codes", None) is not self.codes or values.dtype != self.dtype:
            raise UsageError(_ONLY_ADAMW)

    def data_ptr(self) -> int:
        """Raise, so that no kernel reads floats where there are none."""
        raise UsageError(
            "A weight that is held as FP8 has no floats in memory to read; take them from state_dict(), or "
            "call octavo.revert(model) first."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Weight({self.decoded()!r})"


class _DecodedView(_Readable):
    """A view of an `Fp8Weight`'s values. It refuses writes, which would not reach the weight."""

    plain: Tensor

    @staticmethod
    def __new__(cls: Any, plain: Tensor) -> "_DecodedView":
        view = Tensor._make_subclass(cls, plain)
        view.plain = plain
        return view

    def decoded(self) -> Tensor:
        return self.plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(op, args, kwargs or {})


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op on decoded values, unless it would write to them."""
    kinds, parameters = (Fp8Weight, _DecodedView), op._schema.arguments
    given = dict(zip((own.name for own in parameters), args, strict=False)) | kwargs
    written = [given.get(own.name) for own in parameters if own.alias_info and own.alias_info.is_write]
    if any(isinstance(own, kinds) for own in tree_leaves(written)):
        raise UsageError(_ONLY_ADAMW)
    args, kwargs = tree_map_only(kinds, lambda own: own.decoded(), (args, kwargs))
    result = op(*args, **kwargs)
    return tree_map_only(lambda own: type(own) is Tensor, _DecodedView, result) if op.is_view else result


def reads_fp8_weights(recipe: Recipe) -> bool:
    """Whether the recipe's weight casts give just what the held codes are."""
    return recipe.name.endswith(RECIPE_SUFFIX)


def held_as_fp8(values: Tensor, is_tiled: bool, device: torch.device | None = None) -> Fp8Weight:
    """Return a matrix rounded to the nearest codes, on `device` or else on its own."""
    (rows, cols), device = values.shape, device or values.device
    grid = (ceil_div(rows, TILE), ceil_div(cols, TILE)) if is_tiled else (rows, 1)
    with torch.inference_mode(False), torch.no_grad():
        codes = torch.empty((rows, cols), dtype=torch.uint8, device=device)
        weight = Fp8Weight(codes, codes.new_empty(grid, dtype=torch.float32), is_tiled, values.dtype)
        weight.round_from(values)
    return weight


def _rebuilt(
    codes: Tensor, scales: Tensor, is_tiled: bool, dtype: torch.dtype, is_parameter: bool, requires_grad: bool
) -> Tensor:
    """Pickles name this function, so it must stay here."""
    weight = Fp8Weight(codes, scales, is_tiled, dtype)
    return torch.nn.Parameter(weight, requires_grad) if is_parameter else weight.requires_grad_(requires_grad)


def _strips(codes: Tensor) -> list[slice]:
    rows, cols = codes.shape
    height = round_up(max(1, _STRIP_ELEMENTS.get(codes.device.type, 1 << 20) // cols), TILE)
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def _all_zero(codes: Tensor, is_tiled: bool) -> Tensor:
    magnitudes, (rows, cols) = codes & 127, codes.shape
    if not is_tiled:
        return magnitudes.amax(1, keepdim=True) == 0
    tiles = torch.nn.functional.pad(magnitudes, (0, -cols % TILE, 0, -rows % TILE)).unflatten(1, (-1, TILE))
    return tiles.unflatten(0, (-1, TILE)).amax((1, 3)) == 0


def _shared_guard() -> Listener:
    """Return the listener that checks each optimizer step, for as long as any such weight keeps it alive."""
    global _guard
    if (listener := None if _guard is None else _guard()) is None:
        listener = before_step.add(torch.compiler.disable(_refuse_other_optimizers))
        _guard = weakref.ref(listener)
    return listener


def _refuse_other_optimizers(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Raise before the step, which might otherwise change some parameters, or round its update away."""
    if getattr(optimizer, "_updates_fp8_weights", False):
        return
    for group in optimizer.param_groups:
        if any(type(own) is Fp8Weight and own.requires_grad for own in group["params"]):
            raise UsageError(
                f"{type(optimizer).__name__} from {type(optimizer).__module__} cannot update a weight that "
                "is held as FP8; use octavo.optim.AdamW or octavo.te's FusedAdam, or keep ordinary weights."
            )
