"""Serialises results as strict JSON, and saves them."""

import json
import math
import os
from pathlib import Path
from typing import Any

from octavo.core.errors import UsageError
from octavo.core.files import atomic_write


def strict_json(value: Any) -> str:
    """Returns `value` as JSON, with null for each NaN or infinity, which JSON cannot hold."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value), allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def require_folder(folder: Path) -> None:
    """Raises UsageError if `folder` could not be written. It creates nothing, so call it before the work."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"Cannot write in {folder}: {nearest} is no writable folder; choose another.")


def save_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically, creating its folder. Raises UsageError if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as draft:
            draft.path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}; choose another folder.") from error
