"""Writes files and folders atomically, and opens users' text files. It needs only the standard library."""

import contextlib
import ctypes
import io
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

STAGING_PREFIX = ".octavo-partial-"
_AT_FDCWD, _RENAME_EXCHANGE, _MACOS_RENAME_SWAP = -100, 2, 2


@dataclass
class Draft:
    """A write in progress. Set `target` anew if the final name depends on the contents."""

    path: Path
    target: Path


@contextlib.contextmanager
def atomic_write(
    target: Path,
    staging: Path | None = None,
    *,
    fsync: bool = True,
    check: Callable[[Path], object] | None = None,
) -> Iterator[Draft]:
    """Yields a draft, at whose `path` the caller creates a file or a folder, and then moves that to `target`.

    After an error or a kill, `target` is as it was. A folder replaces the whole of an existing one, so the
    caller must make sure that it holds nothing of the user's.

    Args:
        target: The final path. Its parent must exist.
        staging: The folder for the draft, which is deleted afterwards. With a fixed one, which the caller
            must lock, the next write cleans up after a kill. The default is a new one beside `target`.
        fsync: Whether to flush the draft to the disk first, so that it survives a loss of power too.
        check: Called with `target` just before the move, which it can stop by raising.

    Raises:
        OSError: The draft cannot be written or moved.
    """
    staging = staging or target.parent / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
    draft, previous = Draft(staging / "draft", target), staging / "previous"
    staging.mkdir(exist_ok=True)
    try:
        if previous.exists() and not target.exists():  # a kill fell between _replace_folder's two renames
            previous.rename(target)
        for leftover in (draft.path, previous):
            shutil.rmtree(leftover, ignore_errors=True)
        yield draft
        for file in filter(Path.is_file, (draft.path, *draft.path.rglob("*"))):
            # safetensors makes its files private. Follow the user's umask instead, as the new folder did.
            with contextlib.suppress(OSError):  # some file systems have no modes
                file.chmod(staging.stat().st_mode & 0o666)
            if fsync:
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
        if check:
            check(draft.target)
        if draft.path.is_dir() and draft.target.exists():
            _replace_folder(draft.path, draft.target, previous)
        else:
            draft.path.replace(draft.target)
    finally:
        if not previous.exists() or target.exists():  # otherwise `previous` is the only copy
            shutil.rmtree(staging, ignore_errors=True)


def _replace_folder(draft: Path, target: Path, previous: Path) -> None:
    if _exchange(draft, target):
        return
    target.rename(previous)
    try:
        draft.rename(target)
    except BaseException:
        previous.rename(target)
        raise


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one system call. Returns False where the system or the file system cannot."""
    if sys.platform == "win32":
        return False
    libc, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(libc, "renameat2"):
        return libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(first, second, _MACOS_RENAME_SWAP) == 0


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a user's file or pipe in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    The encoding comes from the call that `json.loads` makes for bytes. It never guesses a legacy encoding,
    as statistical detectors do wrongly for short files, so reading one raises `UnicodeDecodeError`.
    """
    with path.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as text:
        yield text
