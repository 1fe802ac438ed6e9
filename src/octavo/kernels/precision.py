"""A float32 product that neither autocast nor the user's precision switches can change."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

_switch_lock = threading.Lock()


@functools.cache
def has_bf16_instructions() -> bool:
    """oneDNN also accepts BF16 on CPUs that only imitate it, slowly, so ask for the instructions."""
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(
        features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")
    )


def float32_product(a: Tensor, b: Tensor, precision: str = "ieee") -> Tensor:
    """`a @ b`. With `precision="bf16"`, a CPU multiplies in BF16 and adds in float32."""
    result = a.new_empty((a.shape[0], b.shape[1]))
    backends: Any = torch.backends
    switch = (backends.cuda if a.is_cuda else backends.mkldnn).matmul
    # PyTorch has only a process-wide switch, so it is held for this one product.
    with _switch_lock:
        before = switch.fp32_precision
        if precision != ("ieee" if before == "none" else before):
            switch.fp32_precision = precision
            try:
                return torch.mm(a, b, out=result)
            finally:
                switch.fp32_precision = before
    return torch.mm(a, b, out=result)  # autocast leaves `out=` calls alone
