"""Sorts tokens by expert and back, for mixtures of experts. Sums have a fixed order and are float32.

A token has a slot for each expert (a "mask" map) or for each of its choices (an "index" map). A `row_id_map`
holds each slot's row among the sorted tokens, or -1. It is [tokens, experts] for a mask, and for an index map
[choices, tokens], flattened.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.core.errors import TensorError, UsageError, require_choice, require_integer

_MAP_TYPES = ("mask", "index")


def _slots_of_rows(rows: Tensor, count: int) -> Tensor:
    """Invert a [tokens, slots] map to `count` rows. A row that no slot has gets the slot after the last."""
    flat = rows.flatten().long()
    slots = flat.new_full((count + 1,), len(flat))
    slots[flat] = torch.arange(len(flat), device=flat.device)
    return slots[:count]


def _take(x: Tensor, index: Tensor) -> Tensor:
    """Return the rows of `x` at `index`, where the row after the last is zeros."""
    return torch.cat((x, x.new_zeros(1, *x.shape[1:]))).index_select(0, index)


class _Move(torch.autograd.Function):
    """Copies each token to its rows or, with `sums`, adds its rows up. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, owners: Tensor, tokens: int, sums: bool) -> Tensor:
        ctx.save_for_backward(owners)
        ctx.tokens, ctx.sums = tokens, sums
        if not sums:
            return _take(x, owners)
        if not x.numel():
            return x.new_zeros(tokens, x.shape[1])
        # A bag is summed in order, where `index_add` would use atomics. The last bag gets the unused rows.
        owners, order = owners.sort(stable=True)
        starts = torch.searchsorted(owners, torch.arange(tokens + 1, device=x.device))
        wide = x.detach().to(torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype)
        return (
            F.embedding_bag(order, wide.contiguous(), starts, mode="sum")
            .resize_(tokens, x.shape[1])
            .to(x.dtype)
        )

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return _Move.apply(g, *ctx.saved_tensors, ctx.tokens, not ctx.sums), None, None, None


def _require_shape(name: str, tensor: Tensor, *shape: int | None) -> None:
    """Raise unless `tensor` has this shape, in which None is any size."""
    if tensor.ndim != len(shape) or any(
        size not in (None, own) for size, own in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise TensorError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}.")


def _padded(rows: Tensor, pad_offsets: Tensor | None) -> Tensor:
    return rows if pad_offsets is None else torch.where(rows < 0, -1, rows + pad_offsets)


def _by_mask(
    inp: Tensor, probs: Tensor | None, mask: Tensor, count: int, pad_offsets: Tensor | None = None
) -> tuple[Tensor, Any, Tensor]:
    _require_shape("inp", inp, None, None)
    _require_shape("routing_map", mask, len(inp), None)
    routed = mask.T != 0
    count = int(routed.sum()) if count < 0 else count if len(inp) else 0
    place = routed.flatten().cumsum(0, dtype=torch.int32).view(routed.shape)
    rows = torch.where(routed & (place <= count), place - 1, -1).T.contiguous()
    slots = _slots_of_rows(_padded(rows, pad_offsets), count)
    if probs is not None:
        _require_shape("probs", probs, *mask.shape)
        probs = _take(probs.flatten(), slots)
    return _Move.apply(inp, slots // mask.shape[1], len(inp), False), probs, rows


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copy each token once for each of its experts, sorted by expert and then by token.

    Args:
        inp: The tokens, [tokens, hidden].
        routing_map: [tokens, experts], not zero where a token goes; or [tokens, choices] of expert indices.
        num_out_tokens: The rows of the result. Copies beyond them are dropped, and spare rows are zeros.
            With -1, or 0 for an index map, all are kept; for a mask, the host then waits to count them.
        max_token_num: Ignored, since there is no workspace to size.
        map_type: "mask" or "index".

    Returns:
        The sorted tokens, and the `row_id_map` for `moe_unpermute`.
    """
    require_choice("map_type", map_type, _MAP_TYPES)
    if map_type == "mask":
        return _by_mask(inp, None, routing_map, num_out_tokens)[::2]
    _require_shape("inp", inp, None, None)
    _require_shape("routing_map", routing_map, len(inp), None)
    order, choices = routing_map.flatten().argsort(stable=True), routing_map.shape[1]
    count = num_out_tokens if num_out_tokens > 0 and len(inp) else len(order)
    slots = F.pad(order[:count], (0, max(0, count - len(order))), value=len(order))
    rows = order.new_full((len(order) + 1,), -1, dtype=torch.int32)
    rows[slots] = torch.arange(count, dtype=torch.int32, device=rows.device)
    return _Move.apply(inp, slots // choices, len(inp), False), rows[:-1].view(routing_map.shape).T.flatten()


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort tokens by a mask as `moe_permute` does, and their probabilities with them.

    Args:
        inp, routing_map, num_out_tokens: As in `moe_permute`.
        probs: [tokens, experts].

    Returns:
        The sorted tokens, each row's probability, and the `row_id_map`.
    """
    return _by_mask(inp, probs, routing_map, num_out_tokens)


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Sort as `moe_permute_with_probs` does, and pad each expert's rows with zeros. The host waits once.

    Args:
        inp, probs, routing_map: As in `moe_permute_with_probs`.
        tokens_per_expert: The sum of each of the mask's columns.
        align_size: The number of which each expert's rows become a multiple.

    Returns:
        The sorted tokens, their probabilities, the `row_id_map`, the rows of padding before each expert or
        None if there is no padding, and each expert's rows.
    """
    require_integer("align_size", align_size, 1, 2**31)
    _require_shape("tokens_per_expert", tokens_per_expert, routing_map.shape[-1])
    counts = tokens_per_expert.to(inp.device, torch.int64)
    padding, wrong = -counts % align_size, counts != routing_map.count_nonzero(0)
    real, spare, mistakes = torch.stack((counts, padding, wrong)).sum(1).tolist()
    if mistakes:
        raise UsageError("tokens_per_expert does not count routing_map's tokens; pass routing_map.sum(0).")
    offsets = padding.cumsum(0) - padding if spare else None
    return *_by_mask(inp, probs, routing_map, real + spare, offsets), offsets, counts + padding


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: torch.Size | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Add up each token's rows. A token that has none gets zeros.

    Args:
        inp: The sorted tokens, [rows, hidden].
        row_id_map: What the function that sorted them returned.
        merging_probs: The rows' weights, in the shape of the routing map. Without them an index map's rows
            are not added up, and the result is [choices × tokens, hidden].
        restore_shape: The result's shape, which for a mask is checked.
        map_type: The one that the tokens were sorted with.
        probs: The older name of `merging_probs`.
        pad_offsets: What `moe_permute_and_pad_with_probs` returned.

    Returns:
        [tokens, hidden], in the type of `inp`.
    """
    require_choice("map_type", map_type, _MAP_TYPES)
    if probs is not None and merging_probs is not None:
        raise UsageError("probs is the older name of merging_probs; give only one of them.")
    weights = probs if merging_probs is None else merging_probs
    _require_shape("inp", inp, None, None)
    if row_id_map.ndim != (2 if map_type == "mask" else 1):
        raise UsageError(f"This row_id_map is not of the map_type {map_type!r}; give the one that made it.")
    if map_type == "mask":
        rows = _padded(row_id_map, pad_offsets)
        if restore_shape is not None and tuple(restore_shape) != (len(rows), inp.shape[1]):
            raise TensorError(
                f"restore_shape must be {[len(rows), inp.shape[1]]}, not {list(restore_shape)}."
            )
    elif weights is None:
        rows = row_id_map[:, None]
    elif weights.ndim == 2 and weights.numel() == len(row_id_map):
        rows = row_id_map.view(weights.shape[::-1]).T
    else:
        raise TensorError(f"merging_probs must have the routing map's shape, not {list(weights.shape)}.")
    torch._assert_async((rows < len(inp)).all(), "inp has fewer rows than its row_id_map; pass all of them.")
    slots, weighted = _slots_of_rows(rows, len(inp)), inp
    if weights is not None:
        _require_shape("merging_probs", weights, *rows.shape)
        weighted = (
            inp * _take(weights.flatten().to(torch.promote_types(inp.dtype, torch.float32)), slots)[:, None]
        )
    return _Move.apply(weighted, slots // rows.shape[1], len(rows), True).to(inp.dtype)


def _chunk_order(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Return the row of `inp` that each row of the result is."""
    _require_shape("split_sizes", split_sizes, None)
    _require_shape("sorted_index", sorted_index, len(split_sizes))
    sizes, order = split_sizes.to(inp.device, torch.int64), sorted_index.to(inp.device, torch.int64)
    ends, rows = sizes[order].cumsum(0), torch.arange(len(inp), device=inp.device)
    return rows + _take(sizes.cumsum(0)[order] - ends, torch.searchsorted(ends, rows, right=True))


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Split the rows into chunks, and return them in another order. Rows after the last chunk stay.

    Args:
        inp: [rows, hidden].
        split_sizes: The rows in each chunk.
        sorted_index: The chunks' indices, in their new order.
    """
    return inp.index_select(0, _chunk_order(inp, split_sizes, sorted_index))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the rows and their probabilities, both in the order of `moe_sort_chunks_by_index`.

    Args:
        inp, split_sizes, sorted_index: As in that function.
        probs: One for each row.
    """
    _require_shape("probs", probs, len(inp))
    order = _chunk_order(inp, split_sizes, sorted_index)
    return inp.index_select(0, order), probs.index_select(0, order)
