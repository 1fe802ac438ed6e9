"""Sorting tokens by expert, and padding their groups, against loops in float64."""

import pytest
import torch

import octavo
import octavo.te as te
from tests.support.checks import assert_all_same, relative_error

TOKENS, EXPERTS, CHOICES, HIDDEN = 11, 5, 3, 8


def routing(tokens=TOKENS):
    """Each token's choices, and the mask of them. The last expert gets no token."""
    index = torch.rand(tokens, EXPERTS - 1).argsort(1)[:, :CHOICES]
    return index.int(), torch.zeros(tokens, EXPERTS, dtype=torch.int32).scatter(1, index, 1)


def pairs(mask):
    return [(token, expert) for expert in range(EXPERTS) for token in range(len(mask)) if mask[token, expert]]


def leaves(*shapes):
    narrow = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return narrow, [own.detach().double().requires_grad_() for own in narrow]


def assert_close_with_gradients(y, narrow, expected, wide):
    g = torch.randn_like(y)
    ours, theirs = torch.autograd.grad(y, narrow, g), torch.autograd.grad(expected, wide, g.double())
    assert y.shape == expected.shape
    assert all(error < 1e-5 for error in map(relative_error, (y, *ours), (expected, *theirs)))


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize("rows", [-1, 33, 10, 40], ids=["counted", "exact", "dropped", "spare"])
def test_a_layer_of_experts(map_type, rows):
    (index, mask), (narrow, wide) = routing(), leaves((TOKENS, HIDDEN), (TOKENS, EXPERTS))
    (x, probs), kept = narrow, pairs(mask)[: rows if rows > 0 else None]
    by_mask = map_type == "mask"
    sorted_x, row_id_map = te.moe_permute(x, mask if by_mask else index, rows, map_type=map_type)
    assert torch.equal(
        sorted_x, torch.cat((x[[token for token, _ in kept]], torch.zeros(max(0, rows - 33), HIDDEN)))
    )
    # Spare rows may hold anything after a GEMM.
    outputs = (sorted_x + torch.arange(len(sorted_x))[:, None]).sin()
    outputs = outputs.masked_fill(torch.arange(len(outputs))[:, None] >= 33, torch.nan)
    y = te.moe_unpermute(
        outputs, row_id_map, probs if by_mask else probs.gather(1, index.long()), x.shape, map_type
    )
    expected = torch.zeros_like(wide[0])
    for row, (token, expert) in enumerate(kept):
        expected[token] += wide[1][token, expert] * (wide[0][token] + row).sin()
    y += 0  # the result may be changed in place
    assert_close_with_gradients(y, narrow, expected, wide)


def test_without_probabilities_an_index_map_restores_each_choice_by_itself():
    (index, mask), outputs = routing(), torch.randn(20, HIDDEN)
    row_id_map = te.moe_permute(torch.randn(TOKENS, HIDDEN), index, 20, map_type="index")[1]
    expected = torch.zeros(CHOICES, TOKENS, HIDDEN)
    for row, (token, expert) in enumerate(pairs(mask)[:20]):
        expected[index[token].tolist().index(expert), token] = outputs[row]
    assert torch.equal(te.moe_unpermute(outputs, row_id_map, map_type="index"), expected.flatten(0, 1))


@pytest.mark.parametrize("align", [None, 1, 4])
def test_probabilities_travel_with_their_tokens(align):
    mask, (narrow, wide) = routing()[1].bool(), leaves((TOKENS, HIDDEN), (TOKENS, EXPERTS))
    mask[0] = False
    counts, offsets = mask.sum(0), None
    if align is None:
        x, probs, row_id_map = te.moe_permute_with_probs(*narrow, mask, 30)
    else:
        x, probs, row_id_map, offsets, padded = te.moe_permute_and_pad_with_probs(
            *narrow, mask, counts, align
        )
        assert padded.tolist() == [-(-count // align) * align for count in counts.tolist()]
        assert (offsets is None) == (align == 1)
    groups = [(wide[0] * wide[1][:, [expert]])[mask[:, expert]] for expert in range(EXPERTS)]
    groups = [torch.cat((own, own.new_zeros(-len(own) % (align or 1), HIDDEN))) for own in groups]
    assert relative_error(x * probs[:, None], torch.cat(groups)) < 1e-6
    y = te.moe_unpermute(x * probs[:, None], row_id_map, pad_offsets=offsets)
    assert_close_with_gradients(y, narrow, wide[0] * (wide[1] * mask).sum(1, keepdim=True), wide)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_rows_are_summed_in_float32_and_rounded_once(place):
    x = torch.ones(1, 32, dtype=torch.bfloat16, device=place, requires_grad=True)
    rows, row_id_map = te.moe_permute(x, torch.ones(1, 300, device=place), 300)
    rows.sum().backward()  # in BF16, a count stops at 256
    assert x.grad.unique().tolist() == te.moe_unpermute(rows, row_id_map).unique().tolist() == [300]


@pytest.mark.parametrize("map_type", ["mask", "index"])
@pytest.mark.parametrize(
    ("place", "tokens"), [("cpu", 0), ("meta", TOKENS)], ids=["empty", "no-value-is-read"]
)
def test_shapes_alone_decide(map_type, place, tokens):
    routes = routing(tokens)[map_type == "mask"].to(place)
    x, probs = (
        torch.ones(tokens, width, device=place, requires_grad=True) for width in (HIDDEN, routes.shape[1])
    )
    rows, row_id_map = te.moe_permute(x, routes, 33, map_type=map_type)
    rows = te.moe_sort_chunks_by_index(rows, torch.tensor([tokens, 2 * tokens]), torch.tensor([1, 0]))
    te.moe_unpermute(rows, row_id_map, probs, map_type=map_type).sum().backward()
    assert (len(rows), x.grad.shape, probs.grad.shape) == (3 * tokens, x.shape, probs.shape)


def test_chunks_are_sorted_and_later_rows_stay():
    (narrow, wide), sizes, order = leaves((12, HIDDEN), (12,)), [3, 0, 5, 2], [2, 1, 3, 0]
    x, probs = te.moe_sort_chunks_by_index_with_probs(*narrow, torch.tensor(sizes), torch.tensor(order).int())
    chunks = (wide[0] * wide[1][:, None]).split([*sizes, 2])
    assert torch.equal(x, te.moe_sort_chunks_by_index(narrow[0], torch.tensor(sizes), torch.tensor(order)))
    assert_close_with_gradients(
        x * probs[:, None], narrow, torch.cat([chunks[at] for at in [*order, 4]]), wide
    )


@pytest.mark.parametrize(
    ("recipe", "padded"),
    [
        (te.recipe.DelayedScaling(), [16, 0, 48]),
        (te.recipe.Float8BlockScaling(), [16, 0, 48]),
        (te.recipe.MXFP8BlockScaling(), [32, 0, 64]),
        (te.recipe.NVFP4BlockScaling(), [128, 0, 128]),
        (None, [16, 0, 48]),
    ],
)
def test_padding_follows_the_recipe(recipe, padded, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    x, splits = torch.randn(36, HIDDEN, requires_grad=True), [3, 0, 33]
    with te.autocast(recipe is not None, recipe=recipe):
        y, sizes = te.Fp8Padding(3)(x, splits)
        back = te.Fp8Unpadding(3)(2 * y, splits)
    expected = torch.zeros(sum(padded), HIDDEN)
    expected[:3], expected[padded[0] :][:33] = x[:3], x[3:]
    assert sizes == padded
    assert_all_same([y, back, *torch.autograd.grad(back, x, x)], [expected, 2 * x, 2 * x])
    assert te.Fp8Padding(3, 3)(x, splits)[0] is x


def test_missing_rows_raise():
    rows, row_id_map = te.moe_permute(torch.randn(TOKENS, HIDDEN), routing()[1])
    with pytest.raises(RuntimeError, match="fewer rows"):
        te.moe_unpermute(rows[:-1], row_id_map)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, mask: te.moe_permute(x[1:], mask, 33), r"routing_map must have the shape \[10, any\]"),
        (lambda x, mask: te.moe_permute(x, mask, 33, map_type="masks"), "Did you mean 'mask'"),
        (lambda x, mask: te.moe_unpermute(*te.moe_permute(x, mask), map_type="index"), "not of the map_type"),
        (lambda x, mask: te.moe_unpermute(*te.moe_permute(x, mask), x), "merging_probs must"),
        (lambda x, mask: te.moe_unpermute(*te.moe_permute(x, mask), None, (3, 8)), "restore_shape must"),
        (lambda x, mask: te.moe_permute_and_pad_with_probs(x, mask, mask, mask[0], 4), "does not count"),
        (lambda x, mask: te.Fp8Padding(2)(x, [5, 5]), "stands for 10 rows"),
        (lambda x, mask: te.Fp8Unpadding(2, 4)(x, [5, 6]), "stands for 16 rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(octavo.OctavoError, match=message):
        call(torch.randn(TOKENS, HIDDEN), routing()[1])
