"""A DDP communication hook that sends gradients as MXFP8, with error feedback."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from octavo.core.errors import UsageError
from octavo.core.presets import named_cast
from octavo.kernels.common.operands import Quantized, round_up
from octavo.ops.quantize import quantize

_CAST = named_cast("mxfp8")
_BLOCK = 32


def exchange_gradients_in_8_bits(model: nn.parallel.DistributedDataParallel) -> None:
    """Make DDP send its gradients as MXFP8. Call it on every rank.

    Each step's rounding error is added to the next step's gradients, and takes one float32 copy of them. All
    ranks still end up with the same gradients, bit for bit.

    Args:
        model: The model, wrapped in `DistributedDataParallel`.

    Raises:
        UsageError: If `model` is not so wrapped, has complex parameters or already has a communication hook.
    """
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(
            f"This takes a DistributedDataParallel, not a {type(model).__name__}; wrap the model first."
        )
    if any(parameter.is_complex() for parameter in model.parameters()):
        raise UsageError("Complex gradients cannot travel in 8 bits; leave DDP's own exchange in place.")
    if model._comm_hooks:
        raise UsageError("This model already has a communication hook, and DDP takes only one.")
    model.register_comm_hook(_Exchange(model.process_group), _exchange)


class _Exchange:
    """The hook's state: each bucket's rounding error so far, and a CUDA stream for the collectives."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.residuals: dict[int, tuple[list[int], Tensor]] = {}
        self.stream: Any = None

    def residual(self, bucket: dist.GradBucket) -> Tensor:
        """Return the bucket's rounding error, with one row of whole blocks for each rank.

        DDP regroups its buckets once, after the first step. The new buckets start from zero.
        """
        members, ranks = [id(parameter) for parameter in bucket.parameters()], self.group.size()
        known, residual = self.residuals.get(bucket.index(), (None, None))
        if residual is None or known != members:
            length = round_up(len(bucket.buffer()), ranks * _BLOCK)
            residual = bucket.buffer().new_zeros((ranks, length // ranks), dtype=torch.float32)
            self.residuals[bucket.index()] = members, residual
        return residual

    @contextlib.contextmanager
    def beside_backward(self, device: torch.device) -> Iterator[None]:
        """Run the block on a side stream, so that waiting for a collective does not stall backward."""
        if device.type == "cuda":
            self.stream = self.stream or torch.cuda.Stream(device)
            self.stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            yield


def _exchange(state: _Exchange, bucket: dist.GradBucket) -> Future[Tensor]:
    """Average a bucket over the ranks: each rank sums one part in float32, and sends that sum to all."""
    gradients, group = bucket.buffer(), state.group
    with state.beside_backward(gradients.device):
        residual = state.residual(bucket)
        residual.view(-1)[: len(gradients)].add_(gradients, alpha=1 / group.size())
        sent = _packed(residual)
        residual -= _values(sent)
        received = torch.empty_like(sent)
        # This is not chained in a callback, since callbacks might run in another order on each rank.
        dist.all_to_all_single(received, sent, group=group)
        total = _values(received).sum(0, keepdim=True)
        sent = _packed(total)
        residual[group.rank()] += (total - _values(sent))[0]
        residual.nan_to_num_(0.0, 0.0, 0.0)  # an overflow must not carry over into later steps
        work = dist.all_gather(list(received.unbind()), sent[0], group=group, async_op=True)

        def finish(done: Future[Any]) -> Tensor:
            done.wait()
            if received.is_cuda:
                received.record_stream(torch.cuda.current_stream(received.device))
            return gradients.copy_(_values(received).view(-1)[: len(gradients)])

        return work.get_future().then(finish)


def _packed(rows: Tensor) -> Tensor:
    """Quantise a matrix, and return the bytes of each row's codes followed by its scales."""
    quantized = quantize(rows, _CAST)
    assert quantized.scales is not None
    return torch.cat((quantized.codes, quantized.scales), 1)


def _values(packed: Tensor) -> Tensor:
    """Dequantise what `_packed` returned."""
    cols = packed.shape[1] // (_BLOCK + 1) * _BLOCK
    return Quantized(packed[:, :cols], packed[:, cols:], None, _CAST, (len(packed), cols), 1).dequantize()
