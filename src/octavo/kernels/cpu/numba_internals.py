"""Every use of Numba's private cache API.

Numba's public cache knows a function by its source file, but all of Octavo's kernels share one entry point,
and a damaged file would crash the process. So compiled code goes into Octavo's own checksummed cache. If this
version of Numba does not allow that, Octavo warns and compiles the kernels again in each process.
"""

import contextlib
import hashlib
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite
import numba

from octavo.core.errors import warn_private_api
from octavo.kernels.runtime.cache import read_entry, source_digest, write_entry

CACHE_VERSION = 1
_cache_works = True


@contextlib.contextmanager
def _private_api() -> Iterator[None]:
    """Turn the errors of a changed API into one warning, after which the disk cache is not used."""
    global _cache_works
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        consequence = "the CPU kernels are compiled again in each process, which takes some seconds"
        warn_private_api("Numba", numba.__version__, "the kernel cache", consequence, error)
        _cache_works = False


def _core(module: str) -> Any:
    return importlib.import_module(f"numba.core.{module}")


class _CheckedCache:
    """Takes the place of Numba's cache for one function, and keeps its code in one checksummed file."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _entry(self, codegen: Any) -> str:
        versions = sys.version, numba.__version__, llvmlite.__version__
        tools = repr((*versions, codegen.magic_tuple(), source_digest("common", "cpu")))
        return f"numba-v{CACHE_VERSION}/{hashlib.sha256(tools.encode()).hexdigest()[:16]}/{self._name}"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with _private_api():
            if _cache_works and (content := read_entry(self._entry(target_context.codegen()))):
                target_context.refresh()
                return _core("compiler").CompileResult._rebuild(target_context, *pickle.loads(content))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with _private_api():
            if _cache_works:
                write_entry(self._entry(result.codegen), _core("serialize").dumps(result._reduce()))


def with_disk_cache(function: Any, name: str) -> Any:
    """Make a Numba function that is not compiled yet keep its machine code under `name`."""
    with _private_api():
        if _cache_works and isinstance(function._cache, _core("caching").NullCache):
            function._cache = _CheckedCache(name)
    return function


def cached_cfunc(function: Callable[..., Any], signature: Any, name: str) -> Any:
    """Return `numba.cfunc(signature)(function)`, from the disk cache if it is there."""
    compiled = None
    with _private_api():
        if _cache_works:  # `numba.cfunc` would compile before the cache could be attached
            compiled = _core("ccallback").CFunc(function, (signature.args, signature.return_type), {}, {})
    if compiled is None:
        return numba.cfunc(signature)(function)
    with_disk_cache(compiled, name).compile()
    return compiled
