"""Files and classes of Hugging Face models, from a folder or by name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from octavo.core.errors import OctavoError, UsageError, reason
from octavo.serving.hub import quietly

CONFIG = "config.json"
_FILE_ENDINGS = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")


def require_name(name: str) -> None:
    """What can only be a path is not worth a trip to the Hub."""
    is_path = name.startswith((".", "~", "/")) or name.count("/") > 1 or name.endswith(_FILE_ENDINGS)
    if not name or (is_path and not os.path.exists(name)):  # noqa: PTH110 - Path raises on a long name
        raise UsageError(f"There is no file or folder {name!r}; give a path, or a Hugging Face name.")


def fetch(name: str, file: str) -> Path | None:
    """None if the model has no such file."""
    if os.path.isdir(name):  # noqa: PTH112
        return path if (path := Path(name, file)).is_file() else None
    with loading(name) as library:
        found = library.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


@contextmanager
def loading(name: str) -> Iterator[Any]:
    """Gives transformers, keeps it quiet, and turns its errors into one line."""
    try:
        import transformers
    except ImportError as error:
        raise UsageError(f'Reading {name} needs transformers: run pip install ".[hf]" in a clone.') from error
    try:
        with quietly():
            yield transformers
    except (OctavoError, MemoryError):
        raise
    except Exception as error:  # transformers and the libraries under it share no base error
        raise UsageError(
            f"Cannot load {name}: {reason(error)}. Give a Hugging Face model with no code of its own."
        ) from error
