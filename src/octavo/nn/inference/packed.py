"""Layers whose weights are packed. Each is a mixin for the class that the layer had before."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from octavo.core.errors import OctavoError
from octavo.nn.experts import ExpertsForward
from octavo.nn.inference.packed_weight import READ_ONLY, DecodedOnDemand, PackedWeight


def _read_only(name: str) -> Any:
    def refuse(self: object, value: object) -> None:
        raise OctavoError(READ_ONLY)

    return property(lambda self: self._placeholder(name), refuse)


class PackedLayer(nn.Module):
    packed: Any

    def _packed_weights(self) -> Iterator[PackedWeight]:
        return (module for module in self.packed.modules() if isinstance(module, PackedWeight))

    def _plain_weights(self) -> dict[str, Tensor]:
        """Return the parameters that the layer had, with the values of its codes."""
        return {"weight": self.packed.values()}

    def _placeholder(self, name: str) -> Tensor:
        """Return what code that reads the weight `name` gets."""
        return DecodedOnDemand(self.packed.shape, self.packed.like, self.packed.values)


class PackedLinear(PackedLayer):
    weight = _read_only("weight")

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values()) if kwargs else args
        return self._modules["packed"].linear(x, self._parameters.get("bias"))  # type: ignore[union-attr, operator]


class PackedTransposedLinear(PackedLinear):
    """GPT-2's `Conv1D`. Its codes are [out, in], like those of any other layer."""

    def _plain_weights(self) -> dict[str, Tensor]:
        return {"weight": self.packed.values().T.contiguous()}

    def _placeholder(self, name: str) -> Tensor:
        return DecodedOnDemand(self.packed.shape[::-1], self.packed.like, lambda: self._plain_weights()[name])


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

    def _plain(self: Any, name: str) -> Tensor:
        stacked = torch.stack([torch.cat([part.values() for part in parts]) for parts in self.packed[name]])
        return stacked.mT.contiguous() if self.is_transposed else stacked

    def _plain_weights(self) -> dict[str, Tensor]:
        return {name: self._plain(name) for name in self.packed}

    def _placeholder(self: Any, name: str) -> Tensor:
        if name not in self.packed:
            raise AttributeError(name)
        parts = self.packed[name][0]
        sizes = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        shape = (len(self.packed[name]), *sizes[:: -1 if self.is_transposed else 1])
        return DecodedOnDemand(shape, parts[0].like, lambda: self._plain(name))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return ExpertsForward.forward(self, hidden_states, top_k_index, top_k_weights)

    def _project(self: Any, index: int, x: Tensor, sizes: Tensor, experts: Tensor) -> Tensor:
        """Multiply each expert's rows by its weight. An expert with no tokens never reads its codes."""
        name = list(self.packed)[index]
        biases, results = getattr(self, f"{name}_bias") if self.has_bias else None, []
        for expert, rows in enumerate(x.split(sizes.tolist())):
            if len(rows) or (expert == 0 and len(x) == 0):
                y = torch.cat([part.linear(rows, None) for part in self.packed[name][expert]], 1)
                results.append(y if biases is None else y + biases[expert].to(y.dtype))
        return torch.cat(results)
