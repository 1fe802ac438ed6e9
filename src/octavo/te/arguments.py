"""Handles Transformer Engine's long argument lists: which arguments Octavo ignores, and which it refuses."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from octavo.core.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., Any])


def _all(default: object, names: str) -> dict[str, object]:
    """Map each of the space-separated `names` to `default`."""
    return dict.fromkeys(names.split(), default)


# These change no result here. They name things, size buffers, or choose how the work is scheduled.
_IGNORED = {
    **_all(None, "name ub_name seq_length micro_batch_size use_grouped_tensor symmetric_ar_type"),
    **_all(False, "ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad ub_bulk_wgrad"),
    **_all(False, "ub_tp_comm_overlap bf16_backward"),
    "fast_zero_fill": True,
    "cp_comm_type": "p2p",
}
# These are accepted only with their default value.
_REFUSED = {
    **_all(None, "cp_group cp_global_ranks cp_stream thd_attention_policies"),
    **_all(None, "score_mod score_mod_bprop score_mod_tensors score_mod_bprop_tensors"),
    **_all(None, "out dgrad_out scaling_factor_compute_algo"),
    **_all(False, "delay_wgrad_compute fp8_output fp8_grad"),
    **_all(False, "return_max_logit single_grouped_weight single_grouped_bias"),
    **_all(False, "distribute_saved_activations row_scaled_activation fp8_mha"),
    "num_splits": 1,
    "thd_attention_policy_dispatch": "auto",
    "nvfp4_4over6": "none",
}


def refuse_unless_default(owner: str, name: str, given: object) -> None:
    """Raise UsageError, naming the class or function `owner`, unless the argument has its default value."""
    default = _REFUSED[name]
    if given is not default and not (isinstance(given, int | float | str) and given == default):
        raise UsageError(
            f"octavo.te's {owner} does not support {name}={given!r:.60}; leave it at {default!r}. "
            "docs/transformer-engine.md lists what is covered."
        )


def _is_softcap(value: object, may_be_none: bool) -> bool:
    return may_be_none if value is None else isinstance(value, int | float) and not isinstance(value, bool)


def ordered(names: str) -> Callable[[Function], Function]:
    """Make a method that declares only its supported arguments take all of `names`, in that order.

    Each of the other names must be in `_IGNORED` or `_REFUSED`.
    """
    order = names.split()

    def decorate(method: Function) -> Function:
        owner, own = method.__qualname__.partition(".")[0], inspect.signature(method).parameters
        used, kind = frozenset(own), inspect.Parameter.POSITIONAL_OR_KEYWORD

        # Positional arguments up to `direct` need no reordering.
        direct = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, order, list(own)[1:])))
        before_softcap = [name for name in order if name != "softcap"]
        softcap = order.index("softcap") if "softcap" in order else len(order)
        may_be_none = "softcap" in own and own["softcap"].default is None
        free = [used.difference(order[:count]) for count in range(min(direct, softcap) + 1)]

        @functools.wraps(method)
        def accepting(self: object, *args: Any, **kwargs: Any) -> Any:
            if len(args) < len(free) and set(kwargs) <= free[len(args)]:
                return method(self, *args, **kwargs)
            # Version 2.21 put `softcap` among older arguments. None of those at its place is a number.
            is_older = softcap < min(len(args), len(order)) and not _is_softcap(args[softcap], may_be_none)
            given = dict(zip(before_softcap if is_older else order, args, strict=False)) | kwargs
            if len(given) < len(args) + len(kwargs):
                raise UsageError(f"octavo.te's {owner} got too many arguments, or one of them twice.")
            for name, value in given.items():
                if name not in order:
                    raise UsageError(
                        f"octavo.te's {owner} has no argument {name!r}; it follows version 2.21."
                    )
                if name not in used and name not in _IGNORED:
                    refuse_unless_default(owner, name, value)
            return method(self, **{name: value for name, value in given.items() if name in used})

        # torch.compile counts recompilations for each code object, which all these methods would share.
        wrapper: Any = accepting
        wrapper.__code__ = wrapper.__code__.replace(co_name=f"{owner}_{method.__name__}")
        defaults = _IGNORED | _REFUSED
        listed = [own.get(name) or inspect.Parameter(name, kind, default=defaults[name]) for name in order]
        vars(accepting)["__signature__"] = inspect.Signature([own["self"], *listed])
        return cast(Function, accepting)

    return decorate
