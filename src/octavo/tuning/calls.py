"""Records how a training step calls each block, so that the block can be run alone."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from octavo.core.errors import UsageError
from octavo.nn.autograd import autocast_dtype
from octavo.tuning.nested import detached_copy, map_tensors, signature_of, tensors_in

Forward = Callable[[], object]


@dataclass(eq=False)
class Call:
    """One recorded call of a block: its arguments, its modes and the gradients of its outputs."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    device: torch.device
    autocast: torch.dtype | None
    grad_enabled: bool
    writes_inputs: bool = False
    gradients: dict[int, Tensor] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first input, which identifies the call in the printed table."""
        return next((tuple(x.shape) for x in tensors_in(self.arguments) if not x.is_nested), ())

    def replay(self, block: Callable[..., object]) -> None:
        """Run `block` forward and backward, as in the recorded call."""
        # The containers are copied each time, or a KV cache would grow with every call.
        args, kwargs = map_tensors(self.arguments, self._fresh)
        autocast = torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)
        with torch.set_grad_enabled(self.grad_enabled), autocast:
            outputs = tensors_in(block(*args, **kwargs))
        # Inside the caller's autocast, cast weights would stay cached, as they never do in a training step.
        torch.clear_autocast_cache()
        _backward([outputs[index] for index in self.gradients], list(self.gradients.values()), self.device)

    def _fresh(self, tensor: Tensor) -> Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        return leaf.clone() if self.writes_inputs else leaf


def modules_that_run(model: nn.Module, forward: Forward) -> set[nn.Module]:
    """Run `forward` once, and return the modules that it called."""
    ran: set[nn.Module] = set()
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda called, _: ran.add(called)))
        forward()
    return ran


def record_calls(kinds: Mapping[nn.Module, object], forward: Forward) -> dict[nn.Module, list[Call]]:
    """Run one training step, and return the distinct calls of each block.

    `kinds` maps each block to its `structure`. Blocks of one kind share a `Call` where the shapes agree.
    """
    known: dict[object, Call] = {}
    calls: dict[nn.Module, list[Call]] = {block: [] for block in kinds}
    under_way: dict[nn.Module, tuple[Call, list[tuple[Tensor, int]]]] = {}

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        device = next(block.parameters()).device
        autocast = autocast_dtype(device)
        key = (kinds[block], signature_of((args, kwargs)), autocast, torch.is_grad_enabled())
        if key not in known:
            known[key] = Call(
                map_tensors((args, kwargs), detached_copy), device, autocast, torch.is_grad_enabled()
            )
            inputs = [tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_inference()]
            under_way[block] = known[key], [(tensor, tensor._version) for tensor in inputs]
        if known[key] not in calls[block]:
            calls[block].append(known[key])

    def after(block: nn.Module, _: object, output: Any) -> Any:
        if block not in under_way:
            return None
        call, versions = under_way.pop(block)
        call.writes_inputs = any(tensor._version != version for tensor, version in versions)
        return _with_gradient_hooks(output, call.gradients)

    with contextlib.ExitStack() as hooks:
        for block in kinds:
            hooks.enter_context(block.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        loss = _loss(forward())
        _backward([loss], None, loss.device)
    return calls


def _with_gradient_hooks(output: Any, gradients: dict[int, Tensor]) -> Any:
    """Return `output` with hooks that store the gradient of each of its tensors in `gradients`."""
    if any(tensor._is_view() for tensor in tensors_in(output)):
        # A view loses its hooks when the next layer changes it in place.
        copies: dict[int, Tensor] = {}
        output = tree_map_only(Tensor, lambda tensor: copies.setdefault(id(tensor), tensor.clone()), output)
    for index, tensor in enumerate(tensors_in(output)):
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(_keep, gradients, index))
    return output


def _keep(gradients: dict[int, Tensor], index: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        gradients[index] = gradient.detach().clone()


def _loss(output: object) -> Tensor:
    """Return a scalar for backward: the model's loss, or the sum of its first output with a gradient."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for tensor in tensors_in((loss, output)):
        if tensor.requires_grad:
            return tensor.sum()
    raise UsageError(
        "No output of the model has a gradient, so there is no backward pass to time; "
        "unfreeze the weights that you train, and return tensors that are not detached."
    )


def _backward(outputs: list[Tensor], gradients: list[Tensor] | None, device: torch.device) -> None:
    if outputs:
        with torch.autocast(device.type, enabled=False):
            torch.autograd.backward(outputs, gradients)
