"""The state that one layer keeps between steps: amax histories, delayed scales and RNG state."""

import copy
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.core.cast import BUILT_IN_ALGORITHMS
from octavo.core.operand_plan import plan_for
from octavo.core.recipe import Recipe
from octavo.kernels.common.operands import FILLED_SLOTS, NO_STATE, CastState, DelayedScales
from octavo.kernels.runtime.backends import process_rank
from octavo.ops.weight_cache import drop_weight_casts

PassState = tuple[Tensor | None, Tensor | None, Tensor | None]
# Stored scaling states hold the RNG state, a seed and a counter, under the name "stream".
_NAMES = {name: (f"{name}_amax", f"{name}_stream") for name in ("forward", "backward")}


class Scaling:
    """A layer's recipe and scaling state.

    The tensors are not module buffers, which DDP would overwrite and `.to(dtype)` would round. They change in
    place, so compiled code and CUDA graphs keep seeing them. Forward and backward each have their own amaxes
    and RNG state, since torch.compile cannot have both passes write to one tensor.
    """

    resets = 0  # counts the times that the scales were replaced other than by a step
    keeps_weight_cast = False  # backward reads codes that forward made, and not the weight
    ran = False  # an eager training pass has run since the last `octavo.step`, which then reads no weight
    # `octavo.te` sets these two before each pass, so copies and pickles leave them out.
    amax_group: Any = None  # the ranks over which amaxes are reduced, if not all
    wide_grads: list[Tensor] | None = None  # see `CastState`

    def __init__(self, recipe: Recipe, seed: int, device: torch.device) -> None:
        self.recipe, self.recipe_json = recipe, recipe.to_json()
        plan = plan_for(self.recipe_json)
        self.slots, self.plain_dtype = plan.slots, plan.dtype
        self.keeps_codes = plan.x_for_weight.cast is not None
        self.device = torch.device("cpu")
        with torch.inference_mode(False):
            self.tensors = self._initial_tensors(plan.random_forward, plan.random_backward, seed)
        self.move_to(device)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name not in ("amax_group", "wide_grads")}

    def _initial_tensors(self, random_forward: bool, random_backward: bool, seed: int) -> dict[str, Tensor]:
        # Zero stands for "nothing yet": no scale, no amax this step, no entry in the history.
        lengths = dict.fromkeys(
            ("scales", "forward_amax", "backward_amax") if self.slots else (), len(self.slots)
        )
        lengths |= {
            f"{slot.name}_history": slot.cast.delayed.history for slot in self.slots if slot.cast.delayed
        }
        tensors = {
            name: torch.zeros(size, dtype=torch.float32, device="cpu") for name, size in lengths.items()
        }
        for name, wanted in (
            ("forward_stream", random_forward),
            ("backward_stream", random_forward or random_backward),
        ):
            if wanted:
                tensors[name] = torch.tensor([seed, 0], dtype=torch.int64, device="cpu")
        return tensors

    @property
    def follows_steps(self) -> bool:
        return bool(self.tensors)

    def op_state(self, direction: str, training: bool, shapes_only: bool) -> PassState:
        """Return the scales, amaxes and RNG state for a registered op's "forward" or "backward" pass."""
        tensors, (amax_name, rng_name) = {} if shapes_only else self.tensors, _NAMES[direction]
        return tensors.get("scales"), tensors.get(amax_name) if training else None, tensors.get(rng_name)

    def cast_state(
        self, direction: str, training: bool, siblings: Sequence["Scaling"] = (), merged: bool = False
    ) -> CastState:
        """Return the state for a "forward" or "backward" pass.

        `siblings` record the same amaxes. If they are `merged` into one GEMM, they also share the scales.
        """
        tensors, (amax_name, rng_name) = self.tensors, _NAMES[direction]
        if not tensors:
            return NO_STATE if self.wide_grads is None else CastState(wide_grads=self.wide_grads)
        scales, rng = tensors.get("scales"), tensors.get(rng_name)
        amax = tensors.get(amax_name) if training else None
        amaxes: tuple[Tensor, ...] = ()
        others: tuple[Tensor, ...] = ()
        if siblings and amax is not None:
            amaxes = tuple([sibling.tensors[amax_name] for sibling in siblings])
        if merged and scales is not None:
            others = tuple([sibling.tensors["scales"] for sibling in siblings if "scales" in sibling.tensors])
            if len(others) < len(siblings):  # one is evaluated with a borrowed weight
                scales, others = None, ()
        return CastState(
            scales, amax, rng, 0 if rng is None else process_rank(), amaxes, others, self.wide_grads
        )

    def note_filled_slots(self, scales: Sequence[float]) -> None:
        """Mark the scales that are set for good, so a GPU can skip their amax pass.

        A user's amax algorithm may unset a scale again, so its slots are never marked.
        """
        lasting = [
            slot.cast.delayed and slot.cast.delayed.algorithm in BUILT_IN_ALGORITHMS for slot in self.slots
        ]
        bits = sum(1 << index for index, scale in enumerate(scales) if scale > 0 and lasting[index])
        setattr(self.tensors["scales"], FILLED_SLOTS, bits)

    @property
    def has_unfilled_slots(self) -> bool:
        return bool(self.slots) and getattr(self.tensors["scales"], FILLED_SLOTS, 0) + 1 != 1 << len(
            self.slots
        )

    def scales_were_replaced(self, scales: Sequence[float] = ()) -> None:
        """Note a write to the scales other than a step's. `scales` are the new values, if known."""
        self.resets += 1
        if "scales" in self.tensors:
            self.note_filled_slots(scales)

    def delayed_scales(self) -> DelayedScales:
        tensors = self.tensors
        histories = tuple([tensors[f"{slot.name}_history"] for slot in self.slots])
        return DelayedScales(
            self.slots, tensors["scales"], tensors["forward_amax"], tensors["backward_amax"], histories
        )

    def move_to(self, device: torch.device) -> None:
        """Move the state, but not to the meta device, so that materialising a layer loses nothing."""
        if device.type != "meta" and device != self.device:
            with torch.inference_mode(False):
                self.tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
            self.device = device
            if self.tensors and not torch.compiler.is_compiling():
                # Else torch.compile's CUDA graphs would record the amax into a copy.
                mark_static_address = importlib.import_module("torch._dynamo").mark_static_address
                for tensor in self.tensors.values():
                    mark_static_address(tensor, guard=False)

    def clear_history(self) -> None:
        """Empty the histories, so that casts take the current amax until the next step."""
        for tensor in self.tensors.values():
            if tensor.is_floating_point():
                tensor.data.zero_()
        self.scales_were_replaced()
        drop_weight_casts()

    def without_scales(self) -> "Scaling":
        """Return a view of this state under which casts use each tensor's own amax."""
        view = copy.copy(self)
        view.tensors = {name: tensor for name, tensor in self.tensors.items() if name != "scales"}
        return view

    def advance_backward_rng(self) -> None:
        if "backward_stream" in self.tensors:
            self.tensors["backward_stream"].data[1].add_(1)

    def advance_forward_rng(self) -> None:
        """Catch up with backward's counter. Only a step does this, so recomputation draws the same bits."""
        if "forward_stream" in self.tensors:
            self.tensors["forward_stream"].data.copy_(self.tensors["backward_stream"])
