"""Activations, micro-batches, `main_grad` and weights that are held as codes, against float64."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import octavo
import octavo.te as te
from octavo.ops import grouped, linear
from octavo.te import recipe as recipes
from tests.support.checks import assert_all_same, relative_error
from tests.support.gradients import outputs_and_gradients
from tests.support.oracle import fake_quantized

E4M3, E5M2 = octavo.Cast("e4m3"), octavo.Cast("e5m2")
BY_ROW = octavo.Cast("e4m3", (1, -1), "pow2")


def clamped(gate, up, limit=7, alpha=1.702, offset=1):
    gate = gate.minimum(torch.tensor(limit))
    return gate / (1 + (-alpha * gate).exp()) * (up.clip(-limit, limit) + offset)


@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("qgelu", None, lambda x: x / (1 + (-1.702 * x).exp())),
        ("qgeglu", None, lambda x: F.silu(1.702 * x[:, :12]) / 1.702 * x[:, 12:]),
        ("glu", None, lambda x: x[:, 12:] / (1 + (-x[:, :12]).exp())),
        ("clamped_swiglu", None, lambda x: clamped(x[:, :12], x[:, 12:])),
        (
            "clamped_swiglu",
            {"limit": 2.0, "alpha": 0.5, "glu_linear_offset": -1.0},
            lambda x: clamped(x[:, :12], x[:, 12:], 2, 0.5, -1),
        ),
    ],
)
def test_activations(name, options, formula):
    layer = te.LayerNormMLP(
        8, 12, activation=name, activation_params=options, init_method=lambda w: w.normal_(0, 2)
    )
    first, second, x = layer.fc1_weight.double(), layer.fc2_weight.double(), torch.randn(9, 8)
    expected = outputs_and_gradients(
        lambda x: formula(F.layer_norm(x, (8,)) @ first.T) @ second.T, x.double()
    )
    assert max(map(relative_error, outputs_and_gradients(layer, x), expected)) < 1e-5
    with te.autocast():
        assert 1e-3 < relative_error(layer(x), expected[0]) < 0.1


def test_parameters_of_another_activation_are_refused():
    with pytest.raises(octavo.OctavoError, match="only 'clamped_swiglu'"):
        te.LayerNormMLP(8, 8, activation_params={"limit": 1.0})


def test_the_parts_of_a_split_weight_share_one_scale():
    layer, x = te.Linear(16, 12, parameters_split={"a": 4, "b": 8}), torch.randn(5, 16)
    layer.a_weight.data *= 3.3
    with te.autocast(recipe=recipes.Float8CurrentScaling()):
        y = layer(x)
    whole = torch.cat([layer.a_weight, layer.b_weight])
    assert relative_error(y, fake_quantized(x, E4M3) @ fake_quantized(whole, E4M3).T) < 1e-6


LAYERS = {
    "Linear": lambda **options: te.Linear(32, 32, **options),
    "split": lambda **options: te.LayerNormLinear(32, 32, parameters_split=("a", "b"), **options),
    "MLP": lambda **options: te.LayerNormMLP(32, 64, checkpoint=True, **options),
    "grouped": lambda **options: te.GroupedLinear(2, 32, 32, **options),
}


def call(layer, x, **options):
    return layer(x, *[[1, len(x) - 1]] * isinstance(layer, te.GroupedLinear), **options)


@pytest.fixture
def weight_casts(monkeypatch):
    """Receives an entry whenever a weight is cast."""
    made = []
    for owner, name in ((linear, "_source"), (grouped._WeightCast, "_stacked")):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, stock=stock: made.append(None) or stock(*given))
    return made


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "recipe", [recipes.DelayedScaling(), recipes.MXFP8BlockScaling()], ids=["delayed", "mx"]
)
def test_later_microbatches_reuse_the_casts_of_the_first(kind, recipe, weight_casts):
    def train(layer, flags):
        torch.manual_seed(1)
        optimizer, results, casts = torch.optim.Adam(layer.parameters(), 0.01, fused=True), [], []
        for step in flags:
            for flag in step:
                weight_casts.clear()
                with te.autocast(recipe=recipe):
                    results += outputs_and_gradients(
                        lambda x, flag=flag: call(layer, x, is_first_microbatch=flag), torch.randn(6, 32)
                    )
                    call(layer, torch.randn(6, 32), is_first_microbatch=flag and False).sum().backward()
                casts.append(len(weight_casts))
            optimizer.step()
        return results, casts

    layer = LAYERS[kind]()
    expected, every_time = train(copy.deepcopy(layer), [[None, None]] * 3)
    # Nothing stale is used after a step, even if the caller forgets to say so.
    actual, casts = train(layer, [[True, False], [True, False], [False, False]])
    assert_all_same(actual, expected)
    assert min(every_time) > 0
    assert [count > 0 for count in casts] == [True, False] * 3
    assert pickle.loads(pickle.dumps(layer))._kept_casts is None


def test_the_first_microbatch_sees_a_write_that_leaves_no_trace():
    layer, x = te.Linear(8, 8, bias=False), torch.randn(3, 8)
    with te.autocast(recipe=recipes.Float8CurrentScaling()):
        before = layer(x, is_first_microbatch=True)
        layer.weight.data *= 2
        assert torch.equal(layer(x, is_first_microbatch=False), before)
        assert torch.equal(layer(x, is_first_microbatch=True), 2 * before)
        layer.weight.data *= 2
        assert torch.equal(layer(x), 4 * before)


def test_kept_casts_do_not_reach_a_tied_layer_or_outlive_their_weight():
    first, second, x = te.Linear(8, 8, bias=False), te.Linear(8, 8, bias=False), torch.randn(3, 8)
    second.weight = first.weight
    with te.autocast(recipe=recipes.Float8CurrentScaling()):
        before = second(x, is_first_microbatch=True).detach()
        first.weight.data *= 2
        assert torch.equal(first(x), 2 * before)
        second(x, is_first_microbatch=False)
    memory = weakref.ref(second.weight.untyped_storage())
    second.bfloat16()
    assert memory() is None


@pytest.mark.parametrize("kind", LAYERS)
def test_casts_from_inference_mode_are_not_reused_in_training(kind):
    layer, x = LAYERS[kind](), torch.randn(4, 32, requires_grad=True)
    with te.autocast(recipe=recipes.Float8CurrentScaling()):
        expected = outputs_and_gradients(lambda x: call(layer, x), x)
        with torch.inference_mode():
            call(layer, x, is_first_microbatch=False)
        assert_all_same(
            outputs_and_gradients(lambda x: call(layer, x, is_first_microbatch=False), x), expected
        )


def with_main_grads(layer, value=0.0):
    for weight in layer.parameters():
        weight.main_grad = torch.full(weight.shape, value)
    return layer


@pytest.mark.parametrize("quantised", [False, True])
def test_main_grad_sums_unrounded_gradients(quantised):
    layer = with_main_grads(te.Linear(32, 16, fuse_wgrad_accumulation=True, params_dtype=torch.bfloat16), 5.0)
    expected = 0
    for flag in (True, False, None):
        x, g = torch.randn(24, 32).bfloat16(), torch.randn(24, 16).bfloat16()
        with te.autocast(quantised, recipe=recipes.Float8CurrentScaling()):
            layer(x, is_first_microbatch=flag).backward(g)
        x, g = (fake_quantized(x, E4M3), fake_quantized(g, E5M2)) if quantised else (x.double(), g.double())
        expected = expected + g.T @ x
    assert relative_error(layer.weight.main_grad, expected) < 1e-6  # BF16 would leave 2e-3
    assert layer.weight.grad is None
    assert layer.bias.grad is not None


@pytest.mark.parametrize("kind", LAYERS)
def test_main_grad_takes_the_place_of_grad_in_every_layer(kind):
    fused, plain, x = (
        with_main_grads(LAYERS[kind](fuse_wgrad_accumulation=True), 1.0),
        LAYERS[kind](),
        torch.randn(6, 32),
    )
    plain.double().load_state_dict(fused.state_dict())
    call(fused, x).square().sum().backward()
    call(plain, x.double()).square().sum().backward()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (ours.ndim == 2)
        assert relative_error(ours.main_grad - 1 if ours.ndim == 2 else ours.grad, theirs.grad) < 1e-4


def test_main_grad_follows_megatrons_marks_and_must_exist():
    layer, x = te.Linear(4, 4, fuse_wgrad_accumulation=True), torch.ones(3, 4)
    with pytest.raises(octavo.OctavoError, match=r"needs a main_grad of shape \(4, 4\)"):
        layer(x).sum().backward()
    weight, arrived = with_main_grads(layer, 9.0).weight, []
    weight.overwrite_main_grad, weight.grad_added_to_main_grad = True, False
    weight.register_post_accumulate_grad_hook(arrived.append)
    layer(x).sum().backward()
    assert (weight.main_grad.unique().tolist(), weight.grad_added_to_main_grad, len(arrived)) == (
        [3],
        True,
        1,
    )
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("recipe", "held", "inputs", "weights"),
    [
        (recipes.DelayedScaling(), BY_ROW, E4M3, None),
        (
            recipes.Float8BlockScaling(),
            octavo.Cast("e4m3", (128, 128), "pow2"),
            octavo.Cast("e4m3", (1, 128), "pow2"),
            None,
        ),
        (recipes.MXFP8BlockScaling(), BY_ROW, *[octavo.Cast("e4m3", (1, 32), "e8m0")] * 2),
        (recipes.NVFP4BlockScaling(), BY_ROW, *(octavo.Cast("e2m1", (rows, 16), "e4m3") for rows in (1, 16))),
    ],
    ids=["delayed", "block", "mxfp8", "nvfp4"],
)
def test_quantized_model_init_holds_one_byte_for_each_weight(recipe, held, inputs, weights):
    with te.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        layer = te.Linear(160, 48, bias=False)
        with te.fp8_model_init(enabled=False):
            assert type(te.Linear(4, 4).weight) is torch.nn.Parameter
    weight, x, g = layer.weight, torch.randn(32, 160, requires_grad=True), torch.randn(32, 48)
    assert isinstance(weight, te.QuantizedTensor)
    assert weight.codes.nbytes == 160 * 48
    values = fake_quantized(weight.get_high_precision_init_val(), held)
    assert torch.equal(layer.state_dict()["weight"].double(), values)
    weight.clear_high_precision_init_val()
    assert weight.get_high_precision_init_val() is None
    assert relative_error(layer(x), x.double() @ values.T) < 1e-6
    with te.autocast(recipe=recipe):
        y = layer(x)
    assert y.grad_fn.saved_tensors[0] is weight  # no decoded copy waits for backward
    y.backward(g)
    assert (
        relative_error(
            y, fake_quantized(x, inputs) @ (fake_quantized(values, weights) if weights else values).T
        )
        < 1e-5
    )
    limit = 0.25 if recipe.nvfp4() else 0.08
    assert relative_error(x.grad, g.double() @ values) < limit
    assert relative_error(weight.grad, g.double().T @ x.double()) < limit


@pytest.mark.parametrize("kind", LAYERS)
def test_held_weights_load_move_copy_and_reset(kind):
    source, x = LAYERS[kind](), torch.randn(6, 32)
    with te.quantized_model_init():
        layers = [LAYERS[kind](device=device) for device in ("cpu", "meta", "meta")]
    layers[1].to_empty(device="cpu")
    layers[2].reset_parameters()
    exact = copy.deepcopy(source).double()
    exact.load_state_dict(
        {
            name: fake_quantized(own, BY_ROW) if own.ndim == 2 else own
            for name, own in source.state_dict().items()
        }
    )
    for layer in layers:
        layer.load_state_dict(source.state_dict())
        assert [isinstance(own, te.QuantizedTensor) for own in layer.parameters()] == [
            own.ndim == 2 for own in source.parameters()
        ]
        assert relative_error(call(layer, x), call(exact, x.double())) < 1e-5
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with te.autocast(recipe=recipes.Float8BlockScaling()):  # not the recipe that they are held for
            assert relative_error(call(duplicate.bfloat16(), x.bfloat16()), call(exact, x.double())) < 0.1
        assert all(own.tensor_model_parallel for own in duplicate.parameters() if own.ndim == 2)
    layer.reset_parameters()
    assert relative_error(call(layer, x), call(exact, x.double())) > 0.5
    with pytest.raises(octavo.OctavoError, match="held as FP8"):
        torch.optim.SGD(layer.parameters()).step()


@pytest.mark.parametrize("name", ["normal_", "uniform_", "ones_", "zeros_"])
def test_a_held_weight_can_be_initialised_in_place(name):
    with te.quantized_model_init():
        weight = te.Linear(32, 8).weight
    for own in (weight, expected := torch.empty(8, 32)):
        torch.manual_seed(1)
        getattr(torch.nn.init, name)(own)
    assert torch.equal(weight.double(), fake_quantized(expected, BY_ROW))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_leaves_a_tied_embedding_unrounded(device):
    with te.quantized_model_init():
        head = te.Linear(8, 4, bias=False, device=device)
    head.weight = tied = torch.nn.Embedding(4, 8).weight
    head.load_state_dict({"weight": (values := torch.randn(4, 8))})
    assert torch.equal(tied, values)


def test_assigning_a_live_parameter_from_a_state_dict_leaves_it_unrounded():
    with te.quantized_model_init():
        head = te.Linear(8, 4, bias=False, device="meta")
    tied = torch.nn.Parameter((values := torch.randn(4, 8)).clone())
    head.load_state_dict({"weight": tied}, assign=True)
    assert head.weight is tied
    assert torch.equal(tied, values)


def test_a_held_weight_is_replaced_together_with_its_master():
    with te.quantized_model_init():
        layer = te.Linear(32, 4, bias=False)
    optimizer = te.optimizers.FusedAdam(layer.parameters(), lr=1e-6, master_weights=True)
    layer(torch.randn(2, 32)).sum().backward()
    optimizer.step()
    layer.weight.quantize_(values := torch.randn(4, 32))
    optimizer.set_scaled_state(layer.weight, "master_param", values)
    optimizer.step()
    assert (layer.weight.dequantize() - values).norm() < 0.05 * values.norm()


def test_a_held_weight_of_any_width_is_written_or_refused():
    with te.quantized_model_init():
        weight = te.Linear(40, 8, params_dtype=torch.bfloat16).weight
    values = torch.randn(8, 40)
    assert torch.equal(
        weight.quantize_(values).quantize_(values).dequantize(dtype=torch.float64),
        fake_quantized(values, BY_ROW),
    )
    assert (type(weight.dequantize()), weight.dequantize().dtype) == (torch.Tensor, torch.bfloat16)
    weight.grad = values.bfloat16()
    with pytest.raises(octavo.OctavoError, match="multiple of 32"):
        octavo.optim.AdamW([weight]).step()


def test_a_layer_that_has_lost_its_codes_says_so():
    with te.quantized_model_init():
        layer = te.Linear(8, 8)
    layer.weight = torch.nn.Parameter(torch.ones(8, 8))  # as `fully_shard` does
    with te.autocast(), pytest.warns(UserWarning, match="cannot be held as codes"):
        assert layer(torch.ones(8)).tolist() == pytest.approx([8] * 8)


def test_a_norm_on_the_meta_device_gets_memory_when_it_is_reset():
    norm = te.RMSNorm(4, sequence_parallel=True, device="meta")
    assert norm.weight.is_meta
    norm.reset_parameters()
    assert (norm.weight.tolist(), norm.weight.sequence_parallel) == ([1] * 4, True)
    norm.load_state_dict({"weight": torch.ones(4)}, assign=True)
    assert all(own.weight.sequence_parallel for own in (norm, copy.deepcopy(norm)))


def test_the_tracker_keeps_its_stream_apart_and_checkpoint_rewinds_it():
    tracker = te.distributed.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 7)
    stream, before = torch.Generator().manual_seed(7), torch.get_rng_state()
    layer = te.Linear(4, 4, get_rng_state_tracker=lambda: tracker)
    assert torch.equal(layer.weight, torch.empty(4, 4).normal_(0, 0.023, generator=stream))
    assert torch.equal(torch.get_rng_state(), before)

    def noisy(x):
        with tracker.fork():
            return x * torch.rand(5)

    for reentrant in (False, True):
        x = torch.ones(5, requires_grad=True)
        te.checkpoint(
            noisy, x, get_rng_state_tracker=lambda: tracker, use_reentrant=reentrant
        ).sum().backward()
        assert torch.equal(x.grad, torch.rand(5, generator=stream))
    with pytest.raises(octavo.OctavoError, match="no stream named 'other'"), tracker.fork("other"):
        pass


def test_shards_have_transformer_engines_shapes_and_need_their_group():
    def shapes(layer):
        return {name: tuple(own.shape) for name, own in layer.named_parameters()}

    split = te.Linear(8, 12, tp_size=2, parallel_mode="column", parameters_split={"a": 4, "b": 8}, bias=False)
    assert shapes(split) == {"a_weight": (2, 8), "b_weight": (4, 8)}
    assert shapes(te.Linear(8, 12, tp_size=2, parallel_mode="row")) == {"weight": (12, 4), "bias": (12,)}
    assert shapes(te.GroupedLinear(1, 8, 12, tp_size=4, parallel_mode="column", bias=False)) == {
        "weight0": (3, 8)
    }
    with pytest.raises(octavo.OctavoError, match="set_tensor_parallel_group"):
        split(torch.ones(2, 8))
    with pytest.raises(octavo.OctavoError, match="out_features=5 cannot be split among 2"):
        te.Linear(8, 5, tp_size=2, parallel_mode="column")
