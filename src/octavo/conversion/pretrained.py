"""Overrides the two methods of a transformers model that go wrong once its weights are packed.

Pickles name the classes here, so they keep their names.
"""

import warnings
import weakref
from typing import Any

from torch import nn

from octavo.core.errors import UsageError
from octavo.nn.inference.packed import PackedEmbedding, PackedLayer

_UNREADABLE = (
    "from_pretrained cannot read packed weights from what save_pretrained writes, and would fill those "
    "layers at random; use octavo.export(model, folder)."
)


def _holds(model: nn.Module, kind: type) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


class _Guard:
    """An override of one method on one model.

    It holds the model weakly. A bound method would make a cycle, and keep a deleted model's memory until the
    garbage collector runs.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)


class _SaveWithWarning(_Guard):
    """Replaces `save_pretrained`, and warns that `from_pretrained` cannot read packed weights."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise UsageError(_UNREADABLE)
        only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if not only_adapters and _holds(model, PackedLayer):  # its parts may have been reverted
            warnings.warn(_UNREADABLE, stacklevel=2)
        return type(model).save_pretrained(model, *args, **kwargs)


class _TieUnlessPacked(_Guard):
    """Replaces `tie_weights`, which has nothing to tie when the embedding reads the head's codes."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model: Any = self._model()
        if model is not None and not _holds(model, PackedEmbedding):
            type(model).tie_weights(model, *args, **kwargs)


def guard(model: nn.Module) -> None:
    """Install the overrides on each transformers model in `model` that holds packed layers."""
    for module in model.modules():
        if not (hasattr(type(module), "save_pretrained") and hasattr(type(module), "tie_weights")):
            continue
        if _holds(module, PackedLayer):
            vars(module)["save_pretrained"] = _SaveWithWarning(module)
        if _holds(module, PackedEmbedding):
            vars(module)["tie_weights"] = _TieUnlessPacked(module)


def unguard(model: nn.Module) -> None:
    """Remove the overrides that `guard` installed."""
    for attributes in map(vars, model.modules()):
        for name in ("save_pretrained", "tie_weights"):
            if isinstance(attributes.get(name), _Guard):
                del attributes[name]
