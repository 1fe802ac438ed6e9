"""Counters with which the programs of one launch find out which of them finishes last."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from octavo.kernels.runtime import torch_internals
from octavo.kernels.runtime.backends import is_capturing

_STREAMS, _COUNTERS = 32, 4096
_tables: dict[torch.device, Tensor] = {}
_rows: dict[tuple[torch.device, int], Tensor] = {}


def _new_table(device: torch.device) -> Tensor:
    table = torch.zeros((_STREAMS, _COUNTERS), dtype=torch.int32, device=device)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # once, so that every stream finds its row cleared
    return table


def zeroed_counters(count: int, device: torch.device) -> Tensor:
    """Return int32 zeros that the kernel must leave as zeros, which saves a launch to clear them.

    Kernels on one stream run one after another, so each stream has its own counters. A CUDA graph may be
    replayed on any stream, so a captured launch gets new ones.
    """
    on_gpu = device.type == "cuda"
    if count > _COUNTERS or is_capturing(device):
        return torch.zeros(count, dtype=torch.int32, device=device)
    stream = (device, torch_internals.current_stream(device.index) if on_gpu else 0)
    if stream not in _rows:
        taken = sum(owner == device for owner, _ in _rows)
        if taken == _STREAMS:
            return torch.zeros(count, dtype=torch.int32, device=device)
        if device not in _tables:
            # On a thread of its own, since torch.compile may be lending this one a CUDA graph's memory pool.
            with ThreadPoolExecutor(1) as elsewhere:
                _tables[device] = elsewhere.submit(_new_table, device).result()
        _rows[stream] = _tables[device][taken]
    return _rows[stream]
