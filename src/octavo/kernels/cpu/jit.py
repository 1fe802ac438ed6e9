"""Compiles kernel bodies with Numba and keeps the machine code on disk."""

import hashlib
import pickle
import sys
import types as python_types
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from numba.core import caching, ccallback, compiler, serialize, types
from numba.extending import intrinsic

from octavo.kernels.cpu.simd import BUILDER, Value
from octavo.kernels.runtime.cache import read_entry, source_digest, write_entry

CACHE_VERSION = 1


class CheckedCache(caching.NullCache):
    """One checksummed file a function, so that damage or a second writer cannot load wrong code."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _entry(self, signature: Any, codegen: Any) -> str:
        tools = (
            sys.version,
            numba.__version__,
            llvmlite.__version__,
            codegen.magic_tuple(),
            source_digest("common", "cpu"),
        )
        return f"numba-v{CACHE_VERSION}/{hashlib.sha256(repr(tools).encode()).hexdigest()[:16]}/{self._name}"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        content = read_entry(self._entry(signature, target_context.codegen()))
        if content is None:
            return None
        target_context.refresh()
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(content))

    def save_overload(self, signature: Any, result: Any) -> None:
        write_entry(self._entry(signature, result.codegen), serialize.dumps(result._reduce()))


def _entry_point(arguments: int, first: int, last: int, worker: int) -> int:
    return body(arguments, first, last, worker)  # type: ignore[name-defined]  # noqa: F821


def compile_function(label: str, identity: object, emit: Callable[..., Value]) -> Any:
    """A C function of four int64s that returns one, with the code that `emit` writes."""
    signature = types.int64(*[types.int64] * 4)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        token = BUILDER.set(builder)
        try:
            return emit(*map(Value, arguments)).raw
        finally:
            BUILDER.reset(token)

    body = intrinsic(lambda context, arguments, first, last, worker: (signature, generate))
    name = f"{label}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    # Each variant needs a symbol of its own, and its own `body`.
    function = python_types.FunctionType(_entry_point.__code__, {"body": body, "__name__": __name__}, name)
    function.__qualname__ = name
    compiled: Any = ccallback.CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    compiled._cache = CheckedCache(name)
    compiled.compile()
    return compiled
