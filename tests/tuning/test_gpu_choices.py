"""What `tune` chooses only on a GPU: PyTorch's attention back end, and whether to keep weight casts."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo
from octavo.conversion.fusion.fusion_plan import fusion_options_of
from octavo.kernels.runtime.timer import Timing
from octavo.tuning import attention, attention_order, headroom
from octavo.tuning.tuning_plan import plan_fields
from tests.tuning.models import llama, narrow_and_wide, tokens

SAMPLE = Path(__file__).parent / "samples" / "plan-v3.json"


def first_backend():
    return SDPBackend(torch._C._get_sdp_priority_order()[0])


@pytest.fixture(autouse=True)
def own_order():
    attention_order.enabled_in_order()  # on a GPU, this settles PyTorch's own order
    before = torch._C._get_sdp_priority_order()
    attention_order.prefer("flash")
    yield
    torch._C._set_sdp_priority_order(before)


@pytest.fixture
def seconds(monkeypatch):
    """What one attention call takes while each back end is first. Those that are left out refuse it."""
    table, ran = {}, []

    def benchmark(candidates, device, rounds):
        timings = {}
        for name, work in candidates.items():
            ran.clear()
            work()
            timings[name] = Timing([sum(table[backend] for backend in ran)] * rounds)
        return timings

    def replay(call, block, real=attention.Call.replay):
        ran.append(first_backend())
        real(call, block)

    monkeypatch.setattr(attention, "backend_name", lambda device: "cuda")
    monkeypatch.setattr(attention, "benchmark", benchmark)
    monkeypatch.setattr(attention.Call, "replay", replay)
    # A CPU has only the flash back end, so it runs for those in the table, and PyTorch refuses the others.
    monkeypatch.setattr(
        attention,
        "sdpa_kernel",
        lambda backend: contextlib.nullcontext() if backend in table else sdpa_kernel(backend),
    )
    return table


@pytest.mark.parametrize(("cudnn", "chosen"), [(0.5, "cudnn"), (0.99, "flash")])
def test_a_clearly_faster_attention_back_end_is_put_first_by_the_plan(seconds, capsys, cudnn, chosen):
    seconds |= {SDPBackend.FLASH_ATTENTION: 1, SDPBackend.CUDNN_ATTENTION: cudnn}
    model = llama(layers=3)
    plan = octavo.tune(model, tokens())
    assert (plan.attention, first_backend()) == (chosen, SDPBackend.FLASH_ATTENTION)
    assert f"takes: flash 3,000.0 ms, cudnn {3000 * cudnn:,.1f} ms. " in capsys.readouterr().out
    attention_order.prefer("efficient")
    plan.apply(model)
    assert first_backend() == attention_order.BACKENDS[chosen]
    assert torch.backends.cuda.math_sdp_enabled()


def test_with_one_usable_back_end_the_plan_names_none_and_stays_in_version_1(seconds):
    seconds[SDPBackend.FLASH_ATTENTION] = 1
    plan = octavo.tune(llama(), tokens())
    assert (plan.attention, plan_fields(plan)["version"]) == (None, 1)


def test_a_back_end_that_the_user_switched_off_is_not_timed_and_not_passed_over_in_silence(seconds):
    seconds |= {SDPBackend.FLASH_ATTENTION: 1, SDPBackend.CUDNN_ATTENTION: 0.1}
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert octavo.tune(llama(), tokens()).attention is None
        with pytest.warns(UserWarning, match="cudnn attention, which is switched off"):
            octavo.TuningPlan.load(SAMPLE).apply(narrow_and_wide())


@pytest.mark.parametrize(
    ("cost", "spare_bytes", "sharded", "keeps"),
    [
        (0.4, 2**30, False, True),
        (0.5, 2**30, False, False),
        (0.4, 2**10, False, False),
        (0.4, 2**30, True, False),
    ],
)
def test_weight_casts_are_kept_where_that_is_faster_and_fits(
    timer, monkeypatch, cost, spare_bytes, sharded, keeps
):
    timer.cost = lambda layer: cost if fusion_options_of(layer).keep_weight_casts else 0.5
    monkeypatch.setattr(headroom, "spare_bytes", lambda device: spare_bytes)
    model = narrow_and_wide()
    plan = octavo.tune(model, torch.ones(2, 16), sharded=sharded)
    assert (plan.keep_weight_casts, plan_fields(plan)["version"]) == (keeps, 3 if keeps else 1)
    assert fusion_options_of(plan.apply(model)).keep_weight_casts == keeps


def test_a_model_is_timed_and_left_with_its_merged_projections_and_kept_casts(timer):
    model = octavo.convert(llama(), fuse=True, merge_projections=True, keep_weight_casts=True)
    fusion, timed = fusion_options_of(model), set()
    timer.cost = lambda layer: timed.add(fusion_options_of(layer).keep_weight_casts) or 0.5
    octavo.tune(model, tokens()).apply(model)
    assert (fusion.merge_projections, timed, fusion_options_of(model)) == (True, {True}, fusion)


def test_the_version_3_sample_applies_and_keeps_its_fields():
    plan = octavo.TuningPlan.load(SAMPLE)
    assert fusion_options_of(plan.apply(narrow_and_wide())).keep_weight_casts
    assert first_backend() == SDPBackend.CUDNN_ATTENTION
    assert json.dumps(plan_fields(plan)) == json.dumps(json.loads(SAMPLE.read_text()))


def test_an_unknown_back_end_is_damage(tmp_path):
    (tmp_path / "plan.json").write_text(SAMPLE.read_text().replace("cudnn", "other"))
    with pytest.raises(octavo.OctavoError, match=r"damaged.*other"):
        octavo.TuningPlan.load(tmp_path / "plan.json")


@pytest.mark.gpu
def test_a_gpu_runs_the_back_end_that_the_plan_names():
    model, batch = llama().to("cuda", torch.bfloat16), torch.arange(256, device="cuda").view(2, 128)
    plan = octavo.tune(model, batch)
    plan.apply(model)
    heads = torch.ones(2, 2, 128, 16, dtype=torch.bfloat16, device="cuda")
    ran = torch._fused_sdp_choice(heads, heads, heads, is_causal=True)
    assert ran == attention_order.BACKENDS[plan.attention].value


def test_without_access_to_the_order_pytorch_chooses_the_attention(monkeypatch):
    monkeypatch.setattr(attention_order, "sdpa_order", list)
    monkeypatch.setattr(attention_order, "set_sdpa_order", lambda order: None)
    assert attention_order.enabled_in_order() == []
    octavo.TuningPlan.load(SAMPLE).apply(narrow_and_wide())
    assert first_backend() == SDPBackend.FLASH_ATTENTION
