"""3-D and transposed convolutions convert only on request, and the other tools follow that choice."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import octavo
from octavo.tuning.tuning_plan import Choice
from tests.support.checks import relative_error
from tests.support.layers import batch, forward_backward

X = batch(0, 2, 4, 3, 4, 4)


class Causal(nn.Conv3d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3, padding=1)
        self.padding = (0, 1, 1)

    def forward(self, x, frames=2):
        return super().forward(functional.pad(x.to(self.weight.dtype), (0, 0, 0, 0, frames, 0)))


class Trimmed(nn.ConvTranspose3d):
    def forward(self, x):
        return super().forward(x)[:, :, :-1]


class Direct(nn.Conv3d):
    def forward(self, x):
        return functional.conv3d(x, self.weight)


class SometimesDirect(nn.Conv3d):
    def forward(self, x):
        return super().forward(x) if self.training else functional.conv3d(x, self.weight)


class Unbound(nn.ConvTranspose1d):
    def forward(self, x):
        return nn.ConvTranspose1d.forward(self, x)


class Standardised(nn.Conv3d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


def video(recipe=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(Causal(4), Trimmed(4, 2, 3, 2), nn.Conv3d(2, 2, 2), nn.Linear(8, 8))
    return model if recipe is None else octavo.convert(model, recipe, all_convolutions=True, **options)


def recipes(model):
    return [layer.recipe and layer.recipe.name for layer in octavo.summary(model).layers]


@pytest.mark.parametrize("options", [{}, {"overrides": {"*": "fp8"}}, {"overrides": {"2": "fp8"}}])
def test_without_the_option_they_stay_and_summary_says_how_to_ask(options):
    model = octavo.convert(video(), **options)
    assert [type(layer) for layer in model[:3]] == [Causal, Trimmed, nn.Conv3d]
    assert all("all_convolutions=True" in layer.reason for layer in octavo.summary(model).layers[:3])
    with pytest.raises(octavo.OctavoError, match="all_convolutions=True"):
        octavo.convert(model, strict=True)


def test_skip_and_overrides_apply_and_a_converted_layer_takes_a_later_recipe():
    model = video("fp8", skip="0", overrides={"1": "int8"})
    assert recipes(model) == [None, "int8", "fp8", "fp8"]
    assert recipes(octavo.convert(model, "mxfp8", skip="2")) == [None, "mxfp8", None, "mxfp8"]
    with pytest.raises(octavo.OctavoError, match="must be True or False"):
        octavo.convert(model, all_convolutions="3d")


def test_a_subclasss_own_forward_runs_around_the_low_precision_one():
    expected = forward_backward(video().double(), X.double())
    assert max(map(relative_error, forward_backward(video("fp32"), X), expected)) < 1e-5
    model, plain = video("fp8"), video()
    for layer, stock in zip(model[:2], plain, strict=False):
        assert 0.01 < relative_error(layer(X), stock(X)) < 0.1
    assert model[0](X, frames=4).shape[2] == 5
    assert octavo.summary(model, X).coverage == 1
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(X), model(X))
    assert list(map(type, octavo.revert(model))) == list(map(type, plain))


@pytest.mark.parametrize("cls", [Direct, SometimesDirect, Unbound, Standardised])
def test_a_subclass_that_could_convolve_by_itself_is_refused(cls):
    with pytest.raises(octavo.OctavoError, match=f"{cls.__name__} has its own"):
        octavo.convert(cls(2, 2, 3), all_convolutions=True, strict=True)


def test_a_recipe_state_converts_the_layers_that_were_converted():
    saved, model = video("fp8-delayed", skip="1"), video()
    octavo.integrations.RecipeState(model).load_state_dict(
        octavo.integrations.RecipeState(saved).state_dict()
    )
    assert recipes(model) == ["fp8-delayed", None, "fp8-delayed", "fp8-delayed"]


def test_tune_weighs_converted_ones_and_its_plan_converts_only_those():
    plan = octavo.tune(video("fp8", skip="1"), X, quiet=True)
    assert list(plan.overrides) == ["0", "2", "3"]
    assert not any("never" in (choice.reason or "") for choice in plan._layers.values())
    faster = {name: Choice(choice.shape, octavo.recipe("int8")) for name, choice in plan._layers.items()}
    model = octavo.TuningPlan(faster, {}).apply(video())
    assert recipes(model) == ["int8", None, "int8", "int8"]
    assert "all_convolutions=True" in octavo.summary(model).layers[1].reason


def test_validate_and_search_reach_them_once_they_are_converted():
    unreached = [
        own for own in octavo.validate(video(), "fp8", [X]).findings if own.kind == "unreached layer"
    ]
    assert [("all_convolutions" in own.message, "that way" in own.remedy) for own in unreached] == [
        (True, True)
    ] * 3
    report = octavo.validate(video("fp32"), "int8", [X])
    assert [(layer.name, layer.recipe) for layer in report.layers] == [(name, "int8") for name in "0123"]
    assert not [own for own in report.findings if own.kind == "unreached layer"]
    assert list(octavo.search(video(), [X], bits=6)) == ["3"]
    assert list(octavo.search(video("fp32"), [X], bits=6)) == list("0123")


def test_the_monitor_samples_them():
    model, records = video("fp8"), []
    with octavo.Monitor(model, callback=records.append, every=1) as monitor:
        for _ in range(2):
            (loss := model(X).square().mean()).backward()
            monitor.step(loss)
    assert list(records[-1]["layers"]) == list("0123")


def test_an_export_keeps_them_in_full_precision_and_packing_leaves_them_converted(tmp_path):
    model = video("fp8")
    with pytest.warns(UserWarning, match="have no packed form"):
        octavo.export(model, tmp_path / "export")
    assert torch.equal(octavo.load(tmp_path / "export", video())[:3](X), video()[:3](X))
    expected = model[:3](X)
    octavo.pack(model, "fp8")
    assert torch.equal(model[:3](X), expected)
