"""Transformer Engine's recipe classes. Each is a way to write one of Octavo's presets, with changes."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch

from octavo.core import presets
from octavo.core import recipe as core
from octavo.core.cast import register_amax_algorithm
from octavo.core.errors import UsageError
from octavo.core.recipe import Product
from octavo.te.arguments import refuse_unless_default

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


Fields = dict[str, Any]  # some fields of a `Cast`, with their new values


class _Ranges(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """`HYBRID` is E4M3 forward and E5M2 for gradients."""

    E2M1 = _Ranges(6, 6)
    E4M3 = _Ranges(448, 448)
    E5M2 = _Ranges(57344, 57344)
    HYBRID = _Ranges(448, 57344)


class Recipe:
    """The base of the five. `to_octavo()` gives the recipe that runs."""

    fp8_format: Format
    fp8_dpa: bool
    backward_override: str | None

    def __post_init__(self) -> None:
        self.to_octavo()

    def to_octavo(self) -> core.Recipe:
        settings = tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
        if self.__dict__.get("_cached", (None,))[0] != settings:  # its fields may be set later
            self._cached = (settings, self._checked())
        return self._cached[1]

    def _checked(self) -> core.Recipe:
        owner = type(self).__name__
        for name in ("fp8_mha", "scaling_factor_compute_algo", "row_scaled_activation", "nvfp4_4over6"):
            if hasattr(self, name):
                refuse_unless_default(owner, name, getattr(self, name))
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise UsageError(f"{owner} takes Format.E4M3 or Format.HYBRID, not {self.fp8_format!r}.")
        built = self._build()
        if self.backward_override == "high_precision":
            built = replace(built, grad_input=Product(), grad_weight=Product())
        elif self.backward_override is not None:
            raise UsageError(
                f'octavo.te supports backward_override="high_precision", not {self.backward_override!r}.'
            )
        return replace(built, name=owner)

    def _build(self) -> core.Recipe:
        raise NotImplementedError

    @property
    def _gradients(self) -> Fields:
        return {"format": "e5m2" if self.fp8_format is Format.HYBRID else "e4m3"}


def _changed(base: str | core.Recipe, x: Fields, w: Fields, g: Fields, rotate: bool = False) -> core.Recipe:
    def gemm(old: Any, lhs: Fields, rhs: Fields, rotate: bool = False) -> Product:
        return replace(old, lhs=replace(old.lhs, **lhs), rhs=replace(old.rhs, **rhs), rotate=rotate)

    preset = presets.recipe(base)
    return core.Recipe(
        gemm(preset.forward, x, w), gemm(preset.grad_input, g, w), gemm(preset.grad_weight, g, x, rotate)
    )


@dataclass
class DelayedScaling(Recipe):
    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[torch.Tensor], torch.Tensor] = "max"
    scaling_factor_compute_algo: None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self) -> core.Recipe:
        algorithm = function = self.amax_compute_algo
        if callable(function):  # it is written for a matrix of histories, one to a column
            algorithm = f"te:{getattr(function, '__qualname__', 'function')}:{id(function)}"
            register_amax_algorithm(algorithm, lambda history: function(history[:, None]).reshape(()))
        timing = {"history": self.amax_history_len, "margin": self.margin, "reduce_amax": self.reduce_amax}
        return _changed(presets.recipe("fp8-delayed", algorithm=algorithm, **timing), {}, {}, self._gradients)


@dataclass
class Float8CurrentScaling(Recipe):
    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self) -> core.Recipe:
        scale = {"scale": "pow2" if self.use_power_2_scales else "float32"}
        return _changed("fp8", scale, scale, scale | self._gradients)


@dataclass
class MXFP8BlockScaling(Recipe):
    margin: int = 0  # has no effect on block scales, there or here
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def _build(self) -> core.Recipe:
        weights = {"block": (32, 32)} if self.enable_2d_quantization else {}
        return _changed("mxfp8", {}, weights, self._gradients)


@dataclass
class Float8BlockScaling(Recipe):
    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self) -> core.Recipe:
        dims = (self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim)
        if not set(dims) <= {1, 2}:
            raise UsageError(f"A block's scaling dimension is 1 or 2; got {dims}.")
        scale = "float32" if self.use_f32_scales else "pow2"
        x, w, g = ({"block": (128 if dim == 2 else 1, 128), "scale": scale} for dim in dims)
        return _changed("fp8-block", x, w, g | self._gradients)


@dataclass
class NVFP4BlockScaling(Recipe):
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"  # these two only qualify the one above
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self) -> core.Recipe:
        if (self.fp4_format, self.fp8_format) != (Format.E2M1, Format.E4M3):
            raise UsageError(
                "NVFP4BlockScaling has Format.E2M1 elements and Format.E4M3 scales, and no others."
            )
        weights = {"block": (1, 16)} if self.disable_2d_quantization else {}
        gradients = {"rounding": "nearest"} if self.disable_stochastic_rounding else {}
        return _changed("nvfp4", {}, weights, gradients, rotate=not self.disable_rht)
