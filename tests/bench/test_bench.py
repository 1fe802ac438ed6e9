import json
import types
from importlib.util import find_spec

import pytest
import torch

from octavo.bench import generation
from octavo.bench.peak import largest_batch
from octavo.cli import main
from octavo.training.model import Size
from tests.support.sweeps import sweep

SECTIONS = ["fused", "llama", "token", "casts", "products", "linear", "block", "memory", "optimizer"]


def test_the_quick_benchmark_gives_a_figure_for_every_row(brief, capfd):
    line = f"bench --quick --json --device cpu --recipes fp8-delayed,mxfp4 --only {','.join(SECTIONS)}"
    assert main(line.split()) == 0
    report = json.loads(capfd.readouterr().out)
    tables = {table["section"]: table["rows"] for table in report["tables"]}
    assert (report["version"], list(tables)) == (1, SECTIONS)
    assert [row["name"] for row in tables["linear"]] == ["fp8-delayed", "mxfp4"]
    for rows in tables.values():
        assert {(row["error"], type(row["value"])) for row in rows} == {(None, float)}
    assert [row["value"] for row in tables["memory"]] == pytest.approx([1, 0.53], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--only cast", "Did you mean 'casts'"),
        ("--recipes fp8,fp9", "Unknown recipe 'fp9'"),
        ("--device tpu", "Unknown device 'tpu'"),
        ("--fast", "--fast"),
    ],
)
def test_a_bad_option_is_one_line(capfd, options, message):
    assert main(["bench", *options.split()]) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


@pytest.mark.parametrize("section", sweep(["conv", "conv3d", "transposed"], usual=["conv"]))
def test_the_convolution_benchmark_gives_time_and_memory(section, brief, capfd):
    assert main(["bench", "--quick", "--json", "--device=cpu", "--recipes=fp8", f"--only={section}"]) == 0
    rows = json.loads(capfd.readouterr().out)["tables"][0]["rows"]
    assert [(row["name"], row["error"]) for row in rows] == [("fp8", None), ("fp8, memory", None)]


@pytest.mark.parametrize("budget", [0.5, 1.75, 2.0, 3.1, 40.0])
def test_the_largest_batch_is_found_in_a_few_runs(budget):
    def peak(batch):
        tried.add(batch)
        return max(1.8, 1.2 + 0.21 * batch)

    tried = set()
    found, runs = largest_batch(peak, budget), len(tried)
    assert found == max((batch for batch in range(1, 300) if peak(batch) <= budget), default=0)
    assert runs <= 7


@pytest.mark.skipif(not (find_spec("triton") and find_spec("transformers")), reason="needs both")
def test_a_llama_layer_keeps_to_its_calls_launches_bytes_and_instructions(capfd):
    def figures(options):
        assert main(f"bench --quick --json --device cpu {options}".split()) == 0
        rows = [row for table in json.loads(capfd.readouterr().out)["tables"] for row in table["rows"]]
        assert [row["error"] for row in rows if row["error"]] == []
        names = [
            row["name"] if "TransformerLayer" in row["name"] else row["name"].split(",")[0] for row in rows
        ]
        return {(name, row["unit"].split()[0]): row["value"] for name, row in zip(names, rows, strict=True)}

    found = figures("--only host,launches")
    for recipe, launches, moved in (("fp8-delayed", 39, 5.5), ("fp8", 54, 7.4), ("fp8-block", 39, 5.6)):
        assert found[recipe, "launches"] == launches
        # The weights alone are 0.436 GB, and each of two casts reads them and writes half as much.
        assert 3 * 0.436 < found[recipe, "GB"] <= moved
        assert found["stock BF16", "Python"] < found[recipe, "Python"] <= 500
        layer = f"{recipe}, TransformerLayer"
        assert found[layer, "launches"] == launches + 1  # it saves the codes of attention's output
        assert 3 * 0.436 < found[layer, "GB"] <= moved
        assert found[recipe, "Python"] < found[layer, "Python"] <= 600
    assert found["stock BF16", "GB"] > 14.5
    assert 0.3 < figures("--only instructions --recipes fp8-delayed")["fp8-delayed", "×"] <= 0.6


@pytest.mark.skipif(not all(map(find_spec, ("triton", "transformers", "peft"))), reason="needs all three")
def test_a_lora_layer_moves_under_half_of_stock_pefts_bytes(capfd):
    assert main(["bench", "--quick", "--json", "--device=cpu", "--only=lora"]) == 0
    [table] = json.loads(capfd.readouterr().out)["tables"]
    found = {(row["name"], row["unit"]): row["value"] for row in table["rows"]}
    stock = found["stock PEFT", "GB outside GEMMs and attention"]
    for base in ("fp8 base", "nvfp4 base"):
        # The activation alone reads and writes 2.6 GB.
        assert 2.6 < found[base, "GB outside GEMMs and attention"] < stock / 3
        assert found[base, "launches"] < 100


@pytest.mark.skipif(not (find_spec("triton") and find_spec("transformers")), reason="needs both")
@pytest.mark.exhaustive
def test_the_decoding_benchmark_compares_with_stock_and_with_the_unfused_model(capfd):
    assert main(["bench", "--quick", "--json", "--device=cpu", "--only=generate"]) == 0
    [table] = json.loads(capfd.readouterr().out)["tables"]
    assert {(row["error"], type(row["value"])) for row in table["rows"]} == {(None, float)}
    assert {row["unit"] for row in table["rows"]} == {"× stock BF16's host time", "× the unfused host time"}


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_the_rate_of_decoding_leaves_out_the_first_tokens(monkeypatch):
    model = generation.packed_llama(Size(width=64, layers=1, ffn=64, heads=8), 32, torch.device("cpu"))
    times = iter([0, 100, *range(200, 218, 3)])
    monkeypatch.setattr(generation, "time", types.SimpleNamespace(perf_counter=lambda: next(times)))
    assert generation.seconds_a_token(model, 8, graphs=False) == 3
