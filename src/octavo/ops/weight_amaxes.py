"""The amaxes of a layer's weights, found in one launch for the casts of both passes."""

import functools
import math

import torch

from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import kernels_of
from octavo.kernels.runtime.registry import Entry, Kernel
from octavo.ops.self_check import check_matrix, require_close


def plan_weight_amaxes(
    backend: str, lengths: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: torch.device
) -> Kernel:
    """Return a function from all the weights to each GEMM's amax workspace, or to None for each.

    `lengths` has, for each GEMM, the number of elements in each of its weights.
    """

    def describe() -> Entry:
        kernels, check = kernels_of(backend, "weight_amaxes"), functools.partial(_check, dtype, device)
        variant = f"{backend}, {registry.dtype_names(dtype)}"
        return Entry("weight amaxes", variant, device, kernels, _left_to_the_casts, check, same_bits=True)

    return registry.lookup((plan_weight_amaxes, backend, dtype, device), describe)(lengths, device)


def _left_to_the_casts(lengths: tuple[tuple[int, ...], ...], device: torch.device) -> Kernel:
    return lambda weights: (None,) * len(lengths)


def _check(dtype: torch.dtype, device: torch.device, kernel: Kernel) -> None:
    groups = [
        [check_matrix(rows, 144, dtype, device) for rows in own] for own in ((40, 130), (64,), (33, 35))
    ]
    groups[0][1][-1, -1], groups[2][0][7, 7] = -30000, math.nan
    lengths = [[weight.numel() for weight in group] for group in groups]
    workspaces = kernel(lengths, device)([weight for group in groups for weight in group])
    actual = torch.stack([workspace[0] for workspace in workspaces]).view(torch.float32)
    expected = torch.stack([torch.cat(group).abs().amax() for group in groups]).float()
    require_close("amaxes", actual, expected, torch.zeros_like(expected))
