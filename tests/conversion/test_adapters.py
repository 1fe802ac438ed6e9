"""Layers that spell a linear map in their own way, users' adapters, and layers that a parent passes by."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import octavo
from octavo.conversion import adapters
from tests.support import layers
from tests.support.checks import assert_all_same, assert_same_bits
from tests.support.layers import batch, forward_backward

DOUBLE = False


def subclass(forward, bias=True):
    torch.manual_seed(0)
    return type("Mine", (nn.Linear,), {"forward": forward, "extra": False})(48, 32, bias)


def falcon(self, hidden):
    y = hidden @ self.weight.T
    return y if self.bias is None else y + self.bias


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "forward",
    [
        falcon,
        lambda self, x: nn.Linear.forward(self, x),
        lambda self, x: F.linear(x, self.weight, bias=self.bias),
        lambda self, x: F.linear(
            x, self.weight.type_as(x), None if self.bias is None else self.bias.to(x.dtype)
        ),
    ],
)
def test_a_subclass_that_is_only_the_linear_map_is_converted(forward, bias):
    layer = octavo.convert(subclass(forward, bias), "mxfp8")
    assert_all_same(
        forward_backward(layer, batch(0)), forward_backward(layers.layer("mxfp8", bias=bias), batch(0))
    )
    assert type(octavo.revert(layer)).forward is forward


def test_a_subclass_keeps_its_keyword_and_its_cast_of_the_weight():
    layer = octavo.convert(subclass(lambda self, h: F.linear(h, self.weight.to(dtype=h.dtype)), bias=False))
    assert layer(h=batch(0).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x @ self.weight.T,  # without its bias
        lambda self, x: falcon(self, x).relu(),
        lambda self, x: F.linear(x.float(), self.weight, self.bias),
        lambda self, x: F.linear(x, self.weight, self.bias) + self.bias,
        lambda self, x: F.linear(x, self.weight.detach(), self.bias),
        lambda self, x: F.linear(x, self.weight, None if self.extra else self.bias),
        lambda self, x: F.linear(x, self.weight, None if self.training else self.bias),
        lambda self, x: F.linear(x + x if DOUBLE else x, self.weight, self.bias),
        lambda self, x, plain=True: F.linear(x, self.weight, self.bias if plain else None),
    ],
)
def test_a_subclass_that_does_more_or_could_is_left_alone(forward):
    with pytest.warns(UserWarning, match="Nothing was converted"):
        assert (
            octavo.summary(octavo.convert(subclass(forward))).layers[0].reason == "Mine has its own forward"
        )


@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_gpt2s_conv1d_is_a_linear_layer_transposed(recipe):
    utilities = pytest.importorskip("transformers.pytorch_utils")
    linear, conv = layers.layer(recipe), utilities.Conv1D(32, 48)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    y, grad_x, grad_w, grad_bias = forward_backward(octavo.convert(conv, recipe), batch(0))
    assert_all_same([y, grad_x, grad_w.T, grad_bias], forward_backward(linear, batch(0)))


class LowRank(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.down, self.up = (nn.Parameter(model[index].weight.detach().T) for index in range(2))

    def forward(self, x):
        return x @ self.down @ self.up


class LowRankAdapter(octavo.LayerAdapter, converts=LowRank, weights=["down", "up"]):
    def forward(self, x):
        return self.linear("up", self.linear("down", x, self.down.T), self.up.T)


def test_a_users_adapter_gives_each_weight_its_own_state():
    expected = nn.Sequential(nn.Linear(48, 8, bias=False), nn.Linear(8, 48, bias=False))
    model = octavo.convert(LowRank(copy.deepcopy(expected)), "fp8-delayed")
    octavo.convert(expected, "fp8-delayed")
    for each in (model, expected):
        layers.train(each, layers.sgd(each), range(3))
    assert_all_same(octavo.scaling_state(model).values(), octavo.scaling_state(expected).values())
    assert {"down.scales", "up.scales"} <= octavo.scaling_state(model).keys()
    assert_same_bits(pickle.loads(pickle.dumps(model))(batch(0)), expected(batch(0)))
    assert (octavo.summary(model).coverage, type(octavo.revert(model))) == (1, LowRank)


@pytest.mark.parametrize(
    ("options", "body", "message"),
    [
        ({}, {"forward": falcon}, "needs converts="),
        ({"converts": int}, {"forward": falcon}, "needs converts="),
        ({"converts": LowRank, "weights": "up"}, {"forward": falcon}, "must list"),
        ({"converts": LowRank}, {}, "needs a forward"),
    ],
)
def test_a_bad_adapter_is_refused_and_not_registered(options, body, message):
    before = list(adapters.ADAPTERS)
    with pytest.raises(octavo.OctavoError, match=message):
        type("Bad", (octavo.LayerAdapter,), body, **options)
    assert before == adapters.ADAPTERS


class Peeking(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.both, self.inspected, self.handed_on = (nn.Linear(8, 8) for _ in range(4))

    def helper(self, x):
        return x @ self.read.weight + self.both(x) @ self.both.weight

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(
            self.handed_on, self.helper(x.to(self.inspected.weight.dtype))
        )


class Inheriting(Peeking):
    def forward(self, x):
        return super().forward(x)


def bypassed(model):
    return [layer.name for layer in octavo.summary(model).layers if layer.bypassed]


def test_summary_flags_a_layer_that_is_read_and_never_called():
    model = octavo.convert(Inheriting())
    assert (bypassed(model), octavo.summary(model).coverage) == (["read"], 0.75)
    assert "bypassed: Inheriting reads its weight" in str(octavo.summary(model))
    assert bypassed(octavo.convert(nn.MultiheadAttention(8, 2))) == []
    assert bypassed(octavo.convert(nn.MultiheadAttention(8, 2), skip=lambda name, _: not name)) == [
        "out_proj"
    ]


def test_the_flagged_layers_of_mamba_are_those_that_never_run():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=20, hidden_size=16, num_hidden_layers=1, state_size=4)
    model = octavo.convert(transformers.MambaModel(config), "fp8-delayed").train()
    model(torch.randint(20, (2, 5)), use_cache=False)
    amaxes = {
        key: value for key, value in octavo.scaling_state(model).items() if key.endswith("forward_amax")
    }
    assert bypassed(model) == [key.removesuffix(".forward_amax") for key in amaxes if not amaxes[key].any()]
    assert "layers.0.mixer.dt_proj" in bypassed(model)


def test_a_layer_pickled_with_a_single_scaling_opens():
    layer = layers.layer("fp8-delayed")
    layers.train(layer, layers.sgd(layer), range(2))
    state, opened = copy.deepcopy(layer.__getstate__()), object.__new__(type(layer))
    (state["_scaling"],) = state.pop("_scalings")
    opened.__setstate__(state)
    assert_all_same(octavo.scaling_state(opened), octavo.scaling_state(layer))
