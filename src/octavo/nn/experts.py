"""The experts of transformers' mixture-of-experts models, whose weights are two 3-D parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from octavo.nn.grouped import add_group_bias, grouped_matmul
from octavo.nn.layer import RecipeLayer


class ExpertsForward(RecipeLayer):
    """Sorts the tokens by expert and runs grouped GEMMs, in place of the layer's own dispatch."""

    @classmethod
    def _linear_maps(cls, layer: nn.Module) -> dict[str, str]:
        names = ("gate_up_proj" if getattr(layer, "has_gate", True) else "up_proj", "down_proj")
        return {name: name for name in names}

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (tokens, top_k), count = top_k_index.shape, self.down_proj.shape[0]
        experts, order = top_k_index.flatten().sort(stable=True)
        # An index past the last expert stands for none. Its row goes through the last one as zeros.
        absent, experts = (experts >= count)[:, None], experts.clamp(max=count - 1)
        sizes = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device)).diff()
        # No index repeats, so backward adds each token's gradients in a fixed order.
        copies = hidden_states[:, None].expand(-1, top_k, -1)
        x = copies[order // top_k, order % top_k].masked_fill_(absent, 0)
        x = self._project(0, x, sizes, experts)
        x = self._apply_gate(x) if getattr(self, "has_gate", True) else self.act_fn(x)
        x = self._project(1, x, sizes, experts)
        if getattr(self, "has_post_expert_norm", False):
            x = self._apply_post_expert_norm(x, experts)
        by_token = torch.empty_like(x).index_copy_(0, order, x).view(tokens, top_k, x.shape[1])
        routing_weights = top_k_weights.masked_fill(top_k_index >= count, 0)
        return (by_token * routing_weights[:, :, None]).sum(1).to(hidden_states.dtype)

    def _project(self, index: int, x: Tensor, sizes: Tensor, experts: Tensor) -> Tensor:
        name = list(self._linear_maps(self))[index]
        stored = getattr(self, name)
        weight = stored.mT if self.is_transposed else stored
        if x.dtype != weight.dtype and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
            x = x.to(weight.dtype)  # as transformers' own grouped GEMM does
        y = grouped_matmul(x, weight, sizes, self._scaling_for(stored, index), self.training)
        return add_group_bias(y, getattr(self, f"{name}_bias"), experts) if self.has_bias else y
