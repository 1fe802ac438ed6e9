"""Layers whose weights are packed. Each is a mixin for the class that the layer had before."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor, nn

from octavo.core.errors import OctavoError
from octavo.nn.experts import ExpertsForward
from octavo.nn.grouped import add_group_bias
from octavo.nn.inference.expert_stack import ExpertStack
from octavo.nn.inference.packed_weight import PackedWeight
from octavo.nn.inference.placeholder import READ_ONLY, DecodedOnDemand
from octavo.nn.operands import bias_of

# Up to here each row gets its own copy of its expert's LoRA factors, and the host need not know the routing.
_MOST_GATHERED_ROWS = 128


def _read_only(name: str) -> Any:
    def refuse(self: object, value: object) -> None:
        raise OctavoError(READ_ONLY)

    def read(self: Any) -> Tensor:
        # The compiler cannot trace a placeholder. It drops the decoding if only the type or shape is used.
        return self._plain(name) if torch.compiler.is_compiling() else self._placeholder(name)

    return property(read, refuse)


class PackedLayer(nn.Module):
    packed: Any

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise OctavoError(READ_ONLY)
        return super().requires_grad_(False)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self._weight_names():
            raise OctavoError(READ_ONLY)
        super().register_parameter(name, param)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # `strict=False` would drop such a weight without a word.
        for name in self._weight_names():
            if prefix + name in state:
                args[-1].append(f"Cannot load {prefix}{name}. {READ_ONLY}")
        super()._load_from_state_dict(state, prefix, *args)

    def _weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def _packed_weights(self) -> Iterator[PackedWeight]:
        return (module for module in self.packed.modules() if isinstance(module, PackedWeight))

    def _plain(self, name: str) -> Tensor:
        """Return the parameter `name` that the layer had, with the values of its codes."""
        return self.packed.values()

    def _plain_weights(self) -> dict[str, Tensor]:
        return {name: self._plain(name) for name in self._weight_names()}

    def _placeholder(self, name: str) -> Tensor:
        """Return what code that reads the weight `name` gets."""
        return DecodedOnDemand(self.packed.shape, self.packed.like, self.packed.values)


class PackedLinear(PackedLayer):
    weight = _read_only("weight")

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values()) if kwargs else args
        return self._modules["packed"].linear(x, bias_of(self))  # type: ignore[union-attr, operator]


class PackedTransposedLinear(PackedLinear):
    """GPT-2's `Conv1D`. Its codes are [out, in], like those of any other layer."""

    def _plain(self, name: str) -> Tensor:
        return self.packed.values().T.contiguous()

    def _placeholder(self, name: str) -> Tensor:
        return DecodedOnDemand(self.packed.shape[::-1], self.packed.like, lambda: self._plain(name))


class PackedEmbedding(PackedLayer, nn.Embedding):
    """An embedding that has no codes of its own, but looks its rows up in those of its tied head."""

    goes_beneath_subclasses = True  # those that scale their output call this forward
    weight = _read_only("weight")

    def _packed_weights(self) -> Iterator[PackedWeight]:
        return iter(())

    def forward(self, input: Tensor) -> Tensor:
        return self.packed.rows(input)


class PackedExperts(PackedLayer):
    """Packed experts. `packed[name][expert]` lists one matrix's parts, such as the gate's rows and up's."""

    gate_up_proj, up_proj, down_proj = map(_read_only, ("gate_up_proj", "up_proj", "down_proj"))

    # For each weight, its adapters: each expert's factors, [in, rank] and [rank, out], and their scaling.
    _adapters: Mapping[str, tuple[tuple[Tensor, Tensor, float], ...]] | None = None
    _stacks: dict[str, ExpertStack] | None = None

    def show_parameters(self) -> None:
        """List an empty parameter under each weight's name, which is how PEFT finds its targets."""
        for name, stack in self.packed.items():
            if name not in self._parameters:
                self._parameters[name] = nn.Parameter(stack[0][0].like.clone(), requires_grad=False)

    @contextmanager
    def adapted(self: Any, name: str, lhs: Tensor, rhs: Tensor, scaling: float) -> Iterator[None]:
        """Compute as if `scaling · lhs @ rhs` had been added to the weight `name`."""
        first, second = (lhs, rhs) if self.is_transposed else (rhs.mT, lhs.mT)
        before, adapter = self._adapters or {}, (first, second, scaling)
        vars(self)["_adapters"] = {**before, name: (*before.get(name, ()), adapter)}
        try:
            yield
        finally:
            vars(self)["_adapters"] = dict(before)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.packed:
            destination.pop(prefix + name, None)

    def _load_from_state_dict(self, *args: Any) -> None:
        shown = self._parameters
        self._parameters = {name: own for name, own in shown.items() if name not in self.packed}
        try:
            super()._load_from_state_dict(*args)
        finally:
            self._parameters = shown | self._parameters

    def _weight_names(self) -> tuple[str, ...]:
        return tuple(self.packed)

    def _plain(self: Any, name: str) -> Tensor:
        if name not in self.packed:
            raise AttributeError(name)
        if torch.compiler.is_compiling() and (stack := self._stack(name)) is not None:
            stacked = stack.values()
        else:
            stacked = torch.stack([torch.cat([own.values() for own in parts]) for parts in self.packed[name]])
        return stacked.mT.contiguous() if self.is_transposed else stacked

    def _placeholder(self: Any, name: str) -> Tensor:
        if name not in self.packed:
            raise AttributeError(name)
        experts = self.packed[name]
        parts = list(experts._modules["0"])
        sizes = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        shape = (len(experts), *sizes[:: -1 if self.is_transposed else 1])
        return DecodedOnDemand(shape, parts[0].like, lambda: self._plain(name))

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() or self._adapters or getattr(self, "has_post_expert_norm", False)):
            packed = self._modules["packed"]._modules
            if top_k_index.numel() <= len(packed["down_proj"]):
                stacks = {name: self._stack(name, quickly=True) for name in packed}
                if all(own is not None and own.takes_rows for own in stacks.values()):
                    return self._unsorted(stacks, hidden_states, top_k_index, top_k_weights)
        return ExpertsForward.forward(self, hidden_states, top_k_index, top_k_weights)

    def _unsorted(
        self: Any, stacks: dict[str, Any], hidden: Tensor, chosen: Tensor, shares: Tensor
    ) -> Tensor:
        """Serve so few tokens that sorting them by expert would cost more launches than it saves reading."""
        (tokens, top_k), experts = chosen.shape, chosen.flatten()
        x = hidden.repeat_interleave(top_k, 0)
        for name, stack in stacks.items():
            x = stack.by_row(x, experts)
            if self.has_bias:
                x = x + getattr(self, f"{name}_bias")[experts.clamp(max=stack.count - 1)].to(x.dtype)
            if name != "down_proj":
                x = self._apply_gate(x) if getattr(self, "has_gate", True) else self.act_fn(x)
        if self.has_bias:  # an index past the last expert stands for none, and otherwise gives zeros
            shares = shares.masked_fill(chosen >= stack.count, 0)
        return (x.view(tokens, top_k, x.shape[1]) * shares.unsqueeze(2)).sum(1).to(hidden.dtype)

    def stack_weights(self) -> None:
        """Lay each weight's experts side by side, as the grouped kernel reads them, if they are not yet."""
        stacks = self._stacks or {}
        vars(self)["_stacks"] = {
            name: own if (own := stacks.get(name)) and own.is_current(experts) else ExpertStack(self, experts)
            for name, experts in self.packed.items()
        }

    def why_expert_by_expert(self) -> str | None:
        """Return why the grouped kernel cannot serve these experts, or None if it does."""
        self.stack_weights()
        return next(filter(None, (own.obstacle for own in (self._stacks or {}).values())), None)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.stack_weights()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stacks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Now, since the first call may be a compiled one. In a reference cycle the first call does it.
        with suppress(AttributeError, KeyError):
            self.stack_weights()

    def _stack(self, name: str, quickly: bool = False) -> ExpertStack | None:
        """Return the stack of the weight `name`, or None if its experts must run one by one."""
        stacks, experts = self._stacks, self._modules["packed"]._modules[name]  # type: ignore[union-attr]
        if not torch.compiler.is_compiling() and not (stacks and stacks[name].is_current(experts, quickly)):
            self.stack_weights()
            stacks = self._stacks
        return stacks[name] if stacks and stacks[name].obstacle is None else None

    def _project(self: Any, index: int, x: Tensor, sizes: Tensor, experts: Tensor) -> Tensor:
        """Multiply each expert's rows by its weight. An expert with no tokens never reads its codes."""
        name = list(self.packed)[index]
        if (stack := self._stack(name)) is not None:
            y = stack.linear(x, sizes, experts)
        else:
            y = torch.cat(
                [
                    torch.cat([part.linear(rows, None) for part in self.packed[name][expert]], 1)
                    for expert, rows in _rows_by_expert(x, sizes)
                ]
            )
        for first, second, scaling in (self._adapters or {}).get(name, ()):
            y = y.add(_low_rank(x.to(y.dtype), first, second, sizes, experts), alpha=scaling)
        return add_group_bias(y, getattr(self, f"{name}_bias"), experts) if self.has_bias else y


def _rows_by_expert(x: Tensor, sizes: Tensor) -> list[tuple[int, Tensor]]:
    """Return each expert that has rows, and its rows. This reads the sizes on the host."""
    return [(expert, rows) for expert, rows in enumerate(x.split(sizes.tolist())) if len(rows)] or [(0, x)]


def _low_rank(x: Tensor, first: Tensor, second: Tensor, sizes: Tensor, experts: Tensor) -> Tensor:
    """Multiply each row by its expert's two factors."""
    if len(x) <= _MOST_GATHERED_ROWS and not torch.is_grad_enabled():
        return (x[:, None] @ first[experts].to(x.dtype) @ second[experts].to(x.dtype))[:, 0]
    firsts, seconds = first.unbind(), second.unbind()
    return torch.cat(
        [rows @ firsts[own].to(x.dtype) @ seconds[own].to(x.dtype) for own, rows in _rows_by_expert(x, sizes)]
    )
