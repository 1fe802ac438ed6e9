"""Chooses the speed switches, such as `--fuse`, that the user left to the device's default."""

from dataclasses import replace

import torch

from octavo.core.errors import UsageError
from octavo.kernels.runtime.backends import backend_name
from octavo.training.options import NEEDS_FUSE, WIDER_THAN_BF16, Options


def with_defaults(options: Options, device: torch.device, takes_labels: bool) -> Options:
    """Returns `options` with a value for each switch that is None. A stored run has no such switch."""
    gpu = "cuda" in (device.type, backend_name(device))
    defaults = {
        # BF16 weights need no autocast, which would only widen the norms to float32.
        "autocast": gpu and options.weights == "fp32" and options.recipe not in WIDER_THAN_BF16,
        "fuse": gpu,
        "fuse_loss": gpu or (bool(options.fuse) and takes_labels),
        "merge_projections": gpu,
        # The casts are of whole weights, so under FSDP every rank would hold all of the model.
        "reuse_weight_casts": gpu and options.parallel != "fsdp",
        "prefetch": gpu,
        "defer_metrics": gpu and options.recipe != "fp16",
    }
    unset = {name: value for name, value in defaults.items() if getattr(options, name) is None}
    if options.fp8_attention and unset.get("fuse") is False:
        raise UsageError(NEEDS_FUSE)
    return replace(options, **unset)  # type: ignore[arg-type]
