"""FSDP2 gathers weights as codes, and the layers compute the very bits that they would without."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_api
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, ShardedState
from torch.nn.functional import pad

from octavo.conversion.fusion.fusion_plan import merged_siblings
from octavo.core.cast import Cast
from octavo.core.errors import UsageError
from octavo.core.operand_plan import OperandSpec, plan_for
from octavo.integrations.agreement import check_ranks_agree
from octavo.nn.linear import LinearForward
from octavo.nn.linear_maps import SubclassLinearForward, TransposedLinearForward
from octavo.nn.module_names import first_names
from octavo.nn.shards import local_part
from octavo.ops import fsdp_gather
from octavo.ops.process_hooks import after_step

_CAST_THEIR_WEIGHT_WHOLE = (LinearForward, SubclassLinearForward, TransposedLinearForward)
# An FSDP that has this record wants it for an uneven weight's packed codes, whose shape is not the shard's.
_AllGatherInput = getattr(_fsdp_api, "AllGatherInput", None)


def gather_weights_in_8_bits(model: nn.Module) -> list[str]:
    """Call it on every rank, after `convert` and `fully_shard`. Gives the names of the layers it applies to.

    Those are the linear layers whose weight has one scale, or one for each square tile. Their amaxes take
    one more all-reduce in each forward pass.
    """
    names = first_names(model)
    shards = [shard for module in names if isinstance(module, FSDPModule) for shard in _shards_of(module)]
    if not shards:
        raise UsageError("Nothing in this model is sharded; call fully_shard on it first.")
    shards = list(dict.fromkeys(shards))
    for group in dict.fromkeys(shard.mesh_info.shard_process_group for shard in shards):
        check_ranks_agree(model, group)
    siblings = merged_siblings(model)
    chosen = _with_whole_groups([shard for shard in shards if _weight_use(shard)], siblings)
    new = [shard for shard in chosen if not isinstance(shard, _CodedParam)]
    for shard in new:
        _require_usable(shard)
    if not chosen:
        warnings.warn(
            "No weight can be gathered in 8 bits, so all travel as before. That needs a converted linear "
            "layer whose weight has one scale or square tiles, as in fp8, fp8-delayed or fp8-block.",
            stacklevel=2,
        )
    scales: dict[Any, _Scales] = {}
    for shard in new:
        group = shard.mesh_info.shard_process_group
        scales[group] = scales.get(group) or _Scales(group, siblings)
        shard.__class__, shard.sender = _CodedParam, _Sender(shard, scales[group])
        shard._init_extensions()
    return [names[shard._module_info.module] for shard in chosen]


def _shards_of(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state()
    # Before PyTorch 2.12 a module has one group at most.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        yield from (shard for shard in group.fsdp_params if hasattr(shard.mesh_info, "shard_process_group"))


def _weight_use(shard: Any) -> OperandSpec | None:
    """The one cast that serves all readers of this parameter, if there is one and it has a stand-in."""
    owner, layer = shard._module_info, shard._module_info.module
    if not isinstance(layer, _CAST_THEIR_WEIGHT_WHOLE) or owner.param_name != "weight":
        return None
    if len(shard._orig_size) != 2 or 0 in shard._orig_size:
        return None
    if owner.shared_modules or shard.fsdp_placement.dim != 0:
        return None
    plan = plan_for(layer._scaling.recipe_json)
    use = plan.w_forward
    usable = use.cast and fsdp_gather.can_gather_codes(use.cast) and use.shares_codes_with(plan.w_for_input)
    return use if usable else None


def _with_whole_groups(shards: list[Any], siblings: dict[nn.Module, tuple[Any, ...]]) -> list[Any]:
    """Merged layers are cast as one matrix. So all travel as codes or none, and no tile may span two."""
    uses: dict[Any, Any] = {shard._module_info.module: _weight_use(shard) for shard in shards}

    def is_whole(group: tuple[Any, ...]) -> bool:
        return all(own in uses and len(own.weight) % (uses[own].cast.block or (1,))[0] == 0 for own in group)

    return [shard for shard in shards if is_whole(siblings.get(shard._module_info.module, ()))]


def _require_usable(shard: Any) -> None:
    if hasattr(shard, "_unsharded_param") or shard.sharded_state != ShardedState.SHARDED:
        raise UsageError("This model has run already; call gather_weights_in_8_bits right after fully_shard.")
    if shard.post_forward_mesh_info and shard.post_forward_mesh_info.mesh != shard.mesh_info.mesh:
        raise UsageError(
            "FSDP cannot keep codes on part of a mesh; make reshard_after_forward True or False."
        )
    if hasattr(shard._sharded_local_tensor, "fsdp_pre_all_gather"):
        raise UsageError("Another library already changes how these weights are gathered; use only one.")


class _CodedParam(FSDPParam):
    """FSDP asks a parameter's local tensor how to gather it. Here another object answers.

    So the parameter stays an ordinary DTensor, which any optimizer and checkpoint can handle.
    """

    sender: "_Sender"

    @property
    def _sharded_local_tensor(self) -> Any:
        return self.sender


class _Sender:
    """FSDP's all-gather extension for one weight."""

    def __init__(self, shard: Any, scales: "_Scales") -> None:
        self.shard, self._scales = shard, scales
        self.first_row = shard.mesh_info.shard_mesh_rank * shard.padded_sharded_param_size[0]
        scales.senders.append(self)

    def piece(self) -> Tensor:
        """This rank's rows, as the layer would see them."""
        shard = self.shard
        local = shard.sharded_param._local_tensor.detach().view(-1, shard._orig_size[1])
        return local.to(shard.device, shard.param_dtype or local.dtype, non_blocking=True)

    def size(self) -> torch.Size:
        return self.shard.padded_sharded_param_size

    def to(self, *_: Any, **__: Any) -> "_Sender":
        """With CPU offloading; `piece` does the moving."""
        return self

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Any, outer_stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Any], Any]:
        sent, decoding = self.piece(), None
        if (use := _weight_use(self.shard)) and use.cast:  # the layer may have been reverted since
            factors = self._scales.factors_for(self)
            sent = fsdp_gather.piece_codes(sent, self.first_row, factors[0], use.cast)
            decoding = factors[1:], use.cast
        if len(sent) < self.size()[0]:
            sent = pad(sent, (0, 0, 0, self.size()[0] - len(sent)))
        outputs = self.shard.all_gather_outputs
        if outputs and (outputs[0].dtype, outputs[0].numel()) != (sent.dtype, sent.numel() * mesh.size(-1)):
            outputs.clear()
        return (sent if _AllGatherInput is None else _AllGatherInput(sent, dim=0),), decoding

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], decoding: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        (received,) = gathered
        if out is None:
            weight = torch.empty(self.shard._orig_size, dtype=dtype, device=received.device)
        else:
            weight = local_part(out, out).data
        if decoding is None:
            weight.copy_(received[: len(weight)])
        else:
            fsdp_gather.fill_gathered_weight(weight, received, *decoding)
        return weight, [weight]


class _Scales:
    """The scales of all weights that are sharded over one group, found with one all-reduce a pass."""

    def __init__(self, group: Any, siblings: dict[nn.Module, tuple[Any, ...]]) -> None:
        self._siblings = siblings
        self.senders: list[_Sender] = []
        self._group = group
        self._factors: dict[_Sender, tuple[object, Tensor]] = {}
        self._used: set[_Sender] = set()
        self._steps = steps = Counter[str]()
        self._listener = after_step.add(lambda *_: steps.update(count=1))

    def _stamp(self, shard: Any) -> object:
        """Fused optimizers leave a tensor's version as it was, so their steps are counted too."""
        parameter, recipe = shard.sharded_param, shard._module_info.module._scaling.recipe_json
        return id(parameter), parameter._version, self._steps["count"], recipe

    def factors_for(self, sender: _Sender) -> Tensor:
        """No counter sees every write to a weight, so a second forward gather of any starts afresh."""
        in_backward = torch._C._current_graph_task_id() != -1
        stamp, _ = self._factors.get(sender, (None, None))
        if stamp != self._stamp(sender.shard) or (sender in self._used and not in_backward):
            self._refresh()
        self._used.add(sender)
        return self._factors[sender][1]

    def _refresh(self) -> None:
        alike: dict[tuple[Cast, object], list[tuple[_Sender, Tensor, Tensor]]] = defaultdict(list)
        found: dict[nn.Module, tuple[_Sender, Cast, Tensor, Tensor]] = {}
        for sender in self.senders:
            if (use := _weight_use(sender.shard)) and (cast := use.cast):
                layer, rows = sender.shard._module_info.module, sender.shard._orig_size[0]
                amax = fsdp_gather.piece_amaxes(sender.piece(), sender.first_row, rows, cast).float()
                known = amax[0, :0]
                if use.slot is not None:
                    known = layer._scaling.tensors["scales"][use.slot : use.slot + 1].to(amax.device)
                found[layer] = sender, cast, amax, known
        for layer, (sender, cast, amax, known) in found.items():
            merged = [
                found[own] for own in self._siblings.get(layer, ()) if own in found and found[own][1] == cast
            ]
            if merged and cast.block is None:  # one scale serves them all
                amax = torch.stack([own[2] for own in merged]).amax(0)
                known = torch.stack([own[3] for own in merged]).amin(0)
            # Under NVFP4's rule, a block's scale depends on the rest of its matrix.
            matrix = merged[0][0] if merged else sender
            alike[cast, matrix if cast.scale == "e4m3" else None].append((sender, amax, known))
        # Delayed scales travel too: they differ if a layer has run on some ranks only.
        parts = []
        for entries in alike.values():
            _, amaxes, known_scales = zip(*entries, strict=True)
            parts += [torch.cat([amax.flatten() for amax in amaxes]), torch.cat(known_scales)]
        joined = torch.cat(parts).nan_to_num_(math.inf, math.inf)  # a maximum may drop a NaN
        dist.all_reduce(joined, dist.ReduceOp.MAX, self._group)
        agreed = iter(joined.split([len(part) for part in parts]))
        self._used.clear()
        for (cast, _), entries in alike.items():
            factors = fsdp_gather.block_factors(next(agreed), next(agreed), cast)
            shares = factors.split([amax.numel() for _, amax, _ in entries], 1)
            for (sender, amax, _), share in zip(entries, shares, strict=True):
                self._factors[sender] = self._stamp(sender.shard), share.unflatten(1, amax.shape)
