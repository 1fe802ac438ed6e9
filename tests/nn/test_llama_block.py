"""A Llama block through activation checkpointing, torch.compile, two ranks and a resume."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.training.model import SIZES, Block
from tests.support import layers, ranks
from tests.support.checks import assert_all_same, relative_error, run_python
from tests.support.layers import sgd, train
from tests.support.process_group import PASSED, shared_outcomes

SHAPE = (2, 20, 128)


def block(recipe):
    torch.manual_seed(0)
    return octavo.convert(Block(SIZES["tiny"]), recipe)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_block_equals_eager_bit_for_bit(recipe, recompute):
    eager, traced = block(recipe), block(recipe)
    call = functools.partial(checkpoint, traced, use_reentrant=False) if recompute else traced
    compiled = torch.compile(lambda x: call(x), fullgraph=True, backend="aot_eager")
    results = train(traced, sgd(traced), [0], call=compiled, shape=SHAPE)
    with torch.compiler.set_stance("fail_on_recompile"):
        results += train(traced, sgd(traced), [1, 2], call=compiled, shape=SHAPE)
    assert_all_same(results, train(eager, sgd(eager), range(3), shape=SHAPE))
    assert_all_same(octavo.scaling_state(traced), octavo.scaling_state(eager))


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
def test_inductor_keeps_the_state_of_a_layer_called_twice(recipe):
    eager, traced = layers.layer(recipe, 48, 48), layers.layer(recipe, 48, 48)
    compiled = torch.compile(lambda x: traced(traced(x)), fullgraph=True)
    expected = train(eager, sgd(eager), range(3), call=lambda x: eager(eager(x)))
    assert max(map(relative_error, train(traced, sgd(traced), range(3), call=compiled), expected)) < 1e-5
    assert_all_same(octavo.scaling_state(torch.compile(traced)), octavo.scaling_state(eager))


@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_changing_token_counts_compile_once(recipe):
    eager, traced = layers.layer(recipe), layers.layer(recipe)
    compiled = torch.compile(traced, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, tokens in enumerate((200, 7, 64, 17, 129)):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = train(traced, sgd(traced), [step], call=compiled, shape=(tokens, 48))
        assert_all_same(results, train(eager, sgd(eager), [step], shape=(tokens, 48)))


@pytest.mark.parametrize("recipe", octavo.RECIPES)
def test_changing_token_counts_need_a_fixed_set_of_kernels(recipe, monkeypatch):
    from octavo.kernels.cpu import launch

    layer = layers.layer(recipe)
    for tokens in (1, 16, 17):
        train(layer, sgd(layer), [0, 1], shape=(tokens, 48))
    monkeypatch.setattr(launch, "compile_function", None)
    for tokens in (2, 15, 32, 33, 128, 301):
        assert all(part.isfinite().all() for part in train(layer, sgd(layer), [2], shape=(tokens, 48)))


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    return shared_outcomes(ranks, request, tmp_path_factory)


@pytest.mark.parametrize("case", ranks.CASES)
def test_two_ranks(case, outcomes):
    if outcomes[case] != PASSED:
        pytest.fail(outcomes[case], pytrace=False)


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_checkpoint_may_run_twice_before_backward(recipe, backend):
    eager, traced = layers.layer(recipe, 48, 48), layers.layer(recipe, 48, 48)
    compiled = torch.compile(
        lambda x: checkpoint(traced, x, use_reentrant=False), fullgraph=True, backend=backend
    )
    expected = train(eager, sgd(eager), range(3), call=lambda x: eager(eager(x)))
    assert_all_same(train(traced, sgd(traced), range(3), call=lambda x: compiled(compiled(x))), expected)
    assert_all_same(octavo.scaling_state(traced), octavo.scaling_state(eager))


@pytest.mark.gpu
def test_reduce_overhead_mode_trains_and_records_in_a_fresh_process():
    run_python("""
        import torch, octavo
        from tests.support import layers
        model = layers.mlp("fp8-delayed").cuda()
        compiled, optimizer = torch.compile(model, mode="reduce-overhead"), layers.sgd(model)
        for step in range(5):
            optimizer.zero_grad()
            compiled(torch.full((32, 48), step + 1.0, device="cuda")).sum().backward()
            optimizer.step()
        assert octavo.scaling_state(model)["0.input_history"][:5].tolist() == [5, 4, 3, 2, 1]
    """)
