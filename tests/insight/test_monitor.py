import copy
import gc
import math
import pickle
import sys
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import octavo
from octavo.insight.monitoring import timeline
from octavo.training.model import SIZES, ByteLlama
from tests.insight.models import KINDS, llama, mlp, tokens


class Clock:
    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only where a test says so. A fault in the monitor, which only warns, fails the test."""
    clock = Clock()
    monkeypatch.setattr(timeline, "clock", lambda: clock.now)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield clock
    assert [str(each.message) for each in caught if "monitor" in str(each.message)] == []


def train(model, batches, lr=1e-3, **options):
    records, optimizer = [], torch.optim.AdamW(model.parameters(), lr)
    with octavo.Monitor(model, callback=records.append, **options) as monitor:
        for batch in batches:
            output = model(batch)
            loss = getattr(output, "logits", output).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step(loss)
    return monitor.findings, records


def noise(steps):
    return (torch.randn(16, 32) for _ in range(steps))


def named(findings):
    return [(finding.kind, finding.layer) for finding in findings]


def test_step_is_split_into_its_phases(clock):
    model, records = mlp(), []
    model[2].register_forward_hook(lambda *_: clock.sleep(2))
    model[2].weight.register_hook(lambda _: clock.sleep(4))
    optimizer = torch.optim.SGD(model.parameters())
    with octavo.Monitor(model, callback=records.append, peak_flops=1e6) as monitor:
        for x in noise(2):  # two micro-batches
            clock.sleep(1)
            model(x).sum().backward()
        with monitor.phase("communication"):
            clock.sleep(16)
        optimizer.step(lambda: clock.sleep(32))
        with torch.no_grad():
            model(x)
        monitor.step(1.5)
    [record] = records
    expected = {"data": 2, "forward": 4, "backward": 8, "communication": 16, "optimizer": 32, "other": 2}
    assert (record["phases"], record["seconds"], record["loss"]) == (expected, 64, 1.5)
    assert record["tokens_per_s"] == 32 / 64
    assert record["peak_share"] == pytest.approx(6 * (2048 + 4096 + 2048) * 32 / 64 / 1e6)


@pytest.mark.parametrize(("pause", "expected"), [(0.05, [("slow data loader", None)]), (0.001, [])])
def test_sleep_in_the_data_loader_is_found(clock, pause, expected):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            clock.sleep(5 if index == 3 else pause)  # one hiccup is no stall
            return torch.randn(16, 32)

    model = mlp()
    model[0].register_forward_hook(lambda *_: clock.sleep(0.3))
    assert named(train(model, torch.utils.data.DataLoader(Slow(), batch_size=None))[0]) == expected


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
def test_healthy_run_has_no_findings(recipe):
    model = octavo.convert(ByteLlama(SIZES["tiny"]), recipe)
    findings, records = train(model, (torch.randint(256, (2, 16)) for _ in range(21)), lr=3e-3)
    assert findings == []
    assert {1, 2, 4, 8, 20} <= {record["step"] for record in records if "layers" in record}


@pytest.mark.parametrize("recipe", ["fp8-delayed", "fp8", "mxfp8"])
@pytest.mark.parametrize("start", [0, 25])
def test_activation_that_doubles_is_named_first(recipe, start):
    model, calls = octavo.convert(mlp(), recipe), iter(range(100))
    model[1].register_forward_hook(lambda _, __, y: y * 2.0 ** max(0, next(calls) - start))
    assert named(train(model, noise(start + 18))[0])[0] == ("growing activation", "2")


def test_outlier_that_grows_late_in_swiglu_is_named_before_the_loss_shows_it():
    model = octavo.convert(llama(), "fp8-delayed", fuse=True)
    block, batch = model.model.layers[1].mlp, tokens()

    def batches():
        for step in range(70):
            if step > 10:  # the gate and up weights of one channel grow together, and down makes up for it
                block.gate_proj.weight.data[3] *= 1.06
                block.up_proj.weight.data[3] *= 1.06
                block.down_proj.weight.data[:, 3] /= 1.06**2
            yield batch

    findings, records = train(model, batches(), lr=0, every=5)
    assert named(findings)[0] == ("growing outlier", "model.layers.1.mlp.down_proj")
    assert records[findings[0].step - 1]["loss"] == pytest.approx(records[0]["loss"], rel=0.02)


def test_nan_weight_is_named_alone():
    model = octavo.convert(mlp())
    model[2].weight.data[0, 0] = math.nan
    assert named(train(model, noise(5))[0]) == [("non-finite weight", "2")]


def test_stale_scale_is_found_and_its_figures_match_ml_dtypes():
    layer, x = octavo.nn.Linear(32, 32, recipe="fp8-delayed"), torch.randn(16, 32)
    findings, records = train(layer, [1e5 * x, x, x, x], lr=0, every=1)
    scale = np.float32(448) / np.abs(1e5 * x.numpy()).max()
    flushed = ((x.numpy() * scale).astype(ml_dtypes.float8_e4m3fn) == 0).mean()
    figures = records[-1]["layers"][""]["input"]
    expected = (x.abs().max().item(), scale, flushed, 0)
    assert [figures[key] for key in ("amax", "scale", "underflow", "clipped")] == pytest.approx(expected)
    assert ("stale scale", "") in named(findings)


def test_scale_that_keeps_clipping_is_stale():
    layer = octavo.nn.Linear(32, 32, recipe=octavo.recipe("fp8-delayed", history=1))
    x = torch.randn(16, 32)
    findings, records = train(layer, [x * 4 ** (step % 4) for step in range(4)], lr=0, every=1)
    clipped = (4 * x.abs() * 448 / x.abs().max() > 464).float().mean().item()
    assert records[1]["layers"][""]["input"]["clipped"] == pytest.approx(clipped)
    assert any(each.kind == "stale scale" and "clips" in each.message for each in findings)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_is_read(kind):
    model, batch = KINDS[kind]()
    findings, [record] = train(octavo.convert(model, "mxfp8"), [batch])
    converted = {row.name for row in octavo.summary(model).layers if row.recipe}
    assert (findings, set(record["layers"])) == ([], converted)
    assert all(each.keys() == {"weight", "input", "grad_output"} for each in record["layers"].values())


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
def test_monitor_changes_no_bit_and_leaves_no_hook(recipe):
    watched = octavo.convert(llama(), recipe, fuse=True)
    watched.gradient_checkpointing_enable()
    plain, batches = copy.deepcopy(watched), [tokens() for _ in range(3)]
    hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in watched.modules()]
    train(watched, batches)
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3)
    for batch in batches:
        plain(batch).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert hooks == [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in watched.modules()]


def test_copies_of_a_watched_model_are_not_watched(clock, tmp_path):
    model, records = mlp(), []
    with octavo.Monitor(model, tmp_path / "log", callback=records.append) as monitor:
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(torch.ones(1, 32)).sum().backward()
        clock.sleep(1)
        monitor.step()
    assert (records[0]["tokens_per_s"], records[0]["phases"]["data"]) == (None, 0)


def test_compiled_model_is_timed_and_compiles_once():
    graphs = []
    model = torch.compile(
        octavo.convert(mlp(), "fp8-delayed"),
        backend=lambda graph, _: graphs.append(1) or graph,
        fullgraph=True,
    )
    batches = list(noise(4))
    _, records = train(model, batches)
    assert len(graphs) == 1
    assert records[3]["layers"]["0"]["input"]["amax"] == batches[3].abs().max().item()


def test_fault_in_the_monitor_never_stops_training(monkeypatch):
    def fail(*_):
        raise ZeroDivisionError("planted")

    model, records = octavo.convert(mlp()), []
    monkeypatch.setattr("octavo.insight.monitoring.sampling.token_matrix", fail)
    with pytest.warns(UserWarning, match="training goes on: ZeroDivisionError: planted") as caught:
        _, records = train(model, noise(3))
    assert (len(records), len(caught)) == (3, 1)
    with warnings.catch_warnings(), octavo.Monitor(model, callback=fail) as monitor:
        warnings.simplefilter("error")
        monitor.step("no number")
        monitor.step()


def test_memory_is_flat():
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    blocks = []
    with octavo.Monitor(model, every=10) as monitor:
        for _ in range(2):
            for _ in range(1000):
                model(x).sum().backward()
                monitor.step(0.5)
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 80  # one object for each sample would be 100


def test_log_is_read_as_far_as_it_is_whole(tmp_path):
    log = tmp_path / "deep" / "log.jsonl"
    _, records = train(octavo.convert(mlp()), noise(3), log=log)
    assert list(octavo.Monitor.read(log)) == records
    log.write_bytes(log.read_bytes()[:-20])
    assert list(octavo.Monitor.read(log)) == records[:2]
    train(mlp(), noise(1), log=log, first_step=3)
    assert [record["step"] for record in octavo.Monitor.read(log)] == [1, 2, 3]
    for text, message in (
        ("hello\n", "not a monitor's log"),
        ('{"version": 9, "step": 1, "phases": 1}', "upgrade"),
    ):
        log.write_text(text)
        with pytest.raises(octavo.OctavoError, match=message):
            list(octavo.Monitor.read(log))


def test_first_log_format_still_opens():
    from octavo.insight.report.runs import RunHistory

    history = RunHistory(octavo.Monitor.read(Path(__file__).parent / "samples" / "monitor-v1.jsonl"))
    assert (sorted(history.losses), sorted(history.amaxes)) == ([1, 2, 3, 4], [1, 2, 4])
    assert named(history.findings) == [("slow data loader", None)]


def test_tensorboard_gets_the_scalars(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    _, records = train(octavo.convert(mlp()), noise(2), tensorboard=tmp_path)
    events = reader.EventAccumulator(str(tmp_path)).Reload()
    assert [each.value for each in events.Scalars("loss")] == [record["loss"] for record in records]
    assert events.Scalars("layers/2/input/amax")[1].value == records[1]["layers"]["2"]["input"]["amax"]


def test_misuse_is_refused(tmp_path):
    for options in ({"every": 0}, {"log": 3}, {"callback": "print"}, {"log": tmp_path}):
        with pytest.raises(octavo.OctavoError), octavo.Monitor(mlp(), **options):
            pass
    with pytest.raises(octavo.OctavoError, match="not running"):
        octavo.Monitor(mlp()).step()


def test_a_slow_loader_is_found_when_a_step_begins_without_gradients(clock):
    model, x = mlp(), torch.randn(4, 32)
    with octavo.Monitor(model) as monitor:
        for _ in range(5):
            clock.sleep(0.05)
            with torch.no_grad():
                target = model(x)
            (model(x) - target).square().mean().backward()
            monitor.step()
    assert [finding.kind for finding in monitor.findings] == ["slow data loader"]


def test_a_nan_that_has_spread_is_not_pinned_on_the_first_layer():
    model = mlp()

    def batches():
        for step in range(1, 7):
            if step == 5:
                model[2].weight.data[0, 0] = math.nan
            yield torch.randn(4, 32)

    (finding,), _ = train(model, batches())
    assert "reached 3 layers, and may have begun in another" in finding.message


@pytest.mark.parametrize(("repeatable", "sampled"), [(False, [3, 4, 6, 10]), (True, [4, 8, 10])])
def test_a_repeatable_monitor_samples_the_same_steps_wherever_it_starts(repeatable, sampled):
    _, records = train(mlp(), noise(8), first_step=3, every=10, repeatable=repeatable)
    assert [record["step"] for record in records if "layers" in record] == sampled
