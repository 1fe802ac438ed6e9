"""Creates, exports and loads the AdamW state of one parameter.

In "fp8", a moment is one flat uint8 tensor: a code for each element, followed by a scale for each block.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from octavo.core.errors import UsageError
from octavo.kernels.common.adamw import BLOCK, STATE_DTYPES, moment_shape
from octavo.kernels.common.operands import ceil_div
from octavo.kernels.reference.adamw import compress, expand
from octavo.nn.shards import is_dtensor, laid_out_as, local_part

STATE_VERSION = 1
MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECE = 2**15 * BLOCK  # elements converted at a time, which bounds the float32 copies

State = dict[str, Tensor]


def initial_state(weight: Tensor, state_format: str) -> State:
    shape, dtype = moment_shape(weight.shape, state_format), STATE_DTYPES[state_format]
    with torch.inference_mode(False):
        moments = {name: torch.zeros(shape, dtype=dtype, device=weight.device) for name in MOMENTS}
        return {"step": torch.zeros((), dtype=torch.float32, device=weight.device), **moments}


def portable_state(state: Mapping[str, Tensor], parameter: Tensor) -> State:
    """Return the state with moments in the parameter's shape and sharding, so that they can be resharded.

    FP8 codes become BF16 values, from which the same codes can be made again.
    """
    first, second = (state[name] for name in MOMENTS)
    if first.dtype == torch.uint8:
        first, second = _converted(first, second, local_part(parameter, parameter), "bf16")
    first, second = laid_out_as(first, parameter), laid_out_as(second, parameter)
    return {"step": state["step"], MOMENTS[0]: first, MOMENTS[1]: second}


def loaded_state(saved: Any, parameter: Tensor, state_format: str, name: str) -> State:
    """Check a saved state and convert it to `state_format`. The result shares no memory with `saved`.

    It may be in any of Octavo's formats or in `torch.optim.AdamW`'s. `name` names the parameter in errors.
    """
    if not isinstance(saved, Mapping) or set(saved) != {"step", *MOMENTS}:
        given = ", ".join(map(str, saved)) if isinstance(saved, Mapping) else type(saved).__name__
        raise UsageError(
            f"The state of {name} must hold step, exp_avg and exp_avg_sq, not {given}; "
            "load what Octavo's or PyTorch's AdamW saved."
        )
    step = saved["step"]
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, int | float) or not 0 <= step <= 2**24:
        raise UsageError(f"The step count of {name} is {step!r}, so the state is damaged; load another.")
    weight = local_part(parameter, parameter)
    first, second = (_checked(saved[key], parameter, f"{key} of {name}") for key in MOMENTS)
    if (first.dtype == torch.uint8) != (second.dtype == torch.uint8):
        raise UsageError(f"Only one moment of {name} is in codes, so the state is damaged; load another.")
    if first.dtype != torch.uint8:
        first, second = local_part(first, parameter), local_part(second, parameter)
    elif is_dtensor(parameter):
        whole = torch.empty(parameter.shape, device="meta")
        first, second = (local_part(each, parameter) for each in _converted(first, second, whole, "bf16"))
    first, second = _converted(first, second, weight, state_format)
    count = torch.full((), step, dtype=torch.float32, device=weight.device)
    return {"step": count, MOMENTS[0]: first, MOMENTS[1]: second}


def _checked(moment: object, parameter: Tensor, what: str) -> Tensor:
    """Return a saved moment, or raise UsageError if it does not fit the parameter."""
    if isinstance(moment, Tensor) and (moment.is_floating_point() or moment.dtype == torch.uint8):
        in_codes = moment.dtype == torch.uint8
        if moment.shape == moment_shape(parameter.shape, "fp8" if in_codes else "fp32"):
            return moment.detach()
    given = f"{moment.dtype} {list(moment.shape)}" if isinstance(moment, Tensor) else type(moment).__name__
    raise UsageError(
        f"The {what} is {given}, which does not fit a parameter of shape {list(parameter.shape)}; "
        "give the optimizer the parameters, in the order, that the state was saved with."
    )


def _converted(first: Tensor, second: Tensor, weight: Tensor, state_format: str) -> tuple[Tensor, Tensor]:
    """Return copies of both moments in `state_format`, on the device of `weight` unless that is meta."""
    length, device = weight.numel(), first.device if weight.is_meta else weight.device
    shape, dtype = moment_shape(weight.shape, state_format), STATE_DTYPES[state_format]
    sources = [moment.reshape(-1) for moment in (first, second)]
    targets = [torch.empty(shape, dtype=dtype, device=device) for _ in MOMENTS]
    for start in range(0, length, _PIECE):
        stop = min(start + _PIECE, length)
        pieces = [torch.cat(list(_parts(each, start, stop, length))).to(device) for each in sources]
        if {piece.dtype for piece in pieces} != {dtype}:
            pieces = list(compress(*expand(pieces[0], pieces[1], stop - start), state_format))
        for target, piece in zip(targets, pieces, strict=True):
            parts = list(_parts(target.view(-1), start, stop, length))
            torch._foreach_copy_(parts, piece.split([len(part) for part in parts]))
    return targets[0], targets[1]


def _parts(moment: Tensor, start: int, stop: int, length: int) -> Iterator[Tensor]:
    """Yield the views of a flat moment that hold elements `start` to `stop`: values, and any block scales."""
    yield moment[start:stop]
    if moment.dtype == torch.uint8:
        yield moment[length + start // BLOCK : length + ceil_div(stop, BLOCK)]
