"""Implements `autocast`, inside which `octavo.te`'s layers quantise, and `checkpoint`, which remembers it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from octavo.core import presets
from octavo.core import recipe as core
from octavo.core.errors import UsageError
from octavo.kernels.runtime.backends import is_distributed
from octavo.te.arguments import refuse_unless_default
from octavo.te.recipe import DelayedScaling, Recipe


class Region(NamedTuple):
    """The settings of an `autocast` region."""

    recipe: core.Recipe | None = None  # None is full precision
    fp8_attention: bool = False


# This is a plain global and not thread-local, since autograd recomputes on threads of its own.
_region = Region()
_DEFAULT = DelayedScaling()


def region() -> Region:
    """Return the settings of the innermost `autocast` region."""
    return _region


class _InRegion(contextlib.ContextDecorator):
    """Puts a region in force. One instance may be entered again while it is active."""

    def __init__(self, chosen: Region) -> None:
        self._chosen = chosen
        self._outer: list[Region] = []

    def __enter__(self) -> None:
        global _region
        self._outer.append(_region)
        _region = self._chosen

    def __exit__(self, *_: object) -> None:
        global _region
        _region = self._outer.pop()


class autocast(_InRegion):
    """A context manager or decorator inside which `octavo.te`'s layers run in low precision.

    Regions may be nested. Delayed scales are updated at the optimizer's step, not when the region ends.

    Args:
        enabled: With False, the layers run in full precision.
        calibrating: Ignored, since a cast with no amax history uses the current amax.
        recipe: One of `te.recipe`'s, an `octavo.Recipe` or a preset's name. The default is
            `DelayedScaling()`.
        amax_reduction_group: None, or a process group of all ranks. The recipe's `reduce_amax` decides
            whether amaxes are reduced.
        _graph: Ignored.

    Raises:
        UsageError: If the recipe is invalid, or the group has only some of the ranks.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | core.Recipe | str | None = None,
        amax_reduction_group: object = None,
        _graph: bool = False,
    ) -> None:
        ranks = amax_reduction_group.size() if hasattr(amax_reduction_group, "size") else None
        if amax_reduction_group is not None and not (
            is_distributed() and ranks == torch.distributed.get_world_size()
        ):
            raise UsageError(
                "octavo.te reduces amax over all ranks or none; leave amax_reduction_group at None."
            )
        recipe = _DEFAULT if recipe is None else recipe
        if isinstance(recipe, Recipe):
            chosen = Region(recipe.to_octavo(), recipe.fp8_dpa)
        else:
            chosen = Region(presets.recipe(recipe))
        super().__init__(chosen if enabled else Region())


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | core.Recipe | str | None = None,
    fp8_group: object = None,
    _graph: bool = False,
) -> autocast:
    """Return an `autocast`, from Transformer Engine's older argument names.

    Args:
        enabled, calibrating, _graph: As in `autocast`.
        fp8_recipe: The `recipe` of `autocast`.
        fp8_group: Its `amax_reduction_group`.

    Raises:
        UsageError: As `autocast` does.
    """
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `function` with activation checkpointing. The recomputation runs under the same recipe.

    Args:
        function: The module or function to run.
        *args: Its positional arguments.
        **kwargs: Its keywords, apart from these: `use_reentrant` (True by default), `context_fn`,
            `determinism_check` and `debug` go to `torch.utils.checkpoint`. `distribute_saved_activations`,
            `get_rng_state_tracker` and `tp_group` are refused unless they have their default value.

    Returns:
        What `function` returns.

    Raises:
        UsageError: If an argument is refused.
    """
    for name in ("distribute_saved_activations", "get_rng_state_tracker", "tp_group"):
        if name in kwargs:
            refuse_unless_default("checkpoint", name, kwargs.pop(name))
    options: Any = {
        name: kwargs.pop(name) for name in ("context_fn", "determinism_check", "debug") if name in kwargs
    }
    options["use_reentrant"], chosen = kwargs.pop("use_reentrant", True), _region

    def again(*inputs: Any) -> Any:
        with _InRegion(chosen):
            return function(*inputs[: len(args)], **kwargs)

    # A reentrant checkpoint reaches the weights only if some input has a gradient.
    anchor = [torch.empty(0, requires_grad=True)] if options["use_reentrant"] else []
    return torch.utils.checkpoint.checkpoint(again, *args, *anchor, **options)
