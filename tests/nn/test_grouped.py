"""`GroupedLinear`, and `matmul`, whose batches are groups."""

import copy

import pytest
import torch

import octavo
from tests.support import layers, oracle
from tests.support.cases import UNUSUAL
from tests.support.checks import assert_all_same, assert_same_bits, relative_error
from tests.support.contractions import assert_grouped_matches


@pytest.mark.parametrize("recipe", [*octavo.RECIPES, *UNUSUAL])
def test_blocks_and_hadamard_transforms_restart_at_each_of_uneven_and_empty_groups(recipe, device):
    for sizes, features in (([0, 17, 130, 1, 0], (40, 33)), ([3], (7, 1))):
        layer = octavo.nn.GroupedLinear(len(sizes), *features, recipe=UNUSUAL.get(recipe, recipe))
        assert_grouped_matches(layer.to(device), sizes)


@pytest.mark.parametrize("recipe", ["fp8-rowwise", "fp8-block", "mxfp8", "int8"])
def test_without_a_tensor_scale_each_group_is_a_linear_layer(recipe):
    grouped, sizes = octavo.nn.GroupedLinear(3, 48, 40, bias=False, recipe=recipe), [5, 33, 9]
    x, g = layers.batch(0, 47, 48), layers.batch(1, 47, 40)
    y, grad_x, grad_w = layers.forward_backward(grouped, x, g, lambda x: grouped(x, sizes))
    for index, (*parts, rows, grad) in enumerate(
        zip(*(t.split(sizes) for t in (y, grad_x, x, g)), strict=True)
    ):
        single = layers.layer(recipe, 48, 40, bias=False)
        single.weight.data = grouped.weight.data[index]
        assert (
            max(map(relative_error, (*parts, grad_w[index]), layers.forward_backward(single, rows, grad)))
            < 1e-6
        )


def test_revert_skip_and_convert_reach_a_grouped_layer():
    layer, x = octavo.nn.GroupedLinear(2, 48, 8), layers.batch(0)
    rounded, plain = layer(x, (20, 4)), octavo.revert(copy.deepcopy(layer))
    expected = torch.cat(
        [x[:20] @ layer.weight[0].T + layer.bias[0], x[20:] @ layer.weight[1].T + layer.bias[1]]
    )
    torch.testing.assert_close(plain(x, (20, 4)), expected)
    assert [each.weights for each in octavo.summary(plain).layers] == [2 * 48 * 8]
    assert_same_bits(octavo.convert(plain)(x, torch.tensor([20, 4], dtype=torch.int32)), rounded)


@pytest.mark.parametrize(
    ("shape", "sizes", "message"),
    [
        ((5, 8), [2, 5], "add up to 7.*not its offset"),
        ((5, 8), [6, -1], "the least is -1"),
        ((5, 8), [5], "must be 2 integers"),
        ((5, 8), [2.0, 3.0], "must be 2 integers"),
        ((5, 8), torch.tensor([2.0, 3.0]), "must be 2 integers"),
        ((5, 7), [2, 3], r"\[rows, in\]"),
        ((1, 5, 8), [2, 3], r"\[rows, in\]"),
    ],
)
def test_bad_input_is_named_and_records_nothing(shape, sizes, message):
    layer = octavo.nn.GroupedLinear(2, 8, 4, recipe="fp8-delayed")
    before = octavo.scaling_state(layer)
    with pytest.raises(octavo.OctavoError, match=message):
        layer(torch.ones(shape), sizes)
    assert_all_same(octavo.scaling_state(layer), before)


def output_and_gradients(multiply, a, b):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    y = multiply(a, b)
    return y, *torch.autograd.grad(y, (a, b), layers.batch(2, y.numel()).view(y.shape).to(y))


@pytest.mark.parametrize(
    "shapes",
    [
        ((7,), (7,)),
        ((3, 7), (7,)),
        ((7,), (7, 5)),
        ((7,), (2, 7, 5)),
        ((2, 3, 7), (7, 5)),
        ((3, 7), (2, 7, 5)),
        ((2, 1, 3, 7), (4, 7, 5)),
        ((0, 3, 7), (0, 7, 5)),
        ((2, 0, 7), (2, 7, 5)),
        ((2, 3, 0), (2, 0, 5)),
    ],
)
def test_matmul_broadcasts_as_pytorch_does(shapes, device):
    a, b = (torch.randn(shape, device=device) for shape in shapes)
    results = output_and_gradients(lambda a, b: octavo.matmul(a, b, "fp32"), a, b)
    torch.testing.assert_close(results, output_and_gradients(torch.matmul, a, b))


@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_matmul_is_a_grouped_layer_without_state(recipe):
    a, b, layer = (
        layers.batch(0, 3, 20, 40),
        layers.batch(1, 3, 40, 17),
        octavo.nn.GroupedLinear(3, 40, 17, False, recipe=recipe),
    )
    results = output_and_gradients(lambda a, b: octavo.matmul(a, b, recipe), a, b)
    layer.weight.data = b.mT
    assert_same_bits(results[0].flatten(0, 1), layer(a.flatten(0, 1), [20] * 3))
    assert max(map(relative_error, results, output_and_gradients(torch.matmul, a, b))) < (
        0.3 if "4" in recipe else 0.08
    )


def test_matmul_rounds_along_the_summed_axis():
    a, b, cast = layers.batch(0, 2, 5, 70), layers.batch(1, 2, 70, 9), octavo.recipe("mxfp8").forward.lhs
    expected = [
        oracle.fake_quantized(x, cast) @ oracle.fake_quantized(w.T, cast).T for x, w in zip(a, b, strict=True)
    ]
    assert relative_error(octavo.matmul(a, b, "mxfp8"), torch.stack(expected)) < 1e-6


def test_matmuls_random_bits_follow_pytorchs_generator():
    def gradient(seed):
        torch.manual_seed(seed)
        return output_and_gradients(
            lambda a, b: octavo.matmul(a, b, "nvfp4"), layers.batch(0), layers.batch(1).T
        )[1]

    assert torch.equal(gradient(1), gradient(1))
    assert not torch.equal(gradient(1), gradient(2))


@pytest.mark.parametrize(
    ("a", "b", "recipe", "message"),
    [
        (torch.ones(2, 3), torch.ones(2, 3), "fp8", "Cannot multiply"),
        (torch.ones(2, 2, 3), torch.ones(3, 3, 2), "fp8", "Cannot multiply"),
        (torch.ones(()), torch.ones(1), "fp8", "Cannot multiply"),
        (torch.ones(2), [1, 1], "fp8", "two tensors"),
        (torch.ones(2), torch.ones(2), "fp9", "Unknown recipe"),
        (torch.ones(1, 2, 2), torch.ones(1, 2, 2).long(), "fp8", "floating-point"),
    ],
)
def test_matmul_names_bad_input(a, b, recipe, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.matmul(a, b, recipe)
