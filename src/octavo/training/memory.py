"""How much memory a run needs, how much there is, and how much it took."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from octavo.core.errors import UsageError
from octavo.insight.cost.job import MOMENT_BYTES
from octavo.training.options import Options
from octavo.training.source import Source

FLOAT_BYTES = 4
_ADVICE = (
    "lower --batch-size (--accumulate keeps the step as large) or --seq-len, or choose a smaller --model"
)

# For each cgroup version: where it is mounted, its limit, its usage, and the prefix of its statistics.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB"


def require_room(source: Source, options: Options, device: torch.device, ranks: int = 1) -> float:
    """Refuse a run that cannot fit, from shapes alone. Returns the host's bytes that are left for data."""
    outline = source.outline()
    weights = FLOAT_BYTES * sum(parameter.numel() for parameter in outline.parameters())
    floats_per_token = _saved_per_token(outline) + 3 * source.vocabulary  # logits, log-softmax, gradient
    if options.fuse:  # at best a byte for each float, and no logits
        floats_per_token = _saved_per_token(outline) // FLOAT_BYTES
    if device.type == "cpu":
        floats_per_token += 3 * source.heads_with_dropout * options.seq_len
    # The weights, their gradients and Adam's two moments, then this rank's part of a batch's activations.
    kept = (2 + 2 * MOMENT_BYTES[options.optimizer_state] / FLOAT_BYTES) * weights
    kept /= ranks if options.parallel == "fsdp" else 1
    needed = kept + FLOAT_BYTES * floats_per_token * math.ceil(options.batch_size / ranks) * options.seq_len
    if device.type == "cuda":
        _require(needed, torch.cuda.mem_get_info(device)[0], f"memory on {device}")
        needed = kept * 3 / 4  # a checkpoint passes through the host
    needed = max(needed, weights)  # each rank builds the whole model there
    needed += 16 * options.accumulate * options.batch_size  # where each of a step's windows starts
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    free = free_host_bytes() / (min(ranks, max(1, int(neighbours))) if neighbours.isdecimal() else 1)
    _require(needed, free, "memory")
    return free - needed


def _saved_per_token(outline: nn.Module) -> int:
    """A transformer keeps about each matrix's input and output for backward."""
    return sum(
        sum(parameter.shape[-2:])
        for name, module in outline.named_modules()
        if not isinstance(module, nn.Embedding) and not name.endswith("lm_head")
        for parameter in module.parameters(recurse=False)
        if parameter.dim() > 1
    )


def _require(needed: float, free: float, what: str) -> None:
    if needed > free:
        raise UsageError(
            f"This run needs about {gibibytes(needed)} of {what} and {gibibytes(free)} is free; {_ADVICE}."
        )


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """The estimate can fall short, and other processes take memory too."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise UsageError(f"The run ran out of memory; {_ADVICE}.") from error
        raise


def free_host_bytes(root: Path = Path("/")) -> float:
    """The least that the machine and every cgroup above this process have left."""
    kibibytes = _number(root / "proc/meminfo", "MemAvailable:")
    return min([_installed_bytes() if kibibytes is None else 1024 * kibibytes, *_cgroup_headrooms(root)])


def _installed_bytes() -> float:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _contents(root / "proc/self/cgroup"), re.M):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        for ancestor in (Path(group), *Path(group).parents):
            folder = root / mount / ancestor
            if (limit := _number(folder / limit_file)) is not None:
                # Cached files count as used, but the kernel drops them on demand.
                cached = (
                    _number(folder / "memory.stat", f"{prefix}{age}_file") for age in ("active", "inactive")
                )
                used = (_number(folder / usage_file) or 0) - sum(size or 0 for size in cached)
                yield max(0, limit - used)


def peak_bytes(device: torch.device) -> int | None:
    """The most that tensors held on a GPU; on a CPU, the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage() would count the peak of the process that started this one.
    if (kibibytes := _number(Path("/proc/self/status"), "VmHWM:")) is not None:
        return 1024 * kibibytes
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _number(file: Path, label: str = "") -> int | None:
    found = re.search(rf"^{label}\s*(\d+)", _contents(file), re.M)
    return int(found[1]) if found else None


def _contents(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
