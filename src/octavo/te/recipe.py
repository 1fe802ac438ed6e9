"""Transformer Engine's recipe classes. Each translates to one of Octavo's presets, with some changes."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch

from octavo.core import presets
from octavo.core import recipe as core
from octavo.core.cast import register_amax_algorithm
from octavo.core.errors import UsageError, require_flag
from octavo.core.recipe import Product
from octavo.te.arguments import refuse_unless_default

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


Fields = dict[str, Any]  # some fields of a `Cast`, with their new values
# These are keyword-only, since programs pass the fields after them by position.
_GEMM_FIELDS = ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad")


class _Ranges(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """The element formats, each with its largest value in forward and in backward.

    `HYBRID` is E4M3 for activations and weights, and E5M2 for gradients. As an `fp8_format`, only `E4M3` and
    `HYBRID` are accepted.
    """

    E2M1 = _Ranges(6, 6)
    E4M3 = _Ranges(448, 448)
    E5M2 = _Ranges(57344, 57344)
    HYBRID = _Ranges(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """The options of one of a layer's three GEMMs.

    Args:
        use_split_accumulator: With False, FP8 tensor cores may accumulate in reduced precision.
    """

    use_split_accumulator: bool = True


_FAST, _EXACT = MMParams(False), MMParams(True)


class Recipe:
    """The base class of the recipes, which documents the arguments that they share.

    Attributes:
        fp8_format: `Format.E4M3`, or `Format.HYBRID` for gradients in E5M2.
        fp8_dpa: Whether `DotProductAttention` runs in FP8.
        fp8_mha: Refused unless it is False.
        backward_override: None, or how both backward GEMMs run unquantised: on the original operands with
            "high_precision", or on the values that forward rounded them to with "dequantized".
    """

    fp8_format: Format
    fp8_dpa: bool
    backward_override: str | None

    def __post_init__(self) -> None:
        self.to_octavo()

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith(("fp8_quant_", "fp4_quant_")):
            raise UsageError(f"octavo.te does not support setting {name}; use the constructor's arguments.")
        super().__setattr__(name, value)

    @classmethod
    def delayed(cls) -> bool:
        """Whether this is `DelayedScaling`."""
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        """Whether this is `Float8CurrentScaling`."""
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        """Whether this is `DelayedScaling` or `Float8CurrentScaling`."""
        return issubclass(cls, DelayedScaling | Float8CurrentScaling)

    @classmethod
    def float8_block_scaling(cls) -> bool:
        """Whether this is `Float8BlockScaling`."""
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        """Whether this is `MXFP8BlockScaling`."""
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        """Whether this is `NVFP4BlockScaling`."""
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        """Whether this is Transformer Engine's `CustomRecipe`, which Octavo does not have."""
        return False

    def to_octavo(self) -> core.Recipe:
        """Return the `octavo.Recipe` that runs for this recipe's present fields.

        Raises:
            UsageError: If a field is invalid or refused. The constructor checks this too.
        """
        settings = tuple(getattr(self, own.name) for own in fields(self))  # type: ignore[arg-type]
        if (
            self.__dict__.get("_cached", (None,))[0] != settings
        ):  # scripts may change a field after construction
            self._cached = (settings, self._checked())
        return self._cached[1]

    def _checked(self) -> core.Recipe:
        """Check the shared fields, and apply them to the subclass's recipe."""
        owner = type(self).__name__
        for name in ("fp8_mha", "scaling_factor_compute_algo", "row_scaled_activation", "nvfp4_4over6"):
            if hasattr(self, name):
                refuse_unless_default(owner, name, getattr(self, name))
        if self.fp8_format not in (Format.E4M3, Format.HYBRID):
            raise UsageError(f"{owner} takes Format.E4M3 or Format.HYBRID, not {self.fp8_format!r}.")
        if isinstance(self.fp8_dpa, MMParams):
            raise UsageError(f"{owner} takes its fp8_gemm_* arguments, and those after them, by keyword.")
        built = self._build()
        for gemm, name in zip(core.GEMMS, _GEMM_FIELDS, strict=True):
            if (options := getattr(self, name, None)) is not None:
                require_flag(
                    f"{name}.use_split_accumulator", split := getattr(options, "use_split_accumulator", None)
                )
                built = replace(built, **{gemm: replace(getattr(built, gemm), fast_accumulate=not split)})
        if self.backward_override == "high_precision":
            built = replace(built, grad_input=Product(), grad_weight=Product())
        elif self.backward_override == "dequantized":
            built = replace(built, grad_input=Product(requantize=True), grad_weight=Product(requantize=True))
        elif self.backward_override is not None:
            raise UsageError(
                f'backward_override={self.backward_override!r} is unknown; use "high_precision" or '
                '"dequantized".'
            )
        return replace(built, name=owner)

    def _build(self) -> core.Recipe:
        raise NotImplementedError

    @property
    def _gradients(self) -> Fields:
        """The change that `fp8_format` makes to the casts of gradients."""
        return {"format": "e5m2" if self.fp8_format is Format.HYBRID else "e4m3"}


def _changed(base: str | core.Recipe, x: Fields, w: Fields, g: Fields, rotate: bool = False) -> core.Recipe:
    """Return `base` with changes to its casts of activations (`x`), weights (`w`) and gradients (`g`).

    `rotate` puts the Hadamard transform on the weight gradient's GEMM.
    """

    def gemm(old: Any, lhs: Fields, rhs: Fields, rotate: bool = False) -> Product:
        return replace(old, lhs=replace(old.lhs, **lhs), rhs=replace(old.rhs, **rhs), rotate=rotate)

    preset = presets.recipe(base)
    return core.Recipe(
        gemm(preset.forward, x, w), gemm(preset.grad_input, g, w), gemm(preset.grad_weight, g, x, rotate)
    )


@dataclass
class DelayedScaling(Recipe):
    """FP8 with one scale for each tensor, taken from its amax history. It builds on "fp8-delayed".

    Args:
        margin: The headroom of the scales, as a power of two.
        amax_history_len: The number of steps in the amax history.
        amax_compute_algo: "max", "most_recent", or a function of a history of shape [steps, 1] that returns
            its amax.
        scaling_factor_compute_algo: Refused unless it is None.
        reduce_amax: Whether amaxes are reduced over all ranks.
        fp8_format, fp8_dpa, fp8_mha, backward_override: See `Recipe`.

    Raises:
        UsageError: If an argument is invalid or refused.
    """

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
        if callable(function):  # Transformer Engine passes a matrix with one history in each column
            algorithm = f"te:{getattr(function, '__qualname__', 'function')}:{id(function)}"
            register_amax_algorithm(algorithm, lambda history: function(history[:, None]).reshape(()))
        timing = {"history": self.amax_history_len, "margin": self.margin, "reduce_amax": self.reduce_amax}
        return _changed(presets.recipe("fp8-delayed", algorithm=algorithm, **timing), {}, {}, self._gradients)


@dataclass
class Float8CurrentScaling(Recipe):
    """FP8 with one scale for each tensor, taken from its current amax. It builds on "fp8".

    Args:
        use_power_2_scales: Whether scales are rounded to powers of two.
        fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: The `MMParams` of each GEMM. By default only the
            forward one accumulates in reduced precision.
        fp8_format, fp8_dpa, fp8_mha, backward_override: See `Recipe`.

    Raises:
        UsageError: If an argument is invalid or refused.
    """

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams | None = field(default=_FAST, kw_only=True)
    fp8_gemm_dgrad: MMParams | None = field(default=_EXACT, kw_only=True)
    fp8_gemm_wgrad: MMParams | None = field(default=_EXACT, kw_only=True)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self) -> core.Recipe:
        scale = {"scale": "pow2" if self.use_power_2_scales else "float32"}
        return _changed("fp8", scale, scale, scale | self._gradients)


@dataclass
class MXFP8BlockScaling(Recipe):
    """FP8 with a power-of-two scale for each block of 32 values. It builds on "mxfp8".

    Args:
        margin: Ignored, since it does not affect block scales.
        enable_2d_quantization: Whether weights are scaled in tiles of 32×32.
        fp8_format, fp8_dpa, fp8_mha, backward_override: See `Recipe`.

    Raises:
        UsageError: If an argument is invalid or refused.
    """

    margin: int = 0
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
    """FP8 with a scale for each block of 1×128 or 128×128 values. It builds on "fp8-block".

    Args:
        use_f32_scales: Whether scales may be any float32 number, and not only powers of two.
        x_block_scaling_dim: 1 for blocks of 1×128 in activations, or 2 for tiles of 128×128.
        w_block_scaling_dim: The same for weights.
        grad_block_scaling_dim: The same for gradients.
        fp8_gemm_fprop, fp8_gemm_dgrad, fp8_gemm_wgrad: The `MMParams` of each GEMM, which must keep
            `use_split_accumulator`.
        fp8_format, fp8_dpa, fp8_mha, backward_override: See `Recipe`.

    Raises:
        UsageError: If an argument is invalid or refused.
    """

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams | None = field(default=_EXACT, kw_only=True)
    fp8_gemm_dgrad: MMParams | None = field(default=_EXACT, kw_only=True)
    fp8_gemm_wgrad: MMParams | None = field(default=_EXACT, kw_only=True)
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _build(self) -> core.Recipe:
        dims = (self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim)
        if not set(dims) <= {1, 2}:
            raise UsageError(f"A block's scaling dimension is 1 or 2; got {dims}.")
        if not all(getattr(getattr(self, name), "use_split_accumulator", True) for name in _GEMM_FIELDS):
            raise UsageError("Float8BlockScaling needs use_split_accumulator=True in each of its GEMMs.")
        scale = "float32" if self.use_f32_scales else "pow2"
        x, w, g = ({"block": (128 if dim == 2 else 1, 128), "scale": scale} for dim in dims)
        return _changed("fp8-block", x, w, g | self._gradients)


@dataclass
class NVFP4BlockScaling(Recipe):
    """FP4 with an E4M3 scale for each block of 16 values, and a tensor scale. It builds on "nvfp4".

    Args:
        disable_rht: Whether to leave out the random Hadamard transform in the weight gradient's GEMM.
        disable_stochastic_rounding: Whether gradients are rounded to nearest.
        disable_2d_quantization: Whether weights are scaled in blocks of 1×16, and not in tiles of 16×16.
        row_scaled_activation, nvfp4_4over6: Refused unless they have their default value.
        nvfp4_4over6_e4m3_use_256, nvfp4_4over6_err_mode: Ignored, since they only qualify `nvfp4_4over6`.
        fp4_format: Must be `Format.E2M1`.
        fp8_format: The format of the block scales, which must be `Format.E4M3`.
        fp8_dpa, fp8_mha, backward_override: See `Recipe`.

    Raises:
        UsageError: If an argument is invalid or refused.
    """

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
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
