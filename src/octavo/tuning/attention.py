"""Times PyTorch's attention back ends on the calls that a model makes."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel
from torch.overrides import TorchFunctionMode

from octavo.kernels.runtime.backends import backend_name
from octavo.kernels.runtime.timer import benchmark
from octavo.nn.autograd import autocast_dtype
from octavo.tuning.attention_order import BACKENDS, enabled_in_order, preferring
from octavo.tuning.block_benchmark import ROUNDS, compared
from octavo.tuning.calls import Call
from octavo.tuning.nested import detached_copy, map_tensors, signature_of, tensors_in


@dataclass(frozen=True)
class AttentionChoice:
    """The back end to prefer, and the seconds that each takes for all of a step's attention.

    The times cover forward and backward. The back end that PyTorch would choose comes first in `seconds`.
    """

    best: str
    seconds: dict[str, float]


class AttentionCalls(TorchFunctionMode):
    """While entered, records and counts the distinct calls of PyTorch's attention on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Call] = Counter()
        self._known: dict[object, Call] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function is F.scaled_dot_product_attention and backend_name(result.device) == "cuda":
            arguments = args, kwargs or {}
            if (key := signature_of(arguments)) not in self._known:
                copies = map_tensors(arguments, detached_copy)
                call = Call(copies, result.device, autocast_dtype(result.device), True)
                if result.requires_grad:  # the result serves as a gradient, since only the time counts
                    call.gradients[0] = result.detach().clone()
                self._known[key] = call
            self.counts[self._known[key]] += 1
        return result


def choose_attention(counts: Counter[Call]) -> AttentionChoice | None:
    """Benchmark the back ends that accept all the calls, or return None if fewer than two do.

    PyTorch's own choice stays unless another is clearly faster.
    """
    if not (calls := list(counts.elements())):
        return None
    with torch.cuda.device_of(tensors_in(calls[0].arguments)[0]):  # reading the order touches the current GPU
        usable = [name for name in enabled_in_order() if _takes(name, list(counts))]
    if len(usable) < 2:
        return None
    timings = benchmark({name: partial(_run, name, calls) for name in usable}, calls[0].device, ROUNDS)
    winners = [name for name in usable[1:] if compared(timings[usable[0]], timings[name]).is_faster]
    seconds = {name: timings[name].seconds for name in usable}
    return AttentionChoice(min(winners, key=seconds.__getitem__, default=usable[0]), seconds)


def _takes(name: str, calls: Sequence[Call]) -> bool:
    """Whether this back end accepts all the calls. If not, PyTorch warns of each reason and then raises."""
    try:
        with sdpa_kernel(BACKENDS[name]), warnings.catch_warnings(action="ignore"):
            for call in calls:
                call.replay(F.scaled_dot_product_attention)
    except RuntimeError:
        return False
    return True


def _run(name: str, calls: Sequence[Call]) -> None:
    with preferring(name):
        for call in calls:
            call.replay(F.scaled_dot_product_attention)
