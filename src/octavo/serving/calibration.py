"""Runs calibration batches through a model, and collects statistics of its layers' inputs."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.core.errors import UsageError
from octavo.kernels.common.precision import autocast_disabled
from octavo.serving.layers import Matrix, Target

_HESSIAN_BYTES = 2 << 30  # for the Hessians of one pass; a larger model takes more passes


@dataclass
class InputStats:
    """The amax of one matrix's inputs x, and GPTQ's Hessian xᵀx if it was asked for."""

    amax: Tensor
    hessian: Tensor | None


def checked_batches(batches: Any) -> list[Any]:
    """Returns the batches as a list. Raises UsageError unless they are an iterable of valid batches."""
    if isinstance(batches, Tensor | Mapping | str | bytes) or not isinstance(batches, Iterable):
        raise UsageError(f"batches must be an iterable such as [batch], not one {type(batches).__name__}.")
    if not (listed := list(batches)):
        raise UsageError("batches is empty; give at least one.")
    for batch in listed:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise UsageError(
                f"A batch is a tensor, a tuple or a dict of keywords, not {type(batch).__name__}."
            )
    return listed


def passes(targets: Sequence[Target], with_hessian: set[Target]) -> Iterator[list[Target]]:
    """Splits the targets into groups whose Hessians fit in memory together. Each group takes one pass."""
    group, size = list[Target](), 0
    for target in targets:
        own = sum(4 * matrix.values.shape[1] ** 2 for matrix in target.matrices) * (target in with_hessian)
        if group and size + own > _HESSIAN_BYTES:
            yield group
            group, size = [], 0
        group.append(target)
        size += own
    yield group


class _Recorder:
    def __init__(self) -> None:
        self.input_stats: dict[Matrix, InputStats] = {}
        self._last: tuple[Tensor, Tensor] | None = None

    def add(self, matrix: Matrix, x: Tensor, with_hessian: bool) -> None:
        if x.numel() == 0:
            return
        stats = self.input_stats.setdefault(matrix, InputStats(x.new_zeros((), dtype=torch.float32), None))
        stats.amax = torch.maximum(stats.amax, x.abs().amax().float())
        if not with_hessian:
            return
        if self._last is None or self._last[0] is not x:  # siblings read the same tensor
            rows = x.reshape(-1, x.shape[-1]).float()
            with autocast_disabled():
                self._last = x, rows.T @ rows
        stats.hessian = self._last[1] if stats.hessian is None else stats.hessian + self._last[1]

    def hook(self, target: Target, with_hessian: bool) -> Any:
        """Hooks a layer's input. For experts, it recomputes the rows and hidden values that each one sees."""

        def before(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            x, *routing = (*args, *kwargs.values())
            if target.matrices[0].expert is None:
                self.add(target.matrices[0], x, with_hessian)
                return
            count = len(target.matrices) // 2
            for first, second in zip(target.matrices[:count], target.matrices[count:], strict=True):
                rows = x[(routing[0] == first.expert).any(1)].to(first.values.dtype)
                bias = getattr(module, f"{first.parameter}_bias")[first.expert] if module.has_bias else None
                inner = F.linear(rows, first.values, bias)
                self.add(first, rows, with_hessian)
                self.add(
                    second,
                    module._apply_gate(inner) if first.halves else module.act_fn(inner),
                    with_hessian,
                )

        return target.layer.module.register_forward_pre_hook(before, with_kwargs=True)


def read_inputs(
    model: nn.Module, targets: Sequence[Target], with_hessian: set[Target], batches: Sequence[Any]
) -> dict[Matrix, InputStats]:
    """Returns the statistics of each matrix that a batch reached.

    The model runs in evaluation mode, so its scaling state and running statistics stay as they are.
    """
    recorder, modes = _Recorder(), {module: module.training for module in model.modules()}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for target in targets:
            stack.enter_context(recorder.hook(target, target in with_hessian))
        for module, training in modes.items():
            stack.callback(setattr, module, "training", training)
            module.training = False
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*((batch,) if isinstance(batch, Tensor) else batch))
    for target in targets:
        if any(
            not recorder.input_stats[own].amax.isfinite()
            for own in target.matrices
            if own in recorder.input_stats
        ):
            raise UsageError(
                f"The calibration batches bring NaN or infinity to {target.layer.name!r}; check them."
            )
    return recorder.input_stats
