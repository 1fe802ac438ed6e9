"""Every use of FSDP2's private classes and attributes in the 8-bit all-gather.

FSDP2's public route is a tensor subclass as the parameter, which optimizers and checkpoints would then have
to understand. Octavo hooks into FSDP2's record of the parameter instead. If that record has changed in some
version of PyTorch, Octavo warns and leaves the ordinary all-gather in place.
"""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import UsageError, warn_private_api

# What is used of `FSDPParam` only later, once the model has been changed or is running.
_USED_LATER = {"sharded_param", "param_dtype", "device", "all_gather_outputs", "_init_extensions"}
_USED_LATER |= {"sharded_state", "_unsharded_param", "post_forward_mesh_info", "_sharded_local_tensor"}


def _private(module: str) -> Any:
    return importlib.import_module(f"torch.distributed.fsdp._fully_shard.{module}")


class Shard:
    """This rank's part of one parameter that FSDP2 manages."""

    def __init__(self, param: Any) -> None:
        if missing := _USED_LATER - {*dir(param), *_private("_fsdp_param").FSDPParam.__annotations__}:
            raise AttributeError(f"FSDPParam has no {min(missing)}")
        owner, mesh = param._module_info, param.mesh_info
        self._param, self.module, self.shape = param, owner.module, param._orig_size
        self.is_untied_weight = owner.param_name == "weight" and not owner.shared_modules
        self.dim, self.group = param.fsdp_placement.dim, mesh.shard_process_group
        self.padded_shape = param.padded_sharded_param_size
        self.first_row = mesh.shard_mesh_rank * self.padded_shape[0]
        self.has_extension = hasattr(param, "octavo_extension")
        # Newer versions need this for an uneven weight's packed codes, whose shape is not the shard's.
        self._wrap_input = getattr(_private("_fsdp_api"), "AllGatherInput", lambda sent, dim: sent)

    @property
    def parameter(self) -> Any:
        return self._param.sharded_param

    def rows(self) -> Tensor:
        """Return this rank's rows of the weight, in the dtype and on the device that the layer uses."""
        local = self.parameter._local_tensor.detach().view(-1, self.shape[1])
        return local.to(self._param.device, self._param.param_dtype or local.dtype, non_blocking=True)

    def all_gather_input(self, sent: Tensor, ranks: int) -> Any:
        """Return `sent` in the form that FSDP2 takes, and drop an output buffer that it no longer fits."""
        outputs = self._param.all_gather_outputs
        if outputs and (outputs[0].dtype, outputs[0].numel()) != (sent.dtype, sent.numel() * ranks):
            outputs.clear()
        return self._wrap_input(sent, dim=0)

    def require_extensible(self) -> None:
        """Raise UsageError unless an all-gather extension can still be added to this parameter."""
        param = self._param
        if hasattr(param, "_unsharded_param") or param.sharded_state.name != "SHARDED":
            raise UsageError(
                "This model has run already; call gather_weights_in_8_bits right after fully_shard."
            )
        if param.post_forward_mesh_info and param.post_forward_mesh_info.mesh != param.mesh_info.mesh:
            raise UsageError(
                "FSDP cannot keep codes on part of a mesh; make reshard_after_forward True or False."
            )
        if hasattr(param._sharded_local_tensor, "fsdp_pre_all_gather"):
            raise UsageError("Another library already changes how these weights are gathered; use only one.")

    def extend(self, extension: object) -> None:
        """Make FSDP2 ask `extension`, and not the parameter's local tensor, how to gather the parameter."""
        self._param.__class__ = _extended(self._param.__class__)
        self._param.octavo_extension = extension
        self._param._init_extensions()


@functools.cache
def _extended(base: type) -> type:
    return type(base.__name__, (base,), {"_sharded_local_tensor": property(lambda own: own.octavo_extension)})


def shards_of(modules: Iterable[Any]) -> list[Shard] | None:
    """Return the sharded parameters of these `FSDPModule`s, or warn and return None if FSDP2 has changed."""
    params = []
    try:
        for state in (module._get_fsdp_state() for module in modules):
            # Before PyTorch 2.12 a module has one group at most.
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            params += [param for group in groups if group for param in group.fsdp_params]
        return [Shard(own) for own in dict.fromkeys(params) if hasattr(own.mesh_info, "shard_process_group")]
    except (ImportError, AttributeError, TypeError) as error:
        consequence = "weights are gathered in full precision, which sends more bytes"
        warn_private_api("PyTorch", torch.__version__, "FSDP2's parameter records", consequence, error)
        return None
