"""Implements `autocast`, inside which `octavo.te`'s layers quantise, and `checkpoint`, which remembers it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from octavo.core import presets
from octavo.core import recipe as core
from octavo.core.errors import UsageError
from octavo.te.arguments import refuse_unless_default
from octavo.te.availability import default_recipe_class
from octavo.te.recipe import Recipe


class Region(NamedTuple):
    """The settings of an `autocast` region."""

    recipe: core.Recipe | None = None  # None is full precision
    fp8_attention: bool = False
    amax_group: Any = None  # None is all ranks


# This is a plain global and not thread-local, since autograd recomputes on threads of its own.
_region = Region()


def region() -> Region:
    """Return the settings of the innermost `autocast` region."""
    return _region


@functools.cache
def _default_region(kind: Callable[[], Recipe]) -> Region:
    return Region(kind().to_octavo())


def region_for(recipe: Recipe | core.Recipe | str | None) -> Region:
    if recipe is None:
        return _default_region(default_recipe_class())
    if isinstance(recipe, Recipe):
        return Region(recipe.to_octavo(), recipe.fp8_dpa)
    return Region(presets.recipe(recipe))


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
            `get_default_recipe()`.
        amax_reduction_group: The process group over which delayed amaxes are reduced, if the recipe has
            `reduce_amax`. The default is all ranks.
        _graph: Ignored.

    Raises:
        UsageError: If the recipe is invalid, or the group is not a process group.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | core.Recipe | str | None = None,
        amax_reduction_group: object = None,
        _graph: bool = False,
    ) -> None:
        chosen = region_for(recipe)
        if amax_reduction_group is not None:
            if not isinstance(amax_reduction_group, torch.distributed.ProcessGroup):
                raise UsageError(
                    f"amax_reduction_group must be None or a process group that this rank belongs to, not "
                    f"{amax_reduction_group!r}."
                )
            chosen = chosen._replace(amax_group=amax_reduction_group)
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


def _frozen(state: Any) -> Any:
    return state.clone_state() if isinstance(state, torch.Generator) else state


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `function` with activation checkpointing. The recomputation runs under the same recipe.

    Args:
        function: The module or function to run.
        *args: Its positional arguments.
        **kwargs: Its keywords, apart from these: `use_reentrant` (True by default), `context_fn`,
            `determinism_check` and `debug` go to `torch.utils.checkpoint`. The tracker that
            `get_rng_state_tracker` returns is rewound for the recomputation. `distribute_saved_activations`
            is refused unless it is False, and so `tp_group` is ignored.

    Returns:
        What `function` returns.

    Raises:
        UsageError: If an argument is refused.
    """
    refuse_unless_default(
        "checkpoint", "distribute_saved_activations", kwargs.pop("distribute_saved_activations", False)
    )
    kwargs.pop("tp_group", None)
    tracker = (kwargs.pop("get_rng_state_tracker", None) or (lambda: None))()
    first_states: list[Any] = []
    options: Any = {
        name: kwargs.pop(name) for name in ("context_fn", "determinism_check", "debug") if name in kwargs
    }
    options["use_reentrant"], chosen = kwargs.pop("use_reentrant", True), _region

    def again(*inputs: Any) -> Any:
        with _InRegion(chosen), contextlib.ExitStack() as undo:
            if first_states:
                undo.callback(tracker.set_states, tracker.get_states())  # type: ignore[union-attr]
                tracker.set_states(dict(first_states[0]))  # type: ignore[union-attr]
            elif tracker is not None:
                # Another library's tracker may hold generators, which advance in place.
                states = tracker.get_states().items()
                first_states.append({name: _frozen(state) for name, state in states})
            return function(*inputs[: len(args)], **kwargs)

    # A reentrant checkpoint reaches the weights only if some input has a gradient.
    anchor = [torch.empty(0, requires_grad=True)] if options["use_reentrant"] else []
    return torch.utils.checkpoint.checkpoint(again, *args, *anchor, **options)
