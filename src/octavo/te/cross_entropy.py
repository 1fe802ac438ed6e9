"""Cross-entropy on logits whose vocabulary may be split among ranks.

loss = logsumexp(z) − (1 − smoothing) · z[target] − smoothing · mean(z)
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.core.errors import TensorError, UsageError
from octavo.kernels.common.fused import LossOptions
from octavo.kernels.runtime.backends import backend_name
from octavo.ops.cross_entropy import _check
from octavo.ops.fused import run
from octavo.ops.library import runs_directly

_CHUNK = 1 << 24  # the logits of a shard that exist in float32 at a time


def _kernel(logits: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    """Return each row's loss. With `options.gradient`, the logits are overwritten with their gradient."""
    backend = backend_name(logits.device) if runs_directly(logits) else "reference"
    variant = options.smoothing != 0, options.gradient
    return run(("cross_entropy", "forward"), backend, logits, variant, _check, logits, target, options)


def _across_ranks(logits: Tensor, target: Tensor, smoothing: float, group: Any) -> tuple[Tensor, ...]:
    """Return each row's loss, argmax, largest logit, and logsumexp above that, from one all-gather."""
    width, ranks = logits.shape[1], dist.get_world_size(group)
    first = dist.get_rank(group) * width
    top, at = logits.max(1)
    # The loss of the largest logit is the logsumexp above it. A shard may be all −inf, as padding.
    above = _kernel(logits, at, LossOptions(-1, 0.0, False)).masked_fill(top == -math.inf, 0)
    chosen = logits.gather(1, (target - first).clamp(0, width - 1)[:, None])[:, 0]
    total = logits.sum(1, dtype=torch.float32) if smoothing else torch.zeros_like(above)
    parts = top, above, chosen, total, at + first, torch.full_like(at, width)
    own = torch.stack([part.double() for part in parts])
    gathered = own.new_empty(ranks, *own.shape)
    dist.all_gather(list(gathered), own, group)
    tops, aboves, chosen, totals, ats, widths = gathered.unbind(1)
    torch._assert_async((widths == width).all(), "Every rank needs an equal share of the vocabulary; pad it.")
    top, best = tops.max(0)
    above = (tops - top + aboves).logsumexp(0).masked_fill((target < 0) | (target >= ranks * width), math.nan)
    chosen = chosen.gather(0, (target // width).clamp(0, ranks - 1)[None])[0]
    losses = top + above - (1 - smoothing) * chosen - smoothing * totals.sum(0) / (ranks * width)
    return losses.float(), ats.gather(0, best[None])[0].long(), top.float(), above.float()


class _CrossEntropy(torch.autograd.Function):
    """Saves the logits as they are, and in backward turns them, or a copy, into their gradient."""

    @staticmethod
    def forward(
        ctx: Any, inp: Tensor, target: Tensor, options: LossOptions, group: Any, overwrites: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits, argmax, softmax = inp.contiguous().flatten(0, -2), None, []
        if group is None:
            losses = _kernel(logits, target, options)
        else:
            losses, argmax, *softmax = _across_ranks(logits, target, options.smoothing, group)
            losses.masked_fill_(target == options.ignore_index, 0)
        ctx.save_for_backward(inp, target, *softmax)
        ctx.call = options, group, overwrites
        return losses, argmax

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor, _: object) -> tuple[Tensor | None, ...]:
        (inp, target, *softmax), (options, group, overwrites) = ctx.saved_tensors, ctx.call
        grad = inp.detach() if overwrites else inp.clone(memory_format=torch.contiguous_format)
        logits, width = grad.flatten(0, -2), grad.shape[-1]
        if group is None:
            _kernel(logits, target, options._replace(gradient=True))
            logits.mul_(g[:, None])
            return grad, None, None, None, None
        at, floor = (
            target - dist.get_rank(group) * width,
            options.smoothing / (dist.get_world_size(group) * width),
        )
        hit = ((at >= 0) & (at < width)).float() * (options.smoothing - 1)
        columns = at.clamp(0, width - 1), hit, g, target == options.ignore_index, *softmax
        chunks = [own.split(max(1, _CHUNK // width)) for own in (logits, *(own[:, None] for own in columns))]
        for z, at, hit, scale, ignored, top, above in zip(*chunks, strict=True):
            values = (z - top).sub_(above).exp_().sub_(floor).scatter_add_(1, at, hit)
            z.copy_(values.mul_(scale).masked_fill_(ignored, 0))
        return grad, None, None, None, None


@torch._disable_dynamo
def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
    return_argmax: bool = False,
    _input: Tensor | None = None,
) -> Any:
    """Compute cross-entropy in float32, with no float32 copy of the logits and no wait for the device.

    Args:
        inp: The logits in float32 or BF16, [batch, sequence, vocabulary] or [sequence, batch, vocabulary].
        target: Each row's int64 index in the whole vocabulary. One outside it gives a NaN.
        label_smoothing: The share of the target that is spread over the whole vocabulary.
        reduce_loss: Whether to return the mean over the rows that are not ignored, which is 0 if all are.
        dist_process_group: The ranks that each hold an equal part of the vocabulary, in their order.
        ignore_idx: The target of the rows whose loss and gradient are zero.
        is_cg_capturable: Ignored, since the call can always be captured.
        overwrite_input: Whether backward writes the gradient over `inp`, which must then be contiguous.
        return_argmax: Whether to also return each row's first largest logit's index in the whole vocabulary.
        _input: The older name of `inp`.

    Returns:
        Each row's loss or their mean, or with `return_argmax` a pair of that and the indices.

    Raises:
        TensorError: If a tensor has the wrong shape, type or device.
        UsageError: If `label_smoothing` is out of range.
    """
    inp = inp if _input is None else _input
    if inp.ndim != 3 or not inp.numel() or inp.dtype not in (torch.float32, torch.bfloat16):
        raise TensorError(
            f"The logits must be float32 or bfloat16 with three axes, none of them empty, not {inp.dtype} "
            f"{list(inp.shape)}."
        )
    if (target.numel(), target.dtype, target.device) != (inp.shape[:2].numel(), torch.int64, inp.device):
        raise TensorError(
            f"The target must be int64 {list(inp.shape[:2])} on {inp.device}, not {target.dtype} "
            f"{list(target.shape)} on {target.device}."
        )
    if overwrite_input and not inp.is_contiguous():
        raise TensorError("overwrite_input=True needs contiguous logits; drop it, or call .contiguous().")
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}.")
    is_split = dist_process_group is not None and dist.get_world_size(dist_process_group) > 1
    options, target = LossOptions(ignore_idx, float(label_smoothing), False), target.contiguous().view(-1)
    group = dist_process_group if is_split else None
    losses, argmax = _CrossEntropy.apply(inp, target, options, group, overwrite_input)
    loss = (
        losses.sum() / (target != ignore_idx).sum(0, keepdim=True).clamp(min=1)
        if reduce_loss
        else losses.view(inp.shape[:2])
    )
    if not return_argmax:
        return loss
    return loss, inp.argmax(2) if argmax is None else argmax.view(inp.shape[:2])
