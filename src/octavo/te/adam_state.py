"""Reads and writes one parameter's state in `FusedAdam`, however it is stored.

A float16 tensor has its scale as an attribute, since torch.distributed.checkpoint expects every key of the
live state in a saved one. A uint8 moment is in the flat format of `octavo.optim.AdamW`. An int16 master is
what must be added to the bits of its BF16 weight. A float32 weight is its own master. `weight` is always this
rank's part of the parameter.
"""

import torch
from torch import Tensor

from octavo.core.errors import UsageError
from octavo.kernels.common.adamw import moment_shape
from octavo.kernels.reference.adamw import compress_first, compress_second, expand_first, expand_second
from octavo.nn.shards import laid_out_as, local_part
from octavo.ops.fp8_weight import Fp8Weight

State = dict[str, Tensor]
MASTER, MOMENTS = "master_param", ("exp_avg", "exp_avg_sq")
_CODECS = {"exp_avg": (expand_first, compress_first), "exp_avg_sq": (expand_second, compress_second)}
_FLOAT16_TARGET = 2.0**15


def local(tensor: Tensor) -> Tensor:
    return local_part(tensor, tensor)


def is_plain(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == dtype and not isinstance(weight, Fp8Weight)


def _shape(weight: Tensor, dtype: torch.dtype) -> tuple[int, ...]:
    return moment_shape(weight.shape, "fp8" if dtype == torch.uint8 else "fp32")


def initial_state(parameter: Tensor, dtypes: dict[str, torch.dtype], remainders: bool) -> State:
    weight, state = local(parameter), {}
    for name, dtype in dtypes.items():
        if name == MASTER and is_plain(weight, torch.float32):
            state[name] = parameter.detach()
            continue
        if name == MASTER and remainders and is_plain(weight, torch.bfloat16):
            dtype = torch.int16
        zeros = torch.zeros(_shape(weight, dtype), dtype=dtype, device=weight.device)
        state[name] = zeros if dtype == torch.uint8 else laid_out_as(zeros, parameter)
        if dtype == torch.float16:
            vars(state[name])["scale"] = zeros.new_ones((), dtype=torch.float32)
        if name == MASTER and dtype != torch.int16:
            write(state, name, weight, weight.detach().float())
    return state


def fits(state: State, weight: Tensor, dtypes: dict[str, torch.dtype]) -> bool:
    """Whether a kernel can use the addresses of this state for `weight`."""
    for name, dtype in dtypes.items():
        if name not in state:
            return False
        if name == MASTER and is_plain(weight, torch.float32):
            continue
        own = local(state[name])
        known = own.dtype == dtype or (own.dtype == torch.int16 and is_plain(weight, torch.bfloat16))
        placed = own.device == weight.device and own.is_contiguous()
        if not (known and placed and own.shape == _shape(weight, dtype)):
            return False
    return True


def require_values(values: object, like: Tensor, remainders: bool, what: str) -> None:
    """Raise unless `values` can become a state of the weight `like`."""
    is_typed = isinstance(values, Tensor) and (
        values.dtype == torch.int16 if remainders else values.is_floating_point()
    )
    if not is_typed or getattr(values, "shape", None) != like.shape:
        given = (
            f"{values.dtype} {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        )
        raise UsageError(
            f"The {what} must be {'int16 remainders' if remainders else 'floats'} of shape "
            f"{list(like.shape)}, not {given}; check the parameters' order and store_param_remainders."
        )


def read(state: State, name: str, weight: Tensor) -> Tensor:
    """Return a state's values in float32, or its remainders. They are its own memory where they can be."""
    if name == MASTER and is_plain(weight, torch.float32):
        return weight
    own = local(state[name])
    if own.dtype == torch.uint8:
        return _CODECS[name][0](own, weight.numel()).view(weight.shape)
    if own.dtype == torch.float16:
        return own.float().mul_(vars(state[name])["scale"])
    return own if own.dtype == torch.int16 else own.float()


def write(state: State, name: str, weight: Tensor, values: Tensor) -> None:
    """Undo `read`. A float32 weight is left alone: Transformer Engine saves a master that it never steps."""
    if (name == MASTER and is_plain(weight, torch.float32)) or not weight.numel():
        return
    own, values = local(state[name]), values.to(weight.device)
    if own.dtype == torch.uint8:
        values = _CODECS[name][1](values.float().flatten(), "fp8")
    elif own.dtype == torch.float16:
        # A power of two, so that values which are read and written again keep their bits.
        amax = torch.linalg.vector_norm(values.float(), torch.inf)
        exponent = (amax / _FLOAT16_TARGET).log2().ceil().clamp(min=-126)
        values = values.float() / vars(state[name])["scale"].copy_(exponent.exp2())
    own.copy_(values)


def stepped_values(state: State, weight: Tensor) -> Tensor:
    """Return what a kernel steps: the weight, its master, or a contiguous copy of either."""
    values = read(state, MASTER, weight) if MASTER in state else weight
    if values.dtype == torch.int16:
        values = ((weight.view(torch.int16).int() << 16) + values).view(torch.float32)
    if isinstance(values, Fp8Weight):
        return values
    return (values.float() if values.dtype == torch.float16 else values).contiguous()


def store_stepped(state: State, weight: Tensor, values: Tensor) -> None:
    """Put what `stepped_values` returned back into the master and the weight."""
    master = local(state[MASTER]) if MASTER in state else values
    if master.dtype == torch.int16:
        bits = values.view(torch.int32)
        # A negative remainder borrows from the upper half, which rounds the weight to nearest.
        upper = (bits - master.copy_(bits)) >> 16
        values = upper.short().view(torch.bfloat16).where(~values.isnan(), torch.nan)
    elif master is not values:
        write(state, MASTER, weight, values)
    if isinstance(weight, Fp8Weight):
        weight.round_from(values)
    else:
        weight.copy_(values)
