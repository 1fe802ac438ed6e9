"""Stands for Transformer Engine's offloading of activations, which Octavo lacks."""

from typing import Any, NoReturn

from octavo.core.errors import UsageError


def get_cpu_offload_context(*args: Any, **kwargs: Any) -> NoReturn:
    """Refuse to offload activations.

    Args:
        *args, **kwargs: Transformer Engine's arguments.

    Raises:
        UsageError: Always.
    """
    raise UsageError(
        "octavo.te does not implement get_cpu_offload_context; use torch.autograd.graph.save_on_cpu, or "
        "te.checkpoint."
    )
