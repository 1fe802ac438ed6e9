"""Finds the model that `--model` names: a built-in size first, then a folder, then a Hub name."""

import difflib
import os
from pathlib import Path

from octavo.core.errors import UsageError, require_choice
from octavo.serving.hub import looks_like_path
from octavo.training.builtin import BuiltIn
from octavo.training.huggingface import HuggingFace
from octavo.training.model import SIZES
from octavo.training.source import ModelSource


def canonical_name(name: str) -> str:
    """Returns a name that means the same model from any working directory."""
    return str(Path(name).resolve()) if name not in SIZES and _is_folder(name) else name


def find_model(name: str) -> ModelSource:
    """Returns the source of the named model, without loading a weight. Raises UsageError if there is none."""
    if name in SIZES:
        return BuiltIn(SIZES[name])
    if not _is_folder(name):
        if looks_like_path(name):
            raise UsageError(f"--model {name} is not a folder; give the one that holds config.json.")
        # A misspelt size is not worth a trip to the Hub.
        if difflib.get_close_matches(name.lower(), SIZES, cutoff=0.75):
            require_choice("model size", name, SIZES)
    return HuggingFace(name)


def _is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112 - Path.is_dir() raises on a name that is too long
