"""What needs a GPU, on made-up readings and behind NVIDIA's own binding, and ranks on gloo."""

import json
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import octavo
from octavo.insight.monitoring import timeline
from octavo.insight.monitoring.machine import Gpu
from octavo.insight.monitoring.stalls import diagnose
from octavo.insight.monitoring.syncs import SyncCounter
from tests.insight.models import mlp
from tests.support.checks import ROOT

BUSY = {"utilisation": 0.98, "clock_mhz": 1700, "max_clock_mhz": 1980, "throttles": ["power cap"]}
IDLE = BUSY | {"utilisation": 0.3, "throttles": []}


@pytest.mark.parametrize(
    ("readings", "data", "expected"),
    [
        ({"gpu": BUSY}, 0, []),
        ({"gpu": dict.fromkeys(BUSY)}, 0, []),
        ({"gpu": BUSY | {"clock_mhz": 900}}, 0, ["throttling"]),
        ({"gpu": BUSY | {"throttles": ["heat"]}}, 0, ["throttling"]),
        ({"gpu": IDLE, "syncs": {"count": 40, "place": "a.py:3"}}, 0, ["host synchronisation"]),
        ({"gpu": IDLE, "syncs": {"count": 1, "place": "a.py:3"}}, 0, ["launch-bound"]),
        ({"gpu": IDLE, "syncs": {"count": 1, "place": "a.py:3"}}, 0.06, ["slow data loader"]),
        ({"rank_seconds": [0.1, 0.1, 0.2, 0.1]}, 0, ["straggling rank"]),
        ({"rank_seconds": [0.1, 0.11, 0.1, 0.1]}, 0, []),
    ],
)
def test_stall_is_named(readings, data, expected):
    steps = [{"seconds": 0.1, "phases": {"data": data, "communication": 0}}] * 5
    assert [finding.kind for finding in diagnose(steps, [readings] * 3)] == expected


@pytest.fixture
def driver(monkeypatch):
    """Stands in for libnvidia-ml. CUDA's device 0 is the second GPU, as under CUDA_VISIBLE_DEVICES=1."""
    nvml = pytest.importorskip("pynvml")
    state = SimpleNamespace(lacks={}, uuid=b"GPU-bbbb", utilisation=97, users=0)

    def write(pointer, value, field="value"):
        setattr(pointer._obj, field, value)

    def find(uuid, _):
        return 0 if uuid.value == state.uuid else nvml.NVML_ERROR_NOT_FOUND

    reasons = nvml.nvmlClocksEventReasonHwThermalSlowdown | nvml.nvmlClocksEventReasonGpuIdle
    functions = {
        "nvmlInitWithFlags": lambda _: setattr(state, "users", state.users + 1),
        "nvmlShutdown": lambda: setattr(state, "users", state.users - 1),
        "nvmlDeviceGetHandleByUUID": find,
        "nvmlDeviceGetUtilizationRates": lambda _, out: write(out, state.utilisation, "gpu"),
        "nvmlDeviceGetMemoryInfo": lambda _, out: write(out, 2**33, "used"),
        "nvmlDeviceGetPowerUsage": lambda _, out: write(out, 650_500),
        "nvmlDeviceGetClockInfo": lambda _, __, out: write(out, 1200),
        "nvmlDeviceGetMaxClockInfo": lambda _, __, out: write(out, 1980),
        "nvmlDeviceGetCurrentClocksEventReasons": lambda _, out: write(out, reasons),
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _, out: write(out, 0x4),
    }
    monkeypatch.setattr(nvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(
        nvml,
        "_nvmlGetFunctionPointer",
        lambda name: lambda *a: state.lacks.get(name) or functions[name](*a) or 0,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="bbbb"))
    return state


def test_nvml_readings_have_their_units(driver):
    gpu = Gpu(torch.device("cuda", 0))
    clocks = {"clock_mhz": 1200, "max_clock_mhz": 1980, "throttles": ["heat"]}
    assert gpu.read() == {"utilisation": 0.97, "memory_bytes": 2**33, "watts": 650.5, **clocks}
    gpu.close()
    assert driver.users == 0


def test_mig_slice_on_an_old_driver_gives_what_it_has(driver):
    driver.uuid = b"MIG-bbbb"
    driver.lacks = {"nvmlDeviceGetUtilizationRates": 3, "nvmlDeviceGetCurrentClocksEventReasons": 13}
    reading = Gpu(torch.device("cuda", 0)).read()
    assert (reading["utilisation"], reading["watts"], reading["throttles"]) == (None, 650.5, ["power cap"])


def test_gpu_steps_are_timed_by_events_without_waiting_and_syncs_are_counted(driver, monkeypatch):
    device = SimpleNamespace(now=0.0, done=0.0, mode=0, waits=0)

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self, _):
            self.time = device.now

        def query(self):
            return self.time <= device.done

        def synchronize(self):
            device.done, device.waits = device.now, device.waits + 1

        def elapsed_time(self, end):
            assert end.query()
            return 1e3 * (end.time - self.time)

    for name, fake in {
        "Event": Event,
        "current_stream": lambda _: None,
        "is_current_stream_capturing": lambda: False,
        "get_device_name": lambda _: "NVIDIA H100 80GB HBM3",
        "get_sync_debug_mode": lambda: device.mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "mode", mode),
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(timeline, "clock", lambda: 0.0)
    monkeypatch.setattr("octavo.insight.monitoring.monitor._device_of", lambda _: torch.device("cuda", 0))
    model, records, driver.utilisation = mlp(), [], 30
    with octavo.Monitor(model, callback=records.append, every=2, flops_per_token=989e12) as monitor:
        for step in range(14):
            loss = model(torch.ones(1, 32)).sum()
            device.now += 2
            for _ in range(5 * bool(device.mode)):
                warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
            loss.backward()
            monitor.step()
            assert len(records) == max(0, step - 1)
            device.done = device.now - 2
    assert (device.waits, device.mode, driver.users) == (1, 0, 0)
    assert [(each["phases"]["forward"], each["peak_share"]) for each in records] == [(2, 0.5)] * 14
    assert [finding.kind for finding in monitor.findings] == ["throttling", "host synchronisation"]
    assert f"5 times a step, most often at {__file__}" in monitor.findings[1].message


@pytest.mark.gpu
def test_real_gpu_is_read_and_its_syncs_are_counted():
    pytest.importorskip("pynvml")
    model, records = octavo.convert(mlp().cuda()), []
    with octavo.Monitor(model, callback=records.append, every=1) as monitor:
        for _ in range(3):
            (loss := model(torch.randn(32, 32, device="cuda")).sum()).backward()
            monitor.step(loss)
    assert records[-1]["loss"] == loss.item()
    assert records[-1]["gpu"]["memory_bytes"] > 0
    assert records[-1]["layers"]["0"]["weight"]["amax"] == model[0].weight.abs().max().item()
    counter = SyncCounter()
    loss.item()
    assert counter.stop()["count"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_straggling_rank_is_found_under_ddp(tmp_path):
    command = [sys.executable, "-m", "tests.insight.ranks", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert [message[:21] for message in json.loads(done.stdout)] == ["Rank 1 is straggling:"]
    first, second = (
        list(octavo.Monitor.read(tmp_path / name))[-1] for name in ("log.jsonl", "log-rank1.jsonl")
    )
    assert (first["phases"]["communication"], second["phases"]["forward"]) == (1, 2)
