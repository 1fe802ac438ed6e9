"""The kernel registry, which picks a kernel for each call: the default, or the one that autotuning found.

Dispatch is one dictionary lookup. The first call with a new key picks a kernel and runs its self-check
against the reference. Kernels are timed only inside `measuring()`, never in a training step.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from octavo.core.errors import OctavoError
from octavo.kernels.common.precision import autocast_disabled
from octavo.kernels.runtime.backends import is_capturing
from octavo.kernels.runtime.timer import benchmark
from octavo.kernels.runtime.timings import load_seconds, store_seconds

Kernel = Callable[..., Any]
Planner = TypeVar("Planner", bound=Kernel)
_MOST_PLANS = 4096  # of one op; each new token count adds a few
_ROUNDS = 5
_WORTH_A_CHANGE = 0.98  # a candidate must beat the shipped kernel by more than noise


@dataclass(frozen=True)
class Entry:
    """One kind of call, and the candidate kernels that can serve it."""

    op: str
    variant: str  # what the kernels are compiled and checked for
    device: torch.device
    kernels: Mapping[str, Kernel]  # best first, by the shipped rules
    reference: Kernel  # plain PyTorch, for when no kernel is verified
    check: Callable[[Kernel], None]  # raises if the kernel differs from `reference`
    same_bits: bool = False  # whether the choice can change no result
    size: str = "any size"

    @property
    def subject(self) -> str:
        """The op and variant as tuning plans, cached timings and `doctor` store them: a GEMM is "product"."""
        return f"{self.op.replace('GEMM', 'product')}: {self.variant}"

    @property
    def key(self) -> str:
        return f"{self.subject}: {self.size}"


@dataclass(frozen=True)
class Verdict:
    """The outcome of one kernel's self-check. `problem` is None if it passed."""

    op: str
    kernel: str
    problem: str | None


@dataclass(frozen=True)
class Measurement:
    """The seconds that a call takes with each verified kernel, the default first."""

    seconds: dict[str, float]

    @property
    def shipped(self) -> str:
        return next(iter(self.seconds))

    @property
    def best(self) -> str:
        fastest = min(self.seconds, key=self.seconds.__getitem__)
        return (
            fastest if self.seconds[fastest] < _WORTH_A_CHANGE * self.seconds[self.shipped] else self.shipped
        )


_resolved: dict[Hashable, Kernel] = {}
_planners: list[Any] = []
_choices: dict[str, str] = {}
_verdicts: dict[tuple[str, str, torch.device, str], Verdict] = {}
_table: dict[str, Measurement] | None = None
_checking_all = False
_epoch = 0


def lookup(key: Hashable, describe: Callable[[], Entry]) -> Kernel:
    """Return the kernel for a kind of call. `key` must be quick to hash and must determine `describe()`.

    A kernel may have a `plan` method, which works out beforehand whatever follows from the operands' shapes.
    """
    kernel = _resolved.get(key)
    if kernel is None:
        entry = describe()
        if _table is not None and len(entry.kernels) > 1:  # timing needs a call's arguments
            return functools.partial(_run_the_fastest, key, entry)
        kernel = _resolved[key] = _resolve(entry, ())
    return kernel


def run(key: Hashable, describe: Callable[[], Entry], *arguments: Any) -> Any:
    return lookup(key, describe)(*arguments)


def _run_the_fastest(key: Hashable, entry: Entry, *arguments: Any) -> Any:
    if key not in _resolved:
        _resolved[key] = _resolve(entry, arguments)
        _forget_plans()  # so that they are made again, around the kernel itself
    return _resolved[key](*arguments)


def _forget_plans() -> None:
    for cached in _planners:
        cached.cache_clear()


def planner(function: Planner) -> Planner:
    """Cache a function's plans, until a new choice or measurement may change their kernels."""
    cached = functools.lru_cache(maxsize=_MOST_PLANS)(function)
    _planners.append(cached)
    return cast(Planner, cached)


def resolved(key: Hashable) -> Kernel | None:
    """Return the kernel that `lookup` has picked for `key`, if that choice still holds."""
    return _resolved.get(key)


def epoch() -> int:
    """Return a number that changes whenever the kernel of some key may have changed."""
    return _epoch


def _resolve_anew() -> None:
    global _epoch
    _epoch += 1
    _resolved.clear()
    _forget_plans()


def use_choices(choices: Mapping[str, str]) -> None:
    """From now on, serve each key with the named kernel."""
    _choices.update(choices)
    _resolve_anew()


def choices() -> dict[str, str]:
    return dict(_choices)


def verdicts() -> list[Verdict]:
    return list(_verdicts.values())


def reset() -> None:
    """Forget every choice and verdict of this process."""
    _choices.clear()
    _verdicts.clear()
    _resolve_anew()


@contextlib.contextmanager
def measuring() -> Iterator[dict[str, Measurement]]:
    """Inside the block, a call with several verified kernels times them, and then runs the best."""
    global _table
    before, _table = _table, {}
    _resolve_anew()
    try:
        yield _table
    finally:
        _table = before
        _resolve_anew()


@contextlib.contextmanager
def checking_all() -> Iterator[None]:
    """Inside the block, a call checks all its kernels and not only the one that it runs."""
    global _checking_all
    before, _checking_all = _checking_all, True
    _resolve_anew()
    try:
        yield
    finally:
        _checking_all = before


def _resolve(entry: Entry, arguments: tuple[Any, ...]) -> Kernel:
    """Pick the chosen, measured or default kernel, skipping any that fails its self-check."""
    wanted = _choices.get(entry.key)
    if _checking_all or _table is not None:
        verified = [name for name in entry.kernels if _is_verified(entry, name)]
        if _table is not None and len(verified) > 1:
            if entry.key not in _table:
                _table[entry.key] = _measure(entry, verified, arguments)
            wanted = _table[entry.key].best
    if wanted is None and entry.same_bits and len(entry.kernels) > 1:
        seconds = load_seconds(entry.key, entry.device)
        wanted = Measurement(seconds).best if seconds and seconds.keys() <= entry.kernels.keys() else None
    if wanted is not None and wanted not in entry.kernels:
        warnings.warn(
            f"The plan's kernel {wanted!r} does not exist here for {entry.key}; tune again.", stacklevel=1
        )
    for name in sorted(entry.kernels, key=lambda name: name != wanted):
        if _is_verified(entry, name):
            return entry.kernels[name]
    return entry.reference


def _measure(entry: Entry, names: list[str], arguments: tuple[Any, ...]) -> Measurement:
    seconds = load_seconds(entry.key, entry.device)
    if list(seconds) != names:
        candidates = {name: functools.partial(entry.kernels[name], *arguments) for name in names}
        seconds = {
            name: timing.seconds
            for name, timing in benchmark(candidates, entry.device, _ROUNDS, device_time=True).items()
        }
        store_seconds(entry.key, entry.device, seconds)
    return Measurement(seconds)


def _is_verified(entry: Entry, name: str) -> bool:
    if entry.device.type == "meta":
        return True
    subject = (entry.op, entry.variant, entry.device, name)
    if subject not in _verdicts:
        verdict = Verdict(entry.subject, name, _problem(entry, name))
        if verdict.problem:
            warnings.warn(
                f"Octavo refuses the kernel {name!r} for {entry.op}: {entry.variant} on {entry.device}, "
                f"and uses the next one or plain PyTorch: {verdict.problem}",
                stacklevel=1,
            )
        _verdicts[subject] = verdict
    return _verdicts[subject].problem is None


def _problem(entry: Entry, name: str) -> str | None:
    """Run a kernel's self-check, and return what went wrong or None."""
    if is_capturing(entry.device):
        raise OctavoError(
            "A kernel cannot be checked while a CUDA graph is being captured; run one whole step first."
        )
    try:
        with torch.no_grad(), autocast_disabled():
            entry.check(entry.kernels[name])
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about the kernel
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return None


def size_class(*extents: int) -> tuple[int, ...]:
    """Round sizes up to powers of two, as exponents, so that a changing token count needs no new choice."""
    return tuple([(extent - 1).bit_length() for extent in extents])


def size_name(bit_lengths: tuple[int, ...]) -> str:
    return "up to " + "x".join(str(2**bits) for bits in bit_lengths)


def dtype_names(*dtypes: object) -> str:
    return "/".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
