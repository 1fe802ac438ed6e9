"""Records what a probe's result depends on, in the form that is quickest to check before each call."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import nn

from octavo.conversion.fusion.dependencies import HOOKS, PLAIN, Absent, Dependencies, Key, Path

_EVERYWHERE = nn.modules.module
GLOBAL_HOOKS = [f"_global{name}" for name in HOOKS]


class Inputs(NamedTuple):
    """The inputs for which a module's own code was seen to compute the same as the fused op."""

    ranks: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    ending: tuple[tuple[int, int], ...] = ()  # axes, counted from the end, and their sizes


class Guard:
    """An immutable record of a module's state at its last probe. `FusedModule.fusion_for` checks it.

    `weights` names the parameters that the fused op reads. `refusal` says why the probe failed, if it did,
    and `probes` counts the earlier probes. A guard with no `dependencies` always holds, as a probe clone
    needs.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        dependencies: Dependencies | None = None,
        weights: Collection[str] = (),
        inputs: Inputs | None = None,
        refusal: str | None = None,
        probes: int = 0,
    ) -> None:
        self.inputs, self.refusal, self.probes = inputs, refusal, probes
        # FSDP and Accelerate swap weights for every pass, so only their shapes count.
        self.shapes = tuple((name, getattr(_weight(module, name), "shape", None)) for name in weights)
        self.own = tuple(dependencies.own.items()) if dependencies else ()
        self.entries = tuple(dependencies.entries.values()) if dependencies else ()
        self.attributes = tuple(dependencies.attributes.values()) if dependencies else ()
        self.lists = tuple(dependencies.lists) if dependencies else ()
        self.paths = tuple(dependencies.paths.items()) if dependencies else ()
        hooks = dict(dependencies.hooks) if dependencies else {}
        if hooks:  # a child that is never called would miss the global hooks too
            hooks |= {(_EVERYWHERE, name): getattr(_EVERYWHERE, name) for name in GLOBAL_HOOKS}
        self.hooks, self.hook_paths = tuple(hooks.values()), tuple(hooks)

    def holds_by_paths(self, module: nn.Module) -> bool:
        """Check the guard in a way that torch.compile can trace. Each read becomes one of its guards."""
        for path, expected in self.paths:
            value = _follow(module, path)
            if not (value == expected if isinstance(expected, (*PLAIN, tuple, list)) else value is expected):
                return False
        return all(len(_follow(module, path)) == 0 for path in self.hook_paths)

    def __reduce__(self) -> tuple[Any, ...]:
        """Become None in a copy or a pickle, since the guard refers to the original's own dicts."""
        return type(None), ()


def _weight(module: Any, name: str) -> object:
    weight = module._parameters.get(name)
    return vars(module).get(name) if weight is None else weight


def _follow(module: nn.Module, path: Path) -> Any:
    """Return the value at the end of `path`, or `Absent`."""
    value: Any = module if path[0] is None else path[0]
    for step in path[1:]:
        value = value.get(step.key, Absent) if isinstance(step, Key) else getattr(value, step, Absent)
        if value is Absent:
            break
    return value
