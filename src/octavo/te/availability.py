"""Says which recipes the current GPU multiplies natively, and which one is the default for it."""

from collections.abc import Callable

import torch

from octavo.te.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe

Answer = bool | tuple[bool, str]
_ADA, _HOPPER, _BLACKWELL, _GEFORCE_BLACKWELL = (8, 9), (9, 0), (10, 0), (12, 0)


def _capability() -> tuple[int, int] | None:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def _answer(
    what: str, return_reason: bool, least: tuple[int, int], beyond: tuple[int, int] = (99, 0)
) -> Answer:
    """Every recipe runs anywhere. Scripts ask so as to avoid a slow one, and on a CPU none is faster."""
    found, reason = _capability(), ""
    if found is not None and not least <= found < beyond:
        reason = f"{what} is not native to a GPU of compute capability {found[0]}.{found[1]}."
    return (not reason, reason) if return_reason else not reason


def is_bf16_available(return_reason: bool = False) -> Answer:
    """Return whether the GPU has BF16 tensor cores (capability 8.0). Without a GPU, return True.

    Args:
        return_reason: Whether to return a pair, with the reason for a False.
    """
    return _answer("BF16", return_reason, (8, 0))


def is_fp8_available(return_reason: bool = False) -> Answer:
    """Return whether the GPU has FP8 tensor cores (capability 8.9). Without a GPU, return True.

    Args:
        return_reason: Whether to return a pair, with the reason for a False.
    """
    return _answer("FP8", return_reason, _ADA)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    """Return whether the GPU suits `Float8BlockScaling` (capability 9.0). Without a GPU, return True.

    Args:
        return_reason: Whether to return a pair, with the reason for a False.
    """
    return _answer("FP8 block scaling", return_reason, _HOPPER)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    """Return whether the GPU suits MXFP8 (capability 10.0, and below 12.0). Without a GPU, return True.

    Args:
        return_reason: Whether to return a pair, with the reason for a False.
    """
    return _answer("MXFP8 training", return_reason, _BLACKWELL, _GEFORCE_BLACKWELL)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    """Return whether the GPU has FP4 tensor cores (capability 10.0). Without a GPU, return True.

    Args:
        return_reason: Whether to return a pair, with the reason for a False.
    """
    return _answer("NVFP4", return_reason, _BLACKWELL)


def default_recipe_class() -> Callable[[], Recipe]:
    found = _capability()
    if found is None or found < _BLACKWELL:
        return DelayedScaling
    return MXFP8BlockScaling if found < _GEFORCE_BLACKWELL else Float8CurrentScaling


def get_default_recipe() -> Recipe:
    """Return the recipe that `autocast` takes if it is given none.

    That is `MXFP8BlockScaling` on a GPU of capability 10.0, `Float8CurrentScaling` from 12.0, and
    `DelayedScaling` on any other device.
    """
    return default_recipe_class()()
