"""The Triton kernel that updates all of a device's amax histories and delayed scales in one launch.

    history = [amax, *history[:-1]]
    scale = target / max(history), or target / amax

The division is correctly rounded, and a `pow2` scale then loses its mantissa. The work is tiny, so the cost
is the launch; a table of addresses lets one launch serve every layer.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch.utils.weak import WeakIdKeyDictionary

from octavo.core.errors import OctavoError
from octavo.kernels.common.operands import DelayedScales
from octavo.kernels.cuda.elements import INFINITY, Tensor, bits_of, float_of
from octavo.kernels.cuda.launch import launcher
from octavo.kernels.cuda.scales import guarded_ratio
from octavo.kernels.runtime.backends import is_capturing
from octavo.kernels.runtime.registry import Kernel

_CHUNK = tl.constexpr(1024)
_FIELDS = tl.constexpr(8)

# A captured graph goes on reading its table, so each lives as long as the first scales that it names.
_tables = WeakIdKeyDictionary()


@triton.jit
def _floats_at(field: Tensor) -> Tensor:
    return tl.load(field).to(tl.pointer_type(tl.float32))


@triton.jit
def advance_kernel(table: Tensor) -> None:
    """A program updates one delayed cast. `_rows` lists what its row of the table holds."""
    row = table + tl.program_id(0) * _FIELDS
    scale = _floats_at(row)
    forward = _floats_at(row + 1)
    backward = _floats_at(row + 2)
    history = _floats_at(row + 3)
    length, target = tl.load(row + 4), float_of(tl.load(row + 5))
    newest = tl.maximum(tl.load(forward), tl.load(backward))
    if newest > 0:
        largest, chunks = newest, tl.cdiv(length, _CHUNK)
        for done in range(chunks):  # oldest first, so that no entry is overwritten unread
            age = (chunks - 1 - done) * _CHUNK + tl.arange(0, _CHUNK)
            moved = tl.load(history + age - 1, (age > 0) & (age < length), 0.0)
            tl.debug_barrier()
            # The barrier lets every thread load its entry before its neighbour overwrites it.
            tl.store(history + age, tl.where(age == 0, newest, moved), age < length)
            largest = tl.maximum(largest, tl.max(moved))
        ratio = guarded_ratio(target, bits_of(tl.where(tl.load(row + 6) != 0, largest, newest)))
        tl.store(scale, tl.where(tl.load(row + 7) != 0, float_of(bits_of(ratio) & INFINITY), ratio))
        tl.store(forward, 0.0)
        tl.store(backward, 0.0)


def _rows(layer: DelayedScales) -> list[list[int]]:
    """Return a row for each cast: the addresses of its scale, two amaxes and history, and four constants."""
    rows = []
    for index, (slot, history) in enumerate(zip(layer.slots, layer.histories, strict=True)):
        assert slot.cast.delayed is not None
        entries = [
            vector[index].data_ptr() for vector in (layer.scales, layer.forward_amax, layer.backward_amax)
        ]
        (target,) = struct.unpack("i", struct.pack("f", slot.cast.target))
        flags = (slot.cast.delayed.algorithm == "max", slot.cast.scale == "pow2")
        rows.append([*entries, history.data_ptr(), len(history), target, *flags])
    return rows


def advance(layers: Sequence[DelayedScales]) -> None:
    device = layers[0].scales.device
    tables = _tables.setdefault(layers[0].scales, {})
    key = tuple([(id(layer.slots), *[tensor.data_ptr() for tensor in layer.tensors]) for layer in layers])
    if key not in tables:
        if is_capturing(device):
            raise OctavoError(
                "These layers' scales have not advanced yet; run one whole step before the capture."
            )
        tables[key] = torch.tensor(
            [row for layer in layers for row in _rows(layer)], dtype=torch.int64, device=device
        )
    launcher(advance_kernel, device, num_warps=4)(len(tables[key]), tables[key])


def kernels() -> dict[str, Kernel]:
    return {"triton": advance}
