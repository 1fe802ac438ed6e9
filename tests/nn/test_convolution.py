import copy
import functools

import pytest
import torch
from torch import nn

import octavo
from octavo.kernels.cpu import convolution as cpu_convolution
from tests.support import layers, oracle
from tests.support.cases import UNUSUAL
from tests.support.checks import assert_all_same, relative_error
from tests.support.contractions import CONVOLUTIONS, assert_convolution_matches, convolution
from tests.support.sweeps import sweep


@pytest.mark.parametrize("recipe", [*octavo.RECIPES, *UNUSUAL])
def test_every_recipe_convolves_the_dequantised_operands(recipe, device):
    for name in ("plain", "strided-dilated-grouped"):
        layer, x = convolution(name, UNUSUAL.get(recipe, recipe))
        assert_convolution_matches(layer.to(device), x)


@pytest.mark.parametrize("recipe", sweep([*octavo.RECIPES, *UNUSUAL], usual=octavo.RECIPES))
def test_every_recipe_serves_3d_and_transposed_convolutions(recipe, device):
    for name in ("3d", "transposed-2d"):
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


@pytest.mark.parametrize("recipe", ["fp8-rowwise", "mxfp4"])
@pytest.mark.parametrize("budget", [1, 170])
@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if name.endswith("3d")])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_cpu_convolves_a_video_a_few_frames_at_a_time(name, budget, recipe, monkeypatch, threads):
    threads(1)
    monkeypatch.setattr(cpu_convolution, "_ELEMENTS_PER_THREAD", budget)
    monkeypatch.setattr(cpu_convolution, "_ELEMENTS_PER_WEIGHT", 0)
    assert_convolution_matches(*convolution(name, recipe))


def test_a_cpu_never_hands_pytorch_a_whole_video_to_unfold(monkeypatch, threads):
    def spy(gemm, a, b, bias=None):
        sizes.append(a.numel())
        return convolve(gemm, a, b, bias)

    threads(1)
    sizes, convolve, x = [], cpu_convolution.float32_convolution, torch.ones(1, 2, 40, 128, 128)
    monkeypatch.setattr(cpu_convolution, "float32_convolution", spy)
    layers.forward_backward(octavo.convert(nn.Conv3d(2, 2, 3), all_convolutions=True), x)
    assert max(sizes) <= x.numel() / 4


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


@pytest.mark.parametrize(
    "plain",
    [
        nn.Conv3d(40, 7, (1, 2, 3), (2, 2, 3), 1),
        nn.ConvTranspose1d(40, 7, 1),
        nn.ConvTranspose2d(40, 7, (2, 3), (2, 3), padding=(0, 2), output_padding=1),
        nn.ConvTranspose3d(40, 7, (1, 2, 2), (1, 2, 2), bias=False),
    ],
    ids=str,
)
def test_3d_and_transposed_patch_convolutions_are_plain_gemms(plain):
    x, cast = layers.batch(0, 2, 40, *(3, 4, 7)[-len(plain.stride) :]), octavo.recipe("int8").forward.lhs
    for recipe in ("fp32", "int8"):
        layer, exact = (
            octavo.convert(copy.deepcopy(plain), recipe, all_convolutions=True),
            copy.deepcopy(plain),
        )
        if recipe == "fp32":
            expected = layers.forward_backward(exact.double(), x.double())
            assert max(map(relative_error, layers.forward_backward(layer, x), expected)) < 1e-6
        elif plain.transposed:  # one scale for each pixel, and one for each out channel and tap
            rows = oracle.fake_quantized(x.movedim(1, -1).flatten(0, -2), cast)
            exact.double().weight.data = oracle.fake_quantized(plain.weight.flatten(1).T, cast).T.reshape(
                plain.weight.shape
            )
            assert relative_error(layer(x), exact(rows.view(x.movedim(1, -1).shape).movedim(-1, 1))) < 1e-6
        assert layer(x[:0]).shape == plain(x[:0]).shape


@pytest.mark.parametrize("size", [3, 4])
def test_output_size_sets_a_transposed_convolutions_output(size):
    plain, x = (
        nn.ConvTranspose2d(4, 6, size, stride=3, padding=1, output_padding=1),
        layers.batch(0, 2, 4, 3, 5),
    )
    layer = octavo.convert(copy.deepcopy(plain), "fp32", all_convolutions=True)
    for given, wanted in ((x, [size + 4, size + 12]), (x[0], torch.Size([6, size + 6, size + 11]))):
        actual, expected = (
            layers.forward_backward(
                own, given.to(own.weight), call=functools.partial(own, output_size=wanted)
            )
            for own in (layer, plain.double())
        )
        assert actual[0].shape == expected[0].shape
        assert max(map(relative_error, actual, expected)) < 1e-6
    with pytest.raises(octavo.OctavoError, match="valid sizes range"):
        layer(x, [40, 40])


def test_a_weight_that_a_transposed_convolution_shares_keeps_two_casts():
    down, up, x = nn.Conv2d(6, 6, 3), nn.ConvTranspose2d(6, 6, 3), layers.batch(0, 2, 6, 5, 5)
    up.weight = down.weight
    model = octavo.convert(nn.Sequential(down, up), all_convolutions=True)
    expected = model(x)
    with octavo.reuse_weight_casts():
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize("padding", [0, (2, 0), "valid", "same"])
def test_padding_that_is_changed_after_the_layer_was_built_applies(padding):
    plain, x = nn.Conv2d(4, 6, (3, 5), padding=1), layers.batch(0, 2, 4, 5, 5)
    plain.padding = padding
    torch.testing.assert_close(octavo.convert(copy.deepcopy(plain), "fp32")(x), plain(x))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("cls", [nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d])
def test_a_tuple_of_one_serves_every_axis(cls, size):
    extra = {"output_padding": (1,)} if "Transpose" in cls.__name__ else {}
    plain = cls(4, 6, size, (2,), (1,), dilation=(1,), **extra)
    x = layers.batch(0, 2, 4, *(4, 5, 7)[-len(plain.kernel_size) :])
    converted = octavo.convert(copy.deepcopy(plain), "fp32", all_convolutions=True)
    torch.testing.assert_close(converted(x), plain(x))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("cls", [nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d])
def test_the_output_lies_as_the_input_does_and_strides_change_no_bit(cls, size, channels_last):
    plain = cls(8, 6, size)
    x = layers.batch(0, 2, 8, *(4, 5, 7)[-len(plain.stride) :])
    layer = octavo.convert(copy.deepcopy(plain), all_convolutions=True)
    arranged = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.clone()
    y = layer(arranged)  # PyTorch's own 3-D layers keep this layout only where oneDNN or cuDNN runs them
    assert (y.movedim(1, -1) if channels_last else y).is_contiguous()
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


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Conv3d(4, 4, 3), (2, 3, 5, 5, 5), r"takes \[batch, 4, depth, height, width\]"),
        (nn.Conv3d(4, 4, 3), (4, 2, 5, 5), "smaller than the window"),
        (nn.ConvTranspose1d(4, 6, 3, groups=2), (2, 6, 5), r"takes \[batch, 4, length\]"),
        (nn.ConvTranspose1d(4, 4, 3, padding=3), (2, 4, 2), "leaves no output"),
        (nn.ConvTranspose1d(4, 4, 3, output_padding=1), (2, 4, 2), "less than its stride"),
        (nn.ConvTranspose1d(4, 4, 3), (2, 4, 0), "has no pixels"),
    ],
)
def test_bad_input_to_a_3d_or_transposed_convolution_is_named(layer, shape, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.convert(layer, all_convolutions=True)(torch.ones(shape))
