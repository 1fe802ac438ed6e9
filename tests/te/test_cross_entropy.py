"""`parallel_cross_entropy` against PyTorch's in float64."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import octavo
import octavo.te as te
from tests.support.checks import relative_error


def compare(dtype, smoothing, reduces, overwrites, group=None, device="cpu"):
    """Every rank has the whole problem, and gives the function its part of the vocabulary."""
    torch.manual_seed(0)
    logits, target = (3 * torch.randn(3, 5, 78) + 50).to(dtype), torch.randint(78, (3, 5))
    target[0, :2], target[2, 0], logits[1, 1, [4, 70]] = 7, 0, 99
    if not smoothing:
        logits[2, 0, 26:] = -math.inf  # whole shards of padding
    wide, weights = logits.double().requires_grad_(), torch.randn((1,) if reduces else (3, 5))
    options = {"ignore_index": 7, "label_smoothing": smoothing, "reduction": "mean" if reduces else "none"}
    expected = F.cross_entropy(wide.movedim(2, 1), target, **options).view_as(weights)
    expected.backward(weights.double())
    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    shard = logits.chunk(ranks, 2)[rank]
    own = (shard if overwrites else shard.mT.contiguous().mT).to(device, copy=True).requires_grad_()
    loss, argmax = te.parallel_cross_entropy(
        own, target.to(device), smoothing, reduces, group, 7, overwrite_input=overwrites, return_argmax=True
    )
    assert torch.equal(own.cpu(), shard)
    (grad,) = torch.autograd.grad(loss, own, weights.to(device))
    assert (loss.dtype, loss.shape) == (torch.float32, expected.shape)
    assert relative_error(loss, expected) < 1e-6
    assert relative_error(grad, wide.grad.chunk(ranks, 2)[rank]) < (1e-5 if dtype == torch.float32 else 5e-3)
    assert torch.equal(argmax.cpu(), logits.argmax(2))
    assert torch.equal(own.cpu(), grad.cpu() if overwrites else shard)


CASES = [
    (torch.float32, 0.0, False, False),
    (torch.float32, 0.2, True, True),
    (torch.bfloat16, 0.2, False, False),
    (torch.bfloat16, 0.0, True, True),
]


@pytest.mark.parametrize("options", CASES)
def test_loss_gradient_and_argmax(options, device):
    compare(*options, device=device)


def check_odd_targets(group=None):
    logits = torch.randn(1, 2, 8, requires_grad=True)
    losses = te.parallel_cross_entropy(logits, torch.tensor([[1000, 3]]), dist_process_group=group)
    assert losses.isnan().tolist() == [[True, False]]
    loss = te.parallel_cross_entropy(logits, torch.full((1, 2), -100), 0.1, True, group)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


def test_an_unknown_target_gives_nan_and_a_batch_of_ignored_ones_zero():
    check_odd_targets()


def cross_entropy_spans_a_split_vocabulary(folder):
    """A check for `tests/integrations/ranks.py`."""
    for options in CASES:
        compare(*options, dist.group.WORLD)
    check_odd_targets(dist.group.WORLD)
    uneven, target = torch.randn(1, 1, 8 + dist.get_rank()), torch.zeros(1, 1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="equal share"):
        te.parallel_cross_entropy(uneven, target, dist_process_group=dist.group.WORLD)


def test_overwritten_logits_cannot_serve_a_second_backward_pass():
    logits, target = torch.randn(1, 2, 8, requires_grad=True), torch.tensor([[1, 3]])
    loss = te.parallel_cross_entropy(logits * 1, target, reduce_loss=True, overwrite_input=True)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inp": torch.zeros(2, 8)}, "three axes"),
        ({"target": torch.zeros(1, 2)}, "must be int64"),
        ({"target": torch.zeros(1, 3).long()}, r"not torch.int64 \[1, 3\]"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"inp": torch.zeros(1, 8, 2).mT, "overwrite_input": True}, "contiguous"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(octavo.OctavoError, match=message):
        te.parallel_cross_entropy(
            **{"inp": torch.zeros(1, 2, 8), "target": torch.zeros(1, 2).long()} | change
        )
