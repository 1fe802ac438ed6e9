"""The casts of FSDP2's low-precision all-gather.

Each rank casts its shard of a weight and sends the codes. The receiver expands them into a gathered weight,
which casts to the same codes again. So a layer needs no second way to get its weight, and each GEMM can still
have the layout that it wants.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.core.cast import Cast
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.reference import fsdp_gather as definition
from octavo.kernels.reference.elements import decode, encode
from octavo.kernels.reference.scales import block_scales, divide
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.backends import backend_name, kernels_of
from octavo.ops.quantize import quantize
from octavo.ops.self_check import check_width


def can_gather_codes(cast: Cast) -> bool:
    """Whether one set of codes serves both passes, and casting the gathered weight reproduces it."""
    return cast.transposable and not cast.stochastic and (cast.block is None or cast.block[0] % 16 == 0)


def piece_amaxes(piece: Tensor, first_row: int, rows: int, cast: Cast) -> Tensor:
    """Return each block's amax within one shard of a matrix of `rows` rows, and zero outside the shard."""
    if cast.block is None:
        amax = torch.stack(torch.aminmax(piece)).abs().amax() if piece.numel() else piece.new_zeros(())
        return amax.view(1, 1)
    size, cols = cast.block[0], piece.shape[1]
    grid = piece.new_zeros(ceil_div(rows, size), ceil_div(cols, size))
    if piece.numel():
        padded = pad(piece.abs(), (0, -cols % size, first_row % size, -(first_row + len(piece)) % size))
        amaxes = padded.view(-1, size, grid.shape[1], size).amax((1, 3))
        grid[first_row // size : first_row // size + len(amaxes)] = amaxes
    return grid


def block_factors(amax: Tensor, known_scale: Tensor | None, cast: Cast) -> Tensor:
    """Return [4, *amax.shape]: each block's multiplier, scale, largest code and amax.

    `known_scale` is a delayed cast's multiplier, and is zero while its history is empty.
    """
    multiplier = torch.ones_like(amax) if cast.scale == "none" else block_scales(amax, cast)[0]
    if cast.delayed and known_scale is not None:
        unusable = known_scale == 0
        if cast.delayed.overflow == "rescale":
            unusable = unusable | (amax * known_scale > cast.element.largest)
        multiplier = torch.where(unusable, multiplier, known_scale)
    void = multiplier.isnan()
    multiplier, unit = (torch.where(void, 0.0, each) for each in (multiplier, divide(1.0, multiplier)))
    largest_code = decode(encode(amax * multiplier, cast.element), cast.element)
    return torch.stack((multiplier, unit, torch.where(amax < math.inf, largest_code, 0.0), amax))


def piece_codes(piece: Tensor, first_row: int, multiplier: Tensor, cast: Cast) -> Tensor:
    """Return the codes of one shard, which starts at `first_row` of the matrix."""
    if cast.block is not None:
        size, (rows, cols) = cast.block[0], piece.shape
        block_rows = torch.arange(first_row, first_row + rows, device=piece.device) // size
        multiplier = multiplier[block_rows].repeat_interleave(size, 1)[:, :cols]
    return quantize((piece * multiplier).float(), Cast(cast.format, scale="none")).codes.view(torch.uint8)


def fill_gathered_weight(out: Tensor, codes: Tensor, blocks: Tensor, cast: Cast) -> None:
    """Expand `codes`, which may have spare rows, into `out`. `blocks` is `block_factors(...)[1:]`."""
    if out.dtype not in (torch.float32, torch.bfloat16):
        wide = torch.empty_like(out, dtype=torch.float32)
        fill_gathered_weight(wide, codes, blocks, cast)
        out.data.copy_(wide)
        return
    device, dtype, width = out.device, out.dtype, check_width(out.shape[1])
    backend = backend_name(device)

    def describe() -> registry.Entry:
        variant = f"{backend}, {str(dtype).removeprefix('torch.')}, aligned to {width - 128}, {cast}"
        kernels = kernels_of(backend, "fsdp_gather")
        check = functools.partial(_check, cast, width, dtype, device)
        return registry.Entry(
            "gathered weight", variant, device, kernels, definition.fill, check, same_bits=True
        )

    key = (fill_gathered_weight, backend, cast, dtype, device, width)
    registry.run(key, describe, out, codes, blocks.contiguous(), cast)


def _check(cast: Cast, cols: int, dtype: torch.dtype, device: torch.device, kernel: registry.Kernel) -> None:
    generator = torch.Generator("cpu").manual_seed(cols)
    weight = torch.randn(131, cols, generator=generator, device="cpu", dtype=torch.float32).to(device, dtype)
    weight[:32, :32] = 0
    factors = block_factors(piece_amaxes(weight, 0, len(weight), cast).float(), None, cast)
    codes = piece_codes(weight, 0, factors[0], cast)
    actual, expected = torch.empty_like(weight), torch.empty_like(weight)
    kernel(actual, codes, factors[1:], cast)
    definition.fill(expected, codes, factors[1:], cast)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
