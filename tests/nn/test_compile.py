"""torch.compile with one graph, dynamic shapes and recomputation."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo
from tests.support.checks import assert_all_same, relative_error
from tests.support.contractions import AttentionOptions, assert_predicted_shapes_are_true, model_of
from tests.support.layers import batch, sgd, train
from tests.support.sweeps import sweep

LENGTHS = (11, 7, 16, 17, 64, 65, 3, 128, 33, 200)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Everything(nn.Module):
    def __init__(self, kinds, recipe):
        super().__init__()
        self.norm, self.first = nn.RMSNorm(48), nn.Linear(48, 48)
        self.parts = nn.ModuleList(model_of(kind) for kind in kinds)
        self.load_state_dict(
            self.state_dict() | {"first.weight": batch(9, 48, 48) / 7, "first.bias": batch(9, 48)}
        )
        octavo.convert(self, recipe, all_convolutions=True)

    def inner(self, x):
        x = self.first(self.norm(x))
        return torch.cat([x.flatten(), *(part(x).flatten() for part in self.parts)])

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def ten_steps(kinds, recipe, backend):
    eager, traced = Everything(kinds, recipe), Everything(kinds, recipe)
    compiled = torch.compile(traced, fullgraph=True, dynamic=True, backend=backend)
    optimizers = sgd(eager), sgd(traced)
    for step, length in enumerate(LENGTHS):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = train(traced, optimizers[1], [step], call=compiled, shape=(2, length, 48))
        yield actual, train(eager, optimizers[0], [step], shape=(2, length, 48))
        traced.load_state_dict(eager.state_dict())  # so that a difference in the last bit cannot grow
        octavo.load_scaling_state(traced, octavo.scaling_state(eager))


def assert_agree(steps):
    """A last bit of a compiled norm or softmax can move a value to the next code, but only now and then."""
    errors = torch.tensor([max(map(relative_error, *results)) for results in steps])
    assert errors.median() < 1e-5
    assert errors.max() < 2e-2


@pytest.mark.parametrize(
    "recipe", sweep(octavo.RECIPES, usual=["bf16", "fp8", "fp8-block", "mxfp6", "mxfp4"])
)
def test_every_recipe_compiles_once_for_ten_lengths(recipe):
    assert_agree(ten_steps([], recipe, "aot_eager"))


@pytest.mark.parametrize("recipe", ["fp8-rowwise", "nvfp4"])
def test_convolutions_and_groups_compile_once_for_ten_lengths(recipe):
    assert_agree(ten_steps(["convolution", "grouped"], recipe, "aot_eager"))


@pytest.mark.exhaustive
def test_3d_and_transposed_convolutions_compile_once_for_ten_lengths():
    assert_agree(ten_steps(["video"], "fp8-delayed", "aot_eager"))


@pytest.mark.parametrize("cls", sweep([nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d], usual=[nn.Conv1d]))
def test_a_patch_convolution_compiles_once_whether_or_not_its_stride_divides_the_size(cls):
    layer = octavo.convert(cls(4, 8, 3, 3), "mxfp8", all_convolutions=True)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, length in enumerate((12, 13, 17, 9)):
        x = batch(step, 2, 4, length, *(7, 10)[: layer.weight.ndim - 3]).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outputs = compiled(x), layer(x)
        assert_all_same(*([y, *torch.autograd.grad(y, (x, layer.weight), y.detach())] for y in outputs))


@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_the_compiler_is_told_the_true_shapes_for_every_recipe(recipe):
    assert_predicted_shapes_are_true(recipe, "cpu", "cpu")


def test_attention_compiles_once_for_ten_lengths(monkeypatch):
    monkeypatch.setattr(
        AttentionOptions, "forward", lambda self, x: self.layer(x, x, x, need_weights=False)[0]
    )
    assert_agree(ten_steps(["attention"], "fp8-delayed", "aot_eager"))


def test_inductor_compiles_once_for_ten_lengths():
    assert_agree(ten_steps(["convolution", "experts"], "fp8-delayed", "inductor"))


def test_compiled_code_records_what_eager_code_does():
    eager, traced = (Everything(["convolution", "grouped"], "fp8-delayed") for _ in range(2))
    eager.norm = traced.norm = nn.Identity()
    compiled = torch.compile(traced, fullgraph=True, backend="aot_eager")
    assert_all_same(
        train(traced, sgd(traced), range(3), compiled, (2, 9, 48)),
        train(eager, sgd(eager), range(3), None, (2, 9, 48)),
    )
    assert_all_same(octavo.scaling_state(traced), octavo.scaling_state(eager))


def test_matmul_compiles_and_tells_recipes_apart():
    def both(a, b, recipe):
        return octavo.matmul(a, b, recipe) + octavo.matmul(a, b[0], recipe)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    exact_forward = octavo.recipe("mxfp8", forward=octavo.Product())
    for recipe in ("fp8-delayed", "nvfp4", octavo.recipe("fp8-delayed", margin=3), exact_forward):
        for step, length in enumerate((9, 40)):
            a, b, results = batch(0, 2, length, 48).requires_grad_(), batch(1, 2, 48, 5).requires_grad_(), []
            for function in (compiled, both):
                torch.manual_seed(0)
                with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                    y = function(a, b, recipe)
                results.append((y, *torch.autograd.grad(y.square().sum(), (a, b))))
            assert_all_same(*results)
