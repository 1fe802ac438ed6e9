"""Reads and sets the order in which PyTorch tries its attention back ends on a GPU.

The order is process-wide. A CPU has one fused back end, and ignores it.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from octavo.kernels.runtime.torch_internals import sdpa_order, set_sdpa_order

# The math back end is left out, since it holds the whole matrix of scores in memory.
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_IS_ENABLED = {
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
}


def enabled_in_order() -> list[str]:
    """Return the back ends that the user has not switched off, in the order that PyTorch tries them."""
    enabled = {backend.value: name for name, backend in BACKENDS.items() if _IS_ENABLED[name]()}
    return [enabled[value] for value in _order() if value in enabled]


def prefer(name: str) -> None:
    """Make PyTorch try this back end first from now on. The others still serve inputs that it refuses."""
    if not _IS_ENABLED[name]():
        warnings.warn(
            f"The plan chose PyTorch's {name} attention, which is switched off, so another back end runs; "
            "enable it in torch.backends.cuda, or tune again.",
            stacklevel=3,
        )
    first = BACKENDS[name].value
    set_sdpa_order([first, *(other for other in _order() if other != first)])


@contextlib.contextmanager
def preferring(name: str | None) -> Iterator[None]:
    """Prefer a back end within a `with` block. None changes nothing."""
    if name is None:
        yield
        return
    before = _order()
    prefer(name)
    try:
        yield
    finally:
        set_sdpa_order(before)


def _order() -> list[int]:
    _settle_order()
    return sdpa_order()


@functools.cache
def _settle_order() -> None:
    """Run attention once, since a process's first call on a GPU may reset the order."""
    if torch.cuda.is_available():
        heads = torch.zeros((1, 1, 8, 8), dtype=torch.float16, device="cuda")
        # If the user has disabled every back end for this input, PyTorch sets the order before it raises.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            F.scaled_dot_product_attention(heads, heads, heads)
