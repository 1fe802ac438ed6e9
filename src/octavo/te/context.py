"""The region in which `octavo.te`'s layers quantise, and checkpointing that remembers it."""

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
    recipe: core.Recipe | None = None  # None is full precision
    fp8_attention: bool = False


# A plain global, as autograd recomputes on threads of its own.
_region = Region()
_DEFAULT = DelayedScaling()


def region() -> Region:
    return _region


class _InRegion(contextlib.ContextDecorator):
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
    """Layers called inside run under `recipe`: one of `te.recipe`'s, or one of Octavo's or its name.

    `calibrating` has nothing to collect, since a cast with no history takes the current amax.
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
    """`autocast`, under its older argument names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch's checkpoint, whose second run is under the first one's recipe."""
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
