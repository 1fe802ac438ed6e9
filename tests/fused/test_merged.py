"""`merge_projections`, `keep_weight_casts` and a converted head under `fuse_loss`."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import octavo
from octavo.bench.layers import saved_bytes
from octavo.integrations.recipe_state import RecipeState
from octavo.ops import cross_entropy
from tests.support.cases import QUANTISED
from tests.support.checks import SAMPLES, assert_all_same, cpu_casts, node_names, relative_error

transformers = pytest.importorskip("transformers")

from tests.support.models import joined, loss_and_gradients, tiny_model, tokens  # noqa: E402


class ThreeWayAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj = nn.Linear(24, 20), nn.Linear(24, 7, bias=False)
        self.v_proj = nn.Linear(24, 9)
        self.k_proj.weight.data *= 3

    def forward(self, x, other=None):
        source = x if other is None else other
        return torch.cat([self.q_proj(x).mul_(1), self.k_proj(source), self.v_proj(source)], -1)


def rounded(x, dtype):
    """Under one scale for the tensor, by PyTorch's own conversion."""
    scale = torch.finfo(dtype).max / x.detach().abs().max()
    return (x.detach() * scale).to(dtype).double() / scale


def gemms(y):
    return node_names(y)["_LinearFunctionBackward"]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("recipe", ["fp8", "fp8-delayed"])
def test_siblings_are_one_gemm_under_one_scale(anywhere, recipe, keep):
    stock, x, g = ThreeWayAttention(), torch.randn(3, 5, 24), torch.randn(3, 5, 36)
    model = octavo.convert(
        copy.deepcopy(stock).to(anywhere), recipe, merge_projections=True, keep_weight_casts=keep
    )
    assert list(model.state_dict()) == list(stock.state_dict())
    w = rounded(torch.cat([layer.weight for layer in stock.children()]), torch.float8_e4m3fn)
    rows, pull = rounded(x, torch.float8_e4m3fn), rounded(g, torch.float8_e5m2)
    bias = torch.cat([stock.q_proj.bias, torch.zeros(7), stock.v_proj.bias])
    for _ in range(2):  # the second pass takes its scales from the histories
        leaf = x.to(anywhere, copy=True).requires_grad_()
        y = model(leaf)
        assert gemms(y) == 1
        model.zero_grad()
        y.backward(g.to(anywhere))
        assert relative_error(y, rows @ w.T + bias) < 1e-3
        assert relative_error(leaf.grad, pull @ w) < 1e-3
        for_weights = torch.cat([layer.weight.grad for layer in model.children()])
        assert relative_error(for_weights, pull.flatten(0, 1).T @ rows.flatten(0, 1)) < 1e-3
        assert relative_error(model.v_proj.bias.grad, g.sum((0, 1))[27:]) < 1e-5
        octavo.step(model)


def test_what_reads_another_input_or_differs_stays_apart():
    model, x = octavo.convert(ThreeWayAttention(), "fp8", merge_projections=True), torch.randn(3, 5, 24)
    apart = octavo.convert(copy.deepcopy(model), "fp8")
    assert torch.equal(model(x, x + 1), apart(x, x + 1))
    model.k_proj.requires_grad_(False)
    assert torch.equal(model(x), apart(x))
    assert "its projections are not merged, as they differ" in str(octavo.summary(model))
    with pytest.warns(UserWarning, match="merge_projections found no"):
        octavo.convert(nn.Sequential(nn.Linear(4, 4)), "fp8", merge_projections=True)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Bert"])
def test_models_run_fewer_gemms_and_follow_float64(family, fuse):
    exact = joined(loss_and_gradients(tiny_model(family).double(), tokens())[1:])
    errors, counts = [], []
    for merged in (False, True):
        model = octavo.convert(tiny_model(family), "mxfp8", fuse=fuse, merge_projections=merged)
        for name, module in model.named_modules():
            if name.endswith("self_attn"):
                module.register_forward_hook(lambda *_: None)
        counts.append(gemms(model(tokens()).logits))
        errors.append(relative_error(joined(loss_and_gradients(model, tokens())[1:]), exact))
    assert counts[0] - counts[1] == (4 if family == "Bert" else 6)
    assert errors[1] < 1.3 * errors[0]


def test_the_monitor_reports_the_weight_scale_that_siblings_share():
    model, records = octavo.convert(ThreeWayAttention(), "fp8", merge_projections=True), []
    with octavo.Monitor(model, callback=records.append) as monitor:
        model(torch.randn(3, 24)).sum().backward()
        monitor.step()
    shared = 448 / model.k_proj.weight.abs().max().item()
    assert records[0]["layers"]["v_proj"]["weight"]["scale"] == pytest.approx(shared)


def test_compiled_code_merges_too():
    model, x = octavo.convert(ThreeWayAttention(), "fp8", merge_projections=True), torch.randn(3, 5, 24)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_all_same(
        *([y, *torch.autograd.grad(y.square().sum(), model.parameters())] for y in (compiled(x), model(x)))
    )


def test_a_recipe_state_restores_both_options():
    stored = json.loads((SAMPLES / "recipe-state-v2.json").read_text())
    model = ThreeWayAttention()
    RecipeState(model).load_state_dict(stored)
    assert gemms(model(torch.randn(2, 24))) == 1
    assert RecipeState(model).state_dict()["fusion"] == stored["fusion"]
    assert stored["fusion"]["keep_weight_casts"]


@pytest.mark.parametrize("recipe", QUANTISED)
def test_a_kept_weight_cast_changes_no_bit(recipe):
    kept, recast = (
        octavo.convert(tiny_model("Llama"), recipe, keep_weight_casts=keep) for keep in (True, False)
    )
    assert_all_same(loss_and_gradients(kept, tokens()), loss_and_gradients(recast, tokens()))


def test_a_kept_weight_cast_costs_a_byte_a_weight_and_spares_a_cast(monkeypatch):
    x, seen = torch.randn(8, 64, requires_grad=True), {}
    for keep in (False, True):
        model = octavo.convert(nn.Sequential(nn.Linear(64, 32)), "fp8", keep_weight_casts=keep)
        model(x).sum().backward()
        with monkeypatch.context() as patch:
            shapes = cpu_casts(patch)
            model(x).sum().backward()
        seen[keep] = shapes.count((32, 64)), saved_bytes(model, x)
    assert (seen[False][0], seen[True][0]) == (2, 1)
    assert seen[True][1] - seen[False][1] == 64 * 32 + 4


@pytest.mark.parametrize("recipe", ["fp8", "fp8-delayed"])
def test_a_converted_head_computes_its_logits_once(anywhere, monkeypatch, recipe):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 16)
    model = tiny_model("Llama", num_hidden_layers=0).to(anywhere)
    octavo.convert(model, "fp32", overrides={"lm_head": recipe}, fuse_loss=True)
    ids, hidden = tokens().to(anywhere), []
    model.model.norm.register_forward_hook(lambda _, __, y: hidden.append(y))
    loss = model(ids, labels=ids).loss
    assert node_names(loss)["_HeadLossFunctionBackward"] == 1
    for_x, for_w = torch.autograd.grad(loss, [hidden[0], model.lm_head.weight])

    w, target = (
        rounded(model.lm_head.weight.cpu(), torch.float8_e4m3fn),
        F.pad(tokens(), (0, 1), value=-100)[:, 1:],
    )
    total, expected_x, expected_w = 0, [], 0
    for x, own in zip(hidden[0].cpu().flatten(0, 1).split(16), target.flatten().split(16), strict=True):
        x = rounded(x, torch.float8_e4m3fn)
        logits = (x @ w.T).requires_grad_()
        share = F.cross_entropy(logits, own, reduction="sum") / 24
        g = rounded(torch.autograd.grad(share, logits)[0].float(), torch.float8_e5m2)
        total, expected_w = total + share, expected_w + g.T @ x
        expected_x.append(g @ w)
    assert relative_error(loss, total) < 1e-4
    assert relative_error(for_x.flatten(0, 1), torch.cat(expected_x)) < 2e-3
    assert relative_error(for_w, expected_w) < 2e-3


@pytest.mark.parametrize("recipe", ["bf16", *QUANTISED])
def test_a_head_in_any_recipe_is_as_close_to_float64_as_when_it_is_called(recipe):
    exact, errors = loss_and_gradients(tiny_model("Llama").double(), tokens()), []
    for wanted in (False, True):
        model = octavo.convert(tiny_model("Llama"), "fp32", overrides={"lm_head": recipe}, fuse_loss=wanted)
        found = loss_and_gradients(model, tokens())
        errors.append(
            [relative_error(found[0], exact[0]), relative_error(joined(found[1:]), joined(exact[1:]))]
        )
    assert errors[1][0] == pytest.approx(errors[0][0], abs=1e-6)
    assert errors[1][1] < 1.3 * errors[0][1]
