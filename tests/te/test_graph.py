"""`make_graphed_callables` against the same modules run eagerly, and against float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import octavo
import octavo.te as te
from tests.support.checks import assert_all_same, relative_error
from tests.support.simulated_graphs import simulated_graphs

DELAYED = te.recipe.DelayedScaling(amax_history_len=4)
pytestmark = pytest.mark.filterwarnings("ignore:These modules are not on a GPU")


@pytest.fixture
def simulated(monkeypatch):
    with simulated_graphs(monkeypatch):
        yield


@pytest.fixture(params=["eager", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    return "cuda" if request.param == "cuda" else "cpu"


def mlp(place="cpu"):
    layers = te.Linear(32, 32, device=place), nn.BatchNorm1d(32), te.LayerNormMLP(32, 64, device=place)
    return nn.Sequential(*layers).to(place)


def batch(seed, place="cpu"):
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(seed)) * (1 + seed)
    return x.to(place).requires_grad_()


def train(model, recipe, steps, place="cpu"):
    """Everything that some steps of two micro-batches each compute."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for step in steps:
        optimizer.zero_grad()
        for x in (batch(2 * step, place), batch(2 * step + 1, place)):
            with te.autocast(recipe=recipe):
                y = model(x)
            y.square().mean().backward()
            seen += [y.clone(), x.grad]
        optimizer.step()
    return [*seen, *copy.deepcopy([*model.state_dict().values(), *octavo.scaling_state(model).values()])]


@pytest.mark.parametrize("recipe", [DELAYED, te.recipe.NVFP4BlockScaling()], ids=["delayed", "stochastic"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_graphed_training_has_the_bits_of_eager_training(place, recipe, steps_before):
    model = mlp(place)
    plain = copy.deepcopy(model)
    for each in (model, plain) if steps_before else ():
        train(each, recipe, [7], place)
    assert te.make_graphed_callables(model, (batch(9, place),), enabled=True, recipe=recipe) is model
    assert_all_same(train(model, recipe, range(3), place), train(plain, recipe, range(3), place))


def test_a_replay_runs_no_python_and_follows_new_weights_and_evaluations(simulated):
    model, calls = mlp(), []
    plain = copy.deepcopy(model)
    model[0].register_forward_hook(lambda *_: calls.append(1))
    te.make_graphed_callables(model, (batch(9),), 2, fp8_enabled=True, fp8_recipe=DELAYED)
    results = []
    for each in (model, plain):
        results.append(train(each, DELAYED, [0]))
        with torch.no_grad():
            each[0].weight *= 100  # the old scale would clip it
        results[-1] += train(each, DELAYED, [1])
        with te.autocast(recipe="mxfp8"):  # this replaces the scaling state that the graph holds
            results[-1].append(each.eval()(batch(5)))
        results[-1] += train(each.train(), DELAYED, [2, 3])
    assert_all_same(*results)
    assert len(calls) == 4  # two warm-up passes, the capture and the evaluation


@pytest.mark.parametrize("is_held", [False, True], ids=["bf16", "codes"])
def test_a_replay_adds_to_main_grad_as_in_eager_code(place, is_held):
    with te.quantized_model_init(is_held, DELAYED):
        layer = te.LayerNormMLP(
            32, 64, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16, device=place
        )
    inputs, results = [batch(seed, place).detach().bfloat16() for seed in range(5)], []
    for each in (copy.deepcopy(layer), layer):
        optimizer = te.optimizers.FusedAdam(each.parameters(), master_weights=True, use_decoupled_grad=True)
        for own in each.parameters():
            own.decoupled_grad = own.main_grad = torch.ones(own.shape, device=place)
        if each is layer:
            keywords = {"sample_kwargs": {"is_first_microbatch": True}, "cache_quantized_params": True}
            te.make_graphed_callables(layer, (inputs[4],), enabled=True, recipe=DELAYED, **keywords)
        for step, x in enumerate(inputs[:4]):
            with te.autocast(recipe=DELAYED):
                each(x, is_first_microbatch=step % 2 == 0 if each is layer else None).sum().backward()
            if step % 2:
                optimizer.step()
        results.append([own.main_grad if own.grad is None else own.grad for own in each.parameters()])
    assert_all_same(*results)


def test_a_new_main_grad_or_a_different_first_microbatch_raises(simulated):
    layer = te.Linear(32, 32, fuse_wgrad_accumulation=True, device="cpu")
    layer.weight.main_grad = torch.zeros(32, 32)
    te.make_graphed_callables(layer, (batch(9),), sample_kwargs={"is_first_microbatch": False})
    with pytest.raises(octavo.OctavoError, match="with False and is called with True"):
        layer(batch(0), is_first_microbatch=True)
    layer.weight.main_grad = torch.zeros(32, 32)
    with pytest.raises(octavo.OctavoError, match="main_grad was moved"):
        layer(batch(0), is_first_microbatch=False)


def test_warm_up_draws_no_random_numbers(simulated):
    model = nn.Sequential(nn.Dropout(), nn.Linear(32, 4))
    before = torch.get_rng_state()
    te.make_graphed_callables(model, (batch(0),))
    assert torch.equal(torch.get_rng_state(), before)
    assert all(own.grad is None for own in model.parameters())


class Keywords(nn.Module):
    def __init__(self, place="cpu"):
        super().__init__()
        self.linear = te.Linear(32, 32, device=place)

    def forward(self, x, power, shift=None, mode="plain", mask=None, is_first_microbatch=None):
        return {"y": self.linear(x) ** power + (shift[0] if mode == "shifted" else 0), "extra": None}


def test_keywords_constants_and_tuples_of_modules_against_float64(place):
    first, second, sample = Keywords(place), Keywords(place), batch(9, place)
    keywords = {"mode": "shifted", "shift": [sample], "is_first_microbatch": True}
    te.make_graphed_callables((first, second), ((sample, 2), (sample, 1)), sample_kwargs=(keywords, {}))
    x, shift = batch(1, place), batch(2, place)
    hidden = first(x, 2, mask=None, shift=[shift], mode="shifted", is_first_microbatch=False)
    y = second(hidden["y"], 1)["y"]
    leaves = [x, shift, *first.parameters(), *second.parameters()]
    wide = [own.detach().double().requires_grad_() for own in leaves]
    expected = F.linear(F.linear(wide[0], *wide[2:4]) ** 2 + wide[1], *wide[4:])
    assert hidden["extra"] is None
    assert relative_error(y, expected) < 1e-5
    grads = torch.autograd.grad(y.sum(), leaves), torch.autograd.grad(expected.sum(), wide)
    assert max(map(relative_error, *grads)) < 1e-5


def test_each_module_has_its_own_enabled(place):
    layers, x = (te.Linear(32, 32, device=place), te.Linear(32, 32, device=place)), batch(0, place)
    with te.autocast(recipe=DELAYED):
        expected = [layers[0](x), F.linear(x, layers[1].weight, layers[1].bias)]
    te.make_graphed_callables(layers, ((batch(1, place),),) * 2, enabled=(True, False), recipe=DELAYED)
    with te.autocast(recipe=DELAYED):
        assert_all_same([layer(x) for layer in layers], expected)


def test_an_inference_graph_keeps_torch_autocast_and_may_write_to_its_input(place):
    class Step(te.Linear):
        def forward(self, x):
            return x.copy_(super().forward(x)).argmax(1)

    layer, buffer = Step(32, 32, device=place).eval(), torch.zeros(16, 32, device=place)
    with torch.no_grad(), torch.autocast(place, torch.bfloat16, cache_enabled=False):
        expected = batch(0, place)
        tokens = [layer(expected) for _ in range(2)]
        te.make_graphed_callables(layer, (buffer,))
    with torch.no_grad():
        buffer.copy_(batch(0))
        assert_all_same([*[layer(buffer).clone() for _ in range(2)], buffer], [*tokens, expected])


def small_transformer(place, **options):
    return te.TransformerLayer(32, 64, 2, hidden_dropout=0, attention_dropout=0, device=place, **options)


def test_a_transformer_layer_trains_as_in_eager_code(simulated):
    model = nn.Sequential(nn.Unflatten(0, (8, 2)), small_transformer("cpu"))
    plain = copy.deepcopy(model)
    te.make_graphed_callables(model, (batch(9),), 1, enabled=True, recipe=DELAYED)
    assert_all_same(train(model, DELAYED, range(2)), train(plain, DELAYED, range(2)))


@torch.no_grad()
def test_a_decoding_graph_follows_the_kv_cache(place):
    layer, x = small_transformer(place, attn_input_format="bshd").eval(), batch(0, place).view(2, 8, 32)
    rope, cache = te.RotaryPositionEmbedding(16)(8).to(place), te.InferenceParams(2, 8, 2, 16, torch.float32)
    expected = copy.deepcopy(layer).double()(x.double(), rotary_pos_emb=rope)
    keywords = {"inference_params": cache, "rotary_pos_emb": rope, "self_attn_mask_type": "padding_causal"}
    cache.pre_step({0: 1, 1: 1})
    te.make_graphed_callables(layer, (torch.ones_like(x[:, :1]),), sample_kwargs=keywords)
    cache.reset()
    for at in range(8):
        cache.pre_step({0: 1, 1: 1})
        assert relative_error(layer(x[:, [at]], **keywords), expected[:, [at]]) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "args", "kwargs", "message"),
    [
        (None, (batch(0).detach(), 2), {}, "called under no recipe"),
        ("fp8", (batch(0).detach(), 2), {}, "called under fp8"),
        (DELAYED, (batch(0).detach()[:1], 2), {}, r"shape \[1, 32\]"),
        (DELAYED, (batch(0), 2), {}, "requires_grad=True"),
        (DELAYED, (batch(0).detach(), 3), {}, "with 2 and is called with 3"),
        (DELAYED, (batch(0).detach(),), {}, "in that form"),
        (DELAYED, (batch(0).detach(), 2), {"mode": "shifted"}, "without 'mode'"),
    ],
)
def test_a_call_that_differs_from_the_capture_raises(simulated, recipe, args, kwargs, message):
    module = te.make_graphed_callables(Keywords(), (batch(9).detach(), 2), enabled=True, recipe=DELAYED)
    with te.autocast(recipe is not None, recipe=recipe), pytest.raises(octavo.OctavoError, match=message):
        module(*args, **kwargs)


def test_overwritten_activations_and_moved_weights_raise(simulated):
    layer = te.make_graphed_callables(te.Linear(32, 32, device="cpu"), (batch(9),))
    with pytest.raises(octavo.OctavoError, match="ran again before"):
        (layer(batch(0)).sum() + layer(batch(1)).sum()).backward()
    layer.weight.data = layer.weight.data.clone()
    with pytest.raises(octavo.OctavoError, match="graph the module again"):
        layer(batch(0))
    te.make_graphed_callables(layer, (batch(9),))
    assert relative_error(layer(batch(0)), batch(0).double() @ layer.weight.double().T) < 1e-5


def test_copies_and_reset_modules_run_eagerly_on_their_own_weights(simulated):
    layer = te.make_graphed_callables(te.Linear(32, 32, device="cpu"), (batch(9),))
    copies, x = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))], batch(0)[:3]
    layer.reset()
    for each in (*copies, layer):
        nn.init.normal_(each.weight)
        assert relative_error(each(x), x.double() @ each.weight.double().T) < 1e-5


def test_the_cpu_warns_that_there_is_no_graph():
    with pytest.warns(UserWarning, match="run eagerly"):
        te.make_graphed_callables(mlp(), (batch(0),))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"_order": [1, -1]}, "does not support _order"),
        ({"post_warmup_hook": print}, "does not support post_warmup_hook"),
        ({"enabled": True, "fp8_enabled": True}, "only one"),
        ({"enabled": (True, False)}, "one of each"),
        ({"sample_args": batch(0)}, "a tuple of sample_args"),
        ({"modules": torch.relu}, "takes an nn.Module"),
        ({"num_warmup_iters": 0}, "num_warmup_iters"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        te.make_graphed_callables(**{"modules": mlp(), "sample_args": (batch(0),)} | options)
