"""Implements `quantized_model_init`, and gathers what Transformer Engine's module of this name has."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from octavo.conversion.fp8_weights import with_fp8_weights
from octavo.core import recipe as core
from octavo.core.errors import UsageError
from octavo.ops.fp8_weight import BY_TILE
from octavo.te.availability import (
    get_default_recipe,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from octavo.te.context import autocast, fp8_autocast, region_for
from octavo.te.recipe import Recipe

__all__ = [
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "get_default_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]

get_default_fp8_recipe = get_default_recipe
check_fp8_support = functools.partial(is_fp8_available, True)
check_fp8_block_scaling_support = functools.partial(is_fp8_block_scaling_available, True)
check_mxfp8_support = functools.partial(is_mxfp8_available, True)
check_nvfp4_support = functools.partial(is_nvfp4_available, True)


class Holding(NamedTuple):
    """How a layer holds its matrices as codes."""

    is_tiled: bool
    keeps_initial_values: bool


_holding: Holding | None = None


def holding() -> Holding | None:
    """Return the settings of the innermost `quantized_model_init`, if it is enabled."""
    return _holding


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | core.Recipe | str | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Make the layers that are built inside a `with` block hold their matrices only as E4M3 codes.

    Such a matrix takes one byte for each weight. Train it with `te.optimizers.FusedAdam`.

    Args:
        enabled: With False, the layers hold ordinary parameters.
        recipe: The recipe that the layers will run under, as in `autocast`. It decides whether a scale serves
            a row or a tile of 128×128.
        preserve_high_precision_init_val: Whether each matrix keeps an unrounded copy on the CPU.
            Its `get_high_precision_init_val()` returns that, and `clear_high_precision_init_val()` drops it.

    Raises:
        UsageError: If the recipe is invalid.
    """
    global _holding
    outer, weights = _holding, region_for(recipe).recipe.forward.rhs  # type: ignore[union-attr]
    is_tiled = weights is not None and weights.block == BY_TILE.block
    _holding = Holding(is_tiled, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        _holding = outer


fp8_model_init = quantized_model_init


def for_held_weights(recipe: core.Recipe, is_tiled: bool) -> core.Recipe:
    """Return the variant of `recipe` whose GEMMs read held codes as they are.

    If it has none, as MXFP8, return `recipe` itself, under which each pass casts the codes' values.
    """
    try:
        direct = with_fp8_weights(recipe)
    except UsageError:
        return recipe
    return direct if (direct.forward.rhs == BY_TILE) == is_tiled else recipe
