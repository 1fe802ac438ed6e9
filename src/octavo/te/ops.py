"""Stands for Transformer Engine's fusible operations, which Octavo lacks. Each can be named, but not used."""

from typing import Any

from octavo.core.errors import UsageError


def __getattr__(name: str) -> type:
    if not (name[0].isupper() or name.startswith("register_")):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError(
            f"octavo.te does not implement te.ops.{name}; use te.LayerNormLinear or te.LayerNormMLP, or "
            "build the model from torch.nn and call octavo.convert(model, fuse=True)."
        )

    return type(name, (), {"__new__": refuse})
