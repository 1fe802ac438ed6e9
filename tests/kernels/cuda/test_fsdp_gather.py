"""A gathered weight, made from pieces of a weight, casts as the weight does."""

import pytest
import torch

import octavo
from octavo import Cast
from octavo.ops import fsdp_gather
from tests.support.checks import assert_same_quantized

CASTS = [
    Cast("e4m3"),
    Cast("int8"),
    Cast("e4m3", (128, 128), "pow2"),
    Cast("e2m3", (32, 32), "e8m0-floor"),
    Cast("e2m1", (32, 32), "e8m0"),
    Cast("e2m1", (16, 16), "e4m3"),
]


def made_from_pieces(weight, cast):
    pieces = [(weight[start:stop], start) for start, stop in ((0, 50), (50, 131), (131, 131))]
    amax = torch.stack([fsdp_gather.piece_amaxes(*piece, 131, cast) for piece in pieces]).amax(0)
    factors = fsdp_gather.block_factors(amax.float(), None, cast)
    codes = torch.cat([fsdp_gather.piece_codes(*piece, factors[0], cast) for piece in pieces])
    fsdp_gather.fill_gathered_weight(out := torch.empty_like(weight), codes, factors[1:], cast)
    return out


@pytest.mark.parametrize("target", ["reference", "cpu", 90, pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_it_gives_the_weights_codes_and_scales(run_on, target, cast):
    backend, device = (target, "cpu") if target in ("reference", "cpu") else ("cuda", run_on(target)[0])
    for dtype in (torch.float32, torch.bfloat16):
        weight = (torch.randn(131, 141) * torch.randn(141).mul(2).exp2()).to(dtype)
        weight[:32, :32] = 0
        with octavo.backend("reference" if target == 90 else backend), pytest.MonkeyPatch.context() as patch:
            patch.setattr(fsdp_gather, "backend_name", lambda _: backend)  # the interpreter is slow at casts
            made = made_from_pieces(weight.to(device), cast).cpu()
        assert not torch.equal(made, weight)
        with octavo.backend("reference"):
            assert_same_quantized(octavo.quantize(made, cast), octavo.quantize(weight, cast))
