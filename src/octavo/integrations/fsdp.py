"""Makes FSDP2 all-gather quantised weights. The layers compute the same bits as they would without it.

The ranks first agree on the scales. Each then quantises its own rows, and the gathered codes are dequantised
into a weight that the layer casts to the same codes again.
"""

import math
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import pad

from octavo.conversion.fusion.fusion_plan import merged_siblings
from octavo.core.cast import Cast
from octavo.core.errors import UsageError
from octavo.core.operand_plan import OperandSpec, plan_for
from octavo.integrations.agreement import check_ranks_agree
from octavo.integrations.fsdp_internals import Shard, shards_of
from octavo.kernels.runtime.torch_internals import graph_task_id
from octavo.nn.linear import LinearForward
from octavo.nn.linear_maps import SubclassLinearForward, TransposedLinearForward
from octavo.nn.module_names import first_names
from octavo.nn.shards import local_part
from octavo.ops import fsdp_gather
from octavo.ops.process_hooks import after_step

_CAST_THEIR_WEIGHT_WHOLE = (LinearForward, SubclassLinearForward, TransposedLinearForward)


def gather_weights_in_8_bits(model: nn.Module) -> list[str]:
    """Make FSDP2 all-gather weights as codes. Call it on every rank, after `convert` and `fully_shard`.

    It applies to the converted linear layers whose weight has one scale, or one for each square tile. Their
    amaxes take one more all-reduce in each forward pass. It warns if there is no such layer, or if this
    version of PyTorch is not supported, and the ordinary all-gather then stays in place.

    Args:
        model: The sharded model, before its first forward pass.

    Returns:
        The names of the layers whose weights are gathered as codes.

    Raises:
        UsageError: If nothing is sharded, the model has run already, the ranks differ in their recipes,
            `reshard_after_forward` is a number of ranks, or another library extends the all-gather of these
            weights.
    """
    names = first_names(model)
    shards = shards_of(module for module in names if isinstance(module, FSDPModule))
    if shards is None:
        return []
    if not shards:
        raise UsageError("Nothing in this model is sharded; call fully_shard on it first.")
    for group in dict.fromkeys(shard.group for shard in shards):
        check_ranks_agree(model, group)
    siblings = merged_siblings(model)
    chosen = _with_whole_groups([shard for shard in shards if _weight_spec(shard)], siblings)
    new = [shard for shard in chosen if not shard.has_extension]
    for shard in new:
        shard.require_extensible()
    if not chosen:
        warnings.warn(
            "No weight can be gathered in 8 bits, so all travel as before. That needs a converted linear "
            "layer whose weight has one scale or square tiles, as in fp8, fp8-delayed or fp8-block.",
            stacklevel=2,
        )
    scales = {group: _GroupScales(group, siblings) for group in dict.fromkeys(shard.group for shard in new)}
    for shard in new:
        shard.extend(_AllGatherExtension(shard, scales[shard.group]))
    return [names[shard.module] for shard in chosen]


def _weight_spec(shard: Shard) -> OperandSpec | None:
    """Return the weight's operand spec, if one cast serves both passes and can be made shard by shard."""
    layer = shard.module
    if not isinstance(layer, _CAST_THEIR_WEIGHT_WHOLE) or not shard.is_untied_weight:
        return None
    if len(shard.shape) != 2 or 0 in shard.shape or shard.dim != 0:
        return None
    plan = plan_for(layer._scaling.recipe_json)
    spec = plan.w_forward
    usable = (
        spec.cast and fsdp_gather.can_gather_codes(spec.cast) and spec.shares_codes_with(plan.w_for_input)
    )
    return spec if usable else None


def _with_whole_groups(shards: list[Shard], siblings: dict[nn.Module, tuple[Any, ...]]) -> list[Any]:
    """Drop the merged layers that cannot be gathered as codes together with their siblings.

    Merged layers are cast as one matrix. So either all are gathered as codes or none, and no tile may span
    two.
    """
    specs: dict[Any, Any] = {shard.module: _weight_spec(shard) for shard in shards}

    def is_whole(group: tuple[Any, ...]) -> bool:
        return all(
            own in specs and len(own.weight) % (specs[own].cast.block or (1,))[0] == 0 for own in group
        )

    return [shard for shard in shards if is_whole(siblings.get(shard.module, ()))]


class _AllGatherExtension:
    """FSDP2's all-gather extension for one weight. FSDP2 takes it for the parameter's local tensor."""

    def __init__(self, shard: Shard, scales: "_GroupScales") -> None:
        self.shard, self._scales = shard, scales
        scales.extensions.append(self)

    def size(self) -> torch.Size:
        return self.shard.padded_shape

    def to(self, *_: Any, **__: Any) -> "_AllGatherExtension":
        """Do nothing. FSDP2 calls this under CPU offloading, and `Shard.rows` moves the data."""
        return self

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Any], Any]:
        """Return this rank's padded codes, and what is needed to dequantise the gathered ones."""
        sent, decoding = self.shard.rows(), None
        if (spec := _weight_spec(self.shard)) and spec.cast:  # the layer may have been reverted since
            factors = self._scales.factors_for(self)
            sent = fsdp_gather.piece_codes(sent, self.shard.first_row, factors[0], spec.cast)
            decoding = factors[1:], spec.cast
        if len(sent) < self.size()[0]:
            sent = pad(sent, (0, 0, 0, self.size()[0] - len(sent)))
        return (self.shard.all_gather_input(sent, mesh.size(-1)),), decoding

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], decoding: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Dequantise the gathered codes into `out` or a new tensor, and return the unsharded weight."""
        (received,) = gathered
        if out is None:
            weight = torch.empty(self.shard.shape, dtype=dtype, device=received.device)
        else:
            weight = local_part(out, out).data
        if decoding is None:
            weight.copy_(received[: len(weight)])
        else:
            fsdp_gather.fill_gathered_weight(weight, received, *decoding)
        return weight, [weight]


class _GroupScales:
    """The scales of all weights that are sharded over one process group, from one all-reduce a pass."""

    def __init__(self, group: Any, siblings: dict[nn.Module, tuple[Any, ...]]) -> None:
        self._siblings = siblings
        self.extensions: list[_AllGatherExtension] = []
        self._group = group
        self._factors: dict[_AllGatherExtension, tuple[object, Tensor]] = {}
        self._used: set[_AllGatherExtension] = set()
        self._steps = steps = Counter[str]()
        self._listener = after_step.add(lambda *_: steps.update(count=1))

    def _stamp(self, shard: Shard) -> object:
        """Return a value that changes with the weight or its recipe.

        Fused optimizers do not raise a tensor's version, so optimizer steps are counted too.
        """
        parameter, recipe = shard.parameter, shard.module._scaling.recipe_json
        return id(parameter), parameter._version, self._steps["count"], recipe

    def factors_for(self, extension: _AllGatherExtension) -> Tensor:
        """Return the factors that quantise and dequantise one weight, computing all anew if needed.

        No counter sees every write to a weight. So a second gather of a weight outside backward, which means
        a new forward pass, also computes them anew.
        """
        in_backward = graph_task_id() != -1
        stamp, _ = self._factors.get(extension, (None, None))
        if stamp != self._stamp(extension.shard) or (extension in self._used and not in_backward):
            self._refresh()
        self._used.add(extension)
        return self._factors[extension][1]

    def _refresh(self) -> None:
        """Compute every weight's amaxes, reduce them over the ranks, and derive the factors."""
        alike: dict[tuple[Cast, object], list[tuple[_AllGatherExtension, Tensor, Tensor]]] = defaultdict(list)
        entry_of: dict[nn.Module, tuple[_AllGatherExtension, Cast, Tensor, Tensor]] = {}
        for extension in self.extensions:
            if (spec := _weight_spec(extension.shard)) and (cast := spec.cast):
                shard, layer = extension.shard, extension.shard.module
                amax = fsdp_gather.piece_amaxes(shard.rows(), shard.first_row, shard.shape[0], cast).float()
                known = amax[0, :0]
                if spec.slot is not None:
                    known = layer._scaling.tensors["scales"][spec.slot : spec.slot + 1].to(amax.device)
                entry_of[layer] = extension, cast, amax, known
        for layer, (extension, cast, amax, known) in entry_of.items():
            merged = [
                entry_of[own]
                for own in self._siblings.get(layer, ())
                if own in entry_of and entry_of[own][1] == cast
            ]
            if merged and cast.block is None:  # merged layers share one scale
                amax = torch.stack([own[2] for own in merged]).amax(0)
                known = torch.stack([own[3] for own in merged]).amin(0)
            # In NVFP4 a block's scale depends on its whole matrix, so each matrix is handled alone.
            matrix = merged[0][0] if merged else extension
            alike[cast, matrix if cast.scale == "e4m3" else None].append((extension, amax, known))
        # Delayed scales are reduced too, since they differ if a layer has run on only some ranks.
        parts = []
        for entries in alike.values():
            _, amaxes, known_scales = zip(*entries, strict=True)
            parts += [torch.cat([amax.flatten() for amax in amaxes]), torch.cat(known_scales)]
        joined = torch.cat(parts).nan_to_num_(math.inf, math.inf)  # the all-reduce's maximum might drop a NaN
        dist.all_reduce(joined, dist.ReduceOp.MAX, self._group)
        agreed = iter(joined.split([len(part) for part in parts]))
        self._used.clear()
        for (cast, _), entries in alike.items():
            factors = fsdp_gather.block_factors(next(agreed), next(agreed), cast)
            shares = factors.split([amax.numel() for _, amax, _ in entries], 1)
            for (extension, amax, _), share in zip(entries, shares, strict=True):
                self._factors[extension] = self._stamp(extension.shard), share.unflatten(1, amax.shape)
