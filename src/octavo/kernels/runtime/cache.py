"""Octavo's disk cache. An entry that is missing, damaged or cannot be written is simply made again."""

import contextlib
import functools
import hashlib
import os
import sys
from pathlib import Path

from octavo.core.files import atomic_write

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("OCTAVO_CACHE"):
        return Path(chosen).expanduser()
    if base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(base) / "octavo"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "octavo"


@functools.cache
def source_digest(*folders: str) -> str:
    """Return a hash of the kernels' source files: all of them, or those in `folders`."""
    package = Path(__file__).parents[2]
    patterns = ["core/*.py", *(f"kernels/{folder}/*.py" for folder in folders or ["*"])]
    sources = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def read_entry(name: str) -> bytes | None:
    try:
        stored = (cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if digest == _digest(name, content) else None


def write_entry(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path = cache_folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, fsync=False) as draft:  # the digest catches a torn file
            draft.path.write_bytes(_digest(name, content) + content)


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
