import weakref

import pytest
import torch

import octavo
from octavo.kernels.runtime import registry
from octavo.optim import AdamW, LossScaler
from tests.support.checks import assert_all_same
from tests.support.launches import adamw_step, traced
from tests.support.simulated_gpu import on_archs


@pytest.fixture(autouse=True)
def no_other_layers(monkeypatch):
    """Any optimizer's step would advance the frozen layers that earlier tests left behind."""
    monkeypatch.setattr("octavo.nn.scaling.step_hook._registrations", weakref.WeakKeyDictionary())


def train(device, dtype, state_format):
    generator = torch.Generator().manual_seed(0)

    def random(length, offset):
        """With an offset it is not aligned, like a view of DDP's bucket."""
        values = torch.randn(2, length + offset, generator=generator)
        return (values[0] * (4 * values[1]).exp2()).to(device, dtype)[offset:]

    weights = [random(length, 0).requires_grad_() for length in (4096, 1, 2100, 45)]
    optimizer = AdamW(weights, lr=torch.tensor(0.01, device=device), state_format=state_format)
    for offset in range(2):
        for weight in weights:
            weight.grad = random(len(weight), offset)
        optimizer.step()
    return [tensor for weight in weights for tensor in (weight, *optimizer.state[weight].values())]


@on_archs(90)
@pytest.mark.parametrize("state_format", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_passes_its_check_and_gives_the_references_bits(run_on, target, state_format, dtype):
    device, _ = run_on(target)
    actual = train(device, dtype, state_format)
    assert any(each.op.startswith("adamw: cuda") and each.problem is None for each in registry.verdicts())
    with octavo.backend("reference"):
        assert_all_same(actual, train("cpu", dtype, state_format))


def test_a_step_takes_two_launches_for_any_number_of_tensors_and_reads_no_value():
    with traced(90) as launches:
        optimizer = adamw_step("fp8", torch.bfloat16, tensors=50)
        optimizer.grad_scale = optimizer.found_inf = torch.empty((), device="meta")
        launches.clear()
        optimizer.step()
    on_device = [each.name for each in launches if any(tensor.is_meta for tensor in each.tensors)]
    assert on_device == ["_to_copy", "adamw_factors_kernel", "adamw_kernel"]


@pytest.mark.gpu
def test_a_scaled_step_never_waits_and_replays_from_a_graph():
    def build():
        torch.manual_seed(0)
        model = octavo.nn.Linear(64, 64, device="cuda", recipe="fp8-delayed")
        optimizer, scaler, x = AdamW(model.parameters()), LossScaler(model), torch.randn(32, 64).cuda()

        def step():
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            step()
        torch.cuda.synchronize()
        return model, step

    (eager, eager_step), (replayed, step) = build(), build()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            eager_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(3):
        graph.replay()
    assert_all_same(replayed.state_dict(), eager.state_dict())
