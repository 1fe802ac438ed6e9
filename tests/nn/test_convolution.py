import copy

import pytest
import torch
from torch import nn

import octavo
from octavo.kernels.cpu import convolution as cpu_convolution
from tests.support import layers, oracle
from tests.support.cases import UNUSUAL
from tests.support.checks import assert_all_same, relative_error
from tests.support.contractions import CONVOLUTIONS, assert_convolution_matches, convolution


@pytest.mark.parametrize("recipe", [*octavo.RECIPES, *UNUSUAL])
def test_every_recipe_convolves_the_dequantised_operands(recipe, device):
    for name in ("plain", "strided-dilated-grouped"):
        layer, x = convolution(name, UNUSUAL.get(recipe, recipe))
        assert_convolution_matches(layer.to(device), x)


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
@pytest.mark.parametrize("name", list(CONVOLUTIONS)[2:])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_padding_mode_and_rank(name, recipe, device):
    layer, x = convolution(name, recipe)
    assert_convolution_matches(layer.to(device), x)


@pytest.mark.parametrize("recipe", ["fp8", "int8", "fp8-block", "mxfp4", "exact-weight-gradient"])
def test_a_cpu_convolves_sample_by_sample_across_blocks_and_hadamard_transforms(recipe, monkeypatch):
    monkeypatch.setattr(cpu_convolution, "_ELEMENTS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_convolution, "_ELEMENTS_PER_WEIGHT", 0)
    assert_convolution_matches(*convolution("plain", UNUSUAL.get(recipe, recipe)))


LINEAR_MAPS = [
    (lambda: nn.Conv2d(40, 7, 1), (2, 40, 5, 3)),
    (lambda: nn.Conv2d(40, 7, 1, stride=2, padding=1), (2, 40, 5, 6)),
    (lambda: nn.Conv2d(3, 7, (4, 2), stride=(4, 2)), (2, 3, 9, 7)),
    (lambda: nn.Conv2d(3, 7, (1, 3), stride=(2, 3), padding=1, padding_mode="reflect"), (2, 3, 9, 7)),
]


@pytest.mark.parametrize(("build", "shape"), LINEAR_MAPS)
def test_pointwise_and_patch_convolutions_are_plain_gemms(build, shape):
    plain, x, cast = build(), layers.batch(0, *shape), octavo.recipe("mxfp8").forward.lhs
    padded = nn.functional.pad(
        x, plain._reversed_padding_repeated_twice, plain.padding_mode.replace("zeros", "constant")
    )
    patches = nn.functional.unfold(padded, plain.kernel_size, stride=plain.stride).mT.flatten(0, 1)
    expected = oracle.fake_quantized(patches, cast) @ oracle.fake_quantized(plain.weight.flatten(1), cast).T
    y = octavo.convert(copy.deepcopy(plain), "mxfp8")(x)
    assert relative_error(y.movedim(1, -1).flatten(0, 2), expected + plain.bias) < 1e-6
    results = layers.forward_backward(octavo.convert(copy.deepcopy(plain), "fp32"), x)
    assert max(map(relative_error, results, layers.forward_backward(plain, x))) < 1e-6


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_lies_as_pytorchs_does_and_strides_change_no_bit(size, layout):
    plain, x = nn.Conv2d(8, 6, size), layers.batch(0, 2, 8, 5, 7)
    layer, arranged = octavo.convert(copy.deepcopy(plain)), x.contiguous(memory_format=layout)
    assert layer(arranged).stride() == plain(arranged).stride()
    assert_all_same(layers.forward_backward(layer, arranged), layers.forward_backward(layer, x))
    layer(arranged.requires_grad_()).relu_().sum().backward()


def test_the_users_precision_switch_neither_applies_nor_changes():
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        assert_convolution_matches(*convolution("plain", "fp32"))
        assert torch.backends.mkldnn.conv.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 3, 5, 5), r"takes \[batch, 4, height, width\]"),
        (torch.ones(4, 5), r"takes \[batch, 4, height, width\]"),
        (torch.ones(2, 4, 2, 5), "smaller than the window"),
        (torch.ones(2, 4, 5, 5).long(), "floating-point"),
        (torch.ones(2, 4, 5, 5).double(), "convert one"),
        (torch.ones(2, 4, 5, 5, device="meta"), "move one"),
    ],
)
def test_bad_input_is_named(x, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.convert(nn.Conv2d(4, 4, 3))(x)
