"""What tune chooses, and what it times."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.kernels.runtime import registry
from octavo.kernels.runtime.timer import Timing, benchmark
from tests.tuning.models import llama, narrow_and_wide, only_wide_layers_gain, reasons, recipes, tokens

pytestmark = pytest.mark.filterwarnings("ignore:Nothing was converted")


def timed(table):
    """The name and number of copies of each block in a printed table."""
    rows = [line.split() for line in table.splitlines() if line.endswith(("convert", "leave unconverted"))]
    return [(row[0], int(row[1])) for row in rows]


@pytest.mark.parametrize("converted", [False, True])
def test_small_layers_where_fp8_is_slower_are_reported_and_left_in_bf16(timer, capsys, converted):
    timer.cost = only_wide_layers_gain
    model, x = narrow_and_wide().bfloat16(), torch.randn(8, 16).bfloat16()
    expected = model[0](x)
    octavo.tune(octavo.convert(model) if converted else model, x).apply(model)
    assert recipes(model) == {"0": None, "2": "fp8", "4": "fp8"}
    assert type(model[0]) is nn.Linear
    assert torch.equal(model[0](x), expected)
    assert reasons(model) == {"0": "tune found fp8 slower here: 0.40× the unconverted speed"}
    table = capsys.readouterr().out
    assert "0.40× (0.40 to 0.40)  leave unconverted" in table
    assert "converts 2 of 3 layers" in table


@pytest.mark.parametrize(
    ("samples", "recipe"), [([0.9] * 7, "fp8"), ([0.99] * 7, None), ([0.8] * 4 + [1.3] * 3, None)]
)
def test_only_a_clear_and_steady_gain_counts(monkeypatch, samples, recipe):
    timings = {"plain": Timing([1.0] * 7), "converted": Timing(samples)}
    monkeypatch.setattr("octavo.tuning.block_benchmark.benchmark", lambda *_: timings)
    layer = nn.Linear(8, 8)
    assert recipes(octavo.tune(layer, torch.ones(8)).apply(layer)) == {"": recipe}


def test_it_says_when_nothing_gains(timer, capsys):
    timer.cost, model = lambda layer: 2, llama()
    plan = octavo.tune(model, tokens())
    assert "No block is clearly faster" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="Nothing was converted"):
        plan.apply(model)


def test_repeated_blocks_are_timed_once_and_the_head_not_at_all(timer, capsys):
    model = llama()
    octavo.tune(model, tokens(), recipe="mxfp8").apply(model)
    assert timed(capsys.readouterr().out) == [("layers.0", 3)]
    [candidates] = timer.benchmarks
    assert (candidates["plain"][1].recipes, candidates["converted"][1].recipes) == ({None}, {"mxfp8"})
    assert octavo.summary(model).coverage == 1
    assert reasons(model) == {"embed_tokens": "embedding", "lm_head": "output head"}


def test_a_converted_model_is_weighed_under_its_own_recipes_and_skips(capsys):
    model = octavo.convert(
        llama(), "fp8-delayed", skip="*.o_proj", overrides={"layers.2": "int8", "lm_head": "fp8"}
    )
    before = recipes(model)
    plan = octavo.tune(model, tokens())
    assert timed(capsys.readouterr().out) == [("layers.0", 2), ("layers.2", 1), ("lm_head", 1)]
    assert recipes(plan.apply(llama())) == before
    other = octavo.tune(model, tokens(), recipe="mxfp8", quiet=True).apply(model)
    assert recipes(other) == {name: recipe and "mxfp8" for name, recipe in before.items()}
    assert capsys.readouterr().out == ""


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.unused = nn.Linear(8, 16), nn.Linear(16, 16)
        self.pairs = nn.ModuleList(
            nn.ModuleList([nn.Linear(16, 16), nn.ReLU(inplace=True)]) for _ in range(3)
        )

    def forward(self, x, *, pool):
        x = self.stem(x)
        for index, (layer, activation) in enumerate(self.pairs):
            x = activation(layer(x[:, :pool] if index == 2 else x))
        return {"size": len(x), "features": x}


def test_stray_layers_other_shapes_and_layers_that_never_run(capsys):
    model = Mixed()
    octavo.tune(model, {"x": torch.randn(2, 6, 8), "pool": 3}).apply(model)
    table = capsys.readouterr().out
    assert timed(table) == [("stem", 1), ("pairs.0.0", 2), ("pairs.2.0", 1)]
    assert "never reached 1" in table
    assert list(reasons(model)) == ["unused"]


def test_blocks_are_found_inside_a_wrapping_sequential(capsys):
    octavo.tune(nn.Sequential(llama(), nn.Softmax(-1)), (tokens(),))
    assert timed(capsys.readouterr().out) == [("0.layers.0", 3)]


def test_a_layer_that_two_blocks_share_must_win_in_both(timer):
    shared = nn.Linear(16, 16)
    model = nn.Sequential(nn.Sequential(shared, nn.Linear(16, 16)), nn.Sequential(shared, nn.Linear(16, 4)))
    timer.cost = lambda layer: 9 if layer.out_features == 4 else 0.5
    octavo.tune(model, torch.ones(2, 16)).apply(model)
    assert recipes(model) == {"0.0": None, "0.1": "fp8", "1.1": None}


def test_a_subclass_with_no_plain_form_keeps_its_recipe(timer):
    class Mine(octavo.nn.Linear):
        pass

    timer.cost = lambda layer: 2
    model = nn.Sequential(Mine(8, 8, recipe="int8"), octavo.nn.Linear(8, 8))
    assert recipes(octavo.tune(model, torch.ones(2, 8)).apply(model)) == {"0": "int8", "1": None}


def test_a_model_with_nothing_to_convert_gives_an_empty_plan(capsys):
    assert octavo.tune(nn.ConvTranspose1d(2, 2, 1), torch.ones(2, 4)).overrides == {}
    assert "no layer to choose for" in capsys.readouterr().out


class Scored(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.layer, self.pack = nn.Linear(4, 4), pack

    def forward(self, x):
        return self.pack(self.layer(x))


@pytest.mark.parametrize(
    ("pack", "expected"),
    [
        (lambda y: {"logits": y, "loss": 3 * y.sum()}, 3),
        (lambda y: {"loss": None, "logits": 2 * y}, 2),
        (lambda y: (5 * y, y), 5),
        (lambda y: y.mul_(7), 7),
    ],
)
def test_blocks_get_the_gradient_of_the_loss_or_else_of_the_first_output(pack, expected):
    model, seen = Scored(pack), []

    def watch(layer, *_):
        if not seen:
            seen.append(None)
            layer.bias.register_hook(seen.append)

    model.layer.register_forward_hook(watch)
    octavo.tune(model, torch.ones(1, 1, 4))
    assert [grad.tolist() for grad in seen[1:]] == [[expected] * 4] * 5  # the recording, and two runs of each


def test_blocks_run_on_their_real_inputs_under_the_caller_s_autocast(timer):
    model, x = narrow_and_wide(), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        octavo.tune(model, x)
        expected = model[:4](x)
    for runs in timer.benchmarks[2].values():
        [(_, _, given, output)] = runs[1].calls
        assert torch.equal(given, expected)
        assert (output.dtype, output.requires_grad) == (torch.bfloat16, True)


def test_a_block_that_writes_its_input_gets_a_fresh_one_each_time(timer):
    class Doubling(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(2))

    x = torch.ones(2, 4, requires_grad=True)
    octavo.tune(nn.Sequential(Doubling(nn.Linear(4, 4))), x)
    assert {run.calls[0][2].max().item() for runs in timer.benchmarks[0].values() for run in runs} == {2}
    assert (x.max(), x.grad) == (1, None)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpointed_blocks_are_timed_with_their_backward(timer, capsys, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    octavo.tune(Checkpointed(*llama().layers), torch.randn(2, 4, 32, requires_grad=True))
    assert timed(capsys.readouterr().out) == [("0", 3)]
    assert timer.benchmarks[0]["converted"][1].calls[-1][3].requires_grad


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_model_is_timed_eagerly_under_its_plain_names():
    def refuse(*_):
        raise AssertionError("compiled")

    model = llama(1)
    model.layers[0] = torch.compile(model.layers[0], backend=refuse)
    plan = octavo.tune(torch.compile(model, backend=refuse), tokens())
    assert octavo.summary(plan.apply(llama(1))).coverage == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_hugging_face_blocks_are_timed_once_with_a_cache_that_does_not_grow(capsys, checkpointing):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2
    )
    model, lengths = transformers.LlamaForCausalLM(config).eval(), set()
    batch = transformers.BatchEncoding({"input_ids": tokens(), "labels": tokens()})
    cache = transformers.DynamicCache(config=config)
    if checkpointing:
        model.gradient_checkpointing_enable()
    else:
        batch["past_key_values"] = cache

    def note(_, args, kwargs, output):
        lengths.update(each.get_seq_length() for each in kwargs.values() if isinstance(each, type(cache)))

    model.model.layers[0].self_attn.register_forward_hook(note, with_kwargs=True)
    plan = octavo.tune(model, batch)
    assert timed(capsys.readouterr().out) == [("model.layers.0", 3)]
    assert (lengths, cache.get_seq_length()) == (set() if checkpointing else {12}, 0)
    assert octavo.summary(plan.apply(model)).coverage == 1


def test_the_fastest_kernel_is_used_once_the_plan_is_applied(monkeypatch, capsys):
    ran = []
    kernels = {name: lambda name=name: ran.append(name) for name in ("shipped", "quick")}
    entry = registry.Entry("op", "variant", torch.device("cpu"), kernels, print, lambda _: None, size="small")
    monkeypatch.setattr(registry, "_verdicts", {})
    monkeypatch.setattr(
        registry,
        "benchmark",
        lambda candidates, *_, **__: {name: Timing([1 if name == "quick" else 4]) for name in candidates},
    )
    layer, x = nn.Linear(4, 4), torch.ones(4)
    layer.register_forward_hook(lambda *_: registry.run("key", lambda: entry))
    plan = octavo.tune(layer, x)
    assert "4.00× as fast as shipped" in capsys.readouterr().out
    ran.clear()
    layer(x)
    plan.apply(layer)(x)
    assert ran == ["shipped", "quick"]


def test_the_real_timer_gives_a_plan_that_trains(monkeypatch, capsys, device):
    monkeypatch.setattr("octavo.tuning.block_benchmark.benchmark", benchmark)
    monkeypatch.setattr(registry, "benchmark", benchmark)
    monkeypatch.setattr("octavo.kernels.runtime.timer._SAMPLE_SECONDS", 0)
    model, batch = llama(2).to(device, torch.bfloat16), tokens().to(device)
    octavo.tune(model, batch, recipe="fp8-delayed").apply(model)(batch).sum().backward()
    assert timed(capsys.readouterr().out) == [("layers.0", 2)]
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: "model", {}, "must be a torch.nn.Module"),
        (lambda: nn.Linear(4, 4), {"batch": "text"}, "A batch is a tensor"),
        (lambda: nn.Linear(4, 4), {"recipe": "fp9"}, "Did you mean 'fp8'"),
        (lambda: nn.Linear(4, 4), {"quiet": "yes"}, "quiet must be"),
        (lambda: nn.Linear(4, 4), {"group": 0}, "process group"),
        (lambda: nn.Linear(4, 4, device="meta"), {}, "meta device"),
        (lambda: nn.LazyLinear(4), {}, "lazy layers"),
        (lambda: nn.Linear(4, 4).requires_grad_(False), {}, "no backward pass"),
    ],
)
def test_what_cannot_be_tuned_is_refused(build, options, message):
    with pytest.raises(octavo.OctavoError, match=message):
        octavo.tune(build(), **{"batch": torch.ones(4), **options})


@pytest.mark.parametrize(("fused_cost", "fuse"), [(0.7, True), (0.99, False), (1.3, False)])
def test_fusion_is_planned_only_where_it_gains(timer, monkeypatch, capsys, tmp_path, fused_cost, fuse):
    def with_fusion(candidates, *rest):
        fused_norms = {}
        for name, work in candidates.items():
            with torch.profiler.profile() as profile:
                work()
            fused_norms[name] = any(
                "_NormFunction" in event.name or "_BeforeFunction" in event.name for event in profile.events()
            )
        timings = timer(candidates, *rest)
        return {
            name: Timing([each * (fused_cost if fused_norms[name] else 1) for each in timings[name].samples])
            for name in candidates
        }

    monkeypatch.setattr("octavo.tuning.block_benchmark.benchmark", with_fusion)
    model = llama()
    octavo.tune(model, tokens()).save(tmp_path / "plan.json")
    assert f"{1 / fused_cost:.2f}× as fast" in capsys.readouterr().out
    assert not octavo.summary(model).fused
    plan = octavo.TuningPlan.load(tmp_path / "plan.json")
    assert plan.fuse == bool(octavo.summary(plan.apply(model)).fused) == fuse


def test_a_fused_model_stays_fused_with_its_options(timer):
    model = octavo.convert(llama(), fuse=True, fp8_attention=True, skip="norm")
    before, expected = octavo.summary(model).fused, model(tokens())
    plan = octavo.tune(model, tokens())
    assert plan.fuse
    assert octavo.summary(plan.apply(model)).fused == before
    assert torch.equal(model(tokens()), expected)
