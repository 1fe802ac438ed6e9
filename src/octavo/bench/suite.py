"""Lists the benchmark's sections, and runs them on each thread count."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from octavo.bench import layers, ops, peak, qlora, serving
from octavo.bench.convolution import convolution, shape_for
from octavo.bench.fused import fused_ops
from octavo.bench.generation import generation
from octavo.bench.llama import llama_layer
from octavo.bench.measure import Row, Setting, setting_for
from octavo.bench.optimizer import optimizer
from octavo.bench.startup import startup
from octavo.bench.without_gpu import dry_measure
from octavo.core.errors import require_choice
from octavo.core.presets import RECIPES

REPORT_VERSION = 1


@dataclass(frozen=True)
class _Section:
    run: Callable[[Setting], Iterator[Row]]
    title: Callable[[Setting], str]
    per_thread_count: bool = True
    by_default: bool = True


def _linears(setting: Setting, count: int | None = None) -> str:
    shapes = ", ".join(f"{a} to {b}" for a, b in setting.linears[:count])
    return f"{setting.tokens} tokens, {shapes}"


_DRY_TITLES = {
    "host": "the host's share of a fused Llama layer, a TransformerLayer and a Linear, without launches",
    "launches": "a Llama 3 8B layer at 8,192 tokens on an H100, fused and merged, on paper",
    "instructions": "the time to issue the instructions of that layer's worst pass, on paper",
    "lora": "those two layers with LoRA over a packed base, against stock PEFT in BF16",
}
SECTIONS = {
    "casts": _Section(ops.casts, lambda s: f"quantize, {s.cast_size}×{s.cast_size} {s.dtype_name}"),
    "gradients": _Section(
        ops.gradient_casts, lambda s: f"a gradient cast for both GEMMs, {s.cast_size}×{s.cast_size}"
    ),
    # `octavo.plan` reads the sizes from the titles of "casts" and "products".
    "products": _Section(ops.gemms, lambda s: f"forward GEMM, {_linears(s, 1)}"),
    "linear": _Section(layers.linear, lambda s: f"Linear forward and backward, {_linears(s)}"),
    "block": _Section(
        layers.block, lambda s: f"Llama block forward and backward, {s.tokens} tokens, width {s.block.width}"
    ),
    "step": _Section(layers.training_step, lambda s: f"training step of the {s.model} model"),
    "conv": _Section(convolution, lambda s: f"3×3 Conv2d forward and backward, input {list(shape_for(s))}"),
    "conv3d": _Section(
        functools.partial(convolution, kind="Conv3d"),
        lambda s: f"3×3×3 Conv3d forward and backward, input {list(shape_for(s, 'Conv3d'))}",
        by_default=False,
    ),
    "transposed": _Section(
        functools.partial(convolution, kind="ConvTranspose2d"),
        lambda s: f"4×4 ConvTranspose2d of stride 2, forward and backward, input {list(shape_for(s))}",
        by_default=False,
    ),
    "memory": _Section(layers.memory, lambda s: "input saved for backward", per_thread_count=False),
    "optimizer": _Section(optimizer, lambda s: f"AdamW on the {s.model} model's parameters"),
    "fused": _Section(fused_ops, lambda s: "fused ops, forward and backward"),
    "llama": _Section(
        llama_layer, lambda s: "a Hugging Face Llama layer, forward and backward", per_thread_count=False
    ),
    "token": _Section(
        serving.one_token, lambda s: "one token through a packed {}×{} layer".format(*serving.layer_shape(s))
    ),
    "decode": _Section(serving.whole_model, lambda s: "a packed SmolLM2-135M, head too", by_default=False),
    "peak": _Section(
        peak.peak_memory,
        lambda s: f"peak memory of a SmolLM2-135M step, {peak.BATCH}×{peak.LENGTH} tokens",
        per_thread_count=False,
        by_default=False,
    ),
    "qlora": _Section(
        qlora.peak_memory,
        lambda s: f"peak memory of LoRA of rank {qlora.RANK} on a 1B Llama, {qlora.LENGTH:,} tokens",
        per_thread_count=False,
        by_default=False,
    ),
    "batch": _Section(
        peak.largest_batches,
        lambda s: f"the largest batch of a narrow Llama in {peak.BUDGET_GIB} GiB, {peak.LENGTH} tokens long",
        per_thread_count=False,
        by_default=False,
    ),
    **{
        name: _Section(functools.partial(dry_measure, name), lambda _, title=title: title, False, False)  # type: ignore[misc]
        for name, title in _DRY_TITLES.items()
    },
    "generate": _Section(
        generation,
        lambda s: (
            "decoding at batch 1: the host's share of an eager step, with launches left out"
            + ", and tokens a second" * s.on_gpu
        ),
        per_thread_count=False,
        by_default=False,
    ),
    "startup": _Section(startup, lambda s: "start-up", per_thread_count=False),
}


@dataclass(frozen=True)
class Table:
    section: str
    title: str
    threads: int
    rows: list[Row]


def run_suite(
    device: torch.device, sections: Sequence[str], recipes: Sequence[str], quick: bool
) -> Iterator[Table]:
    """Returns the tables one by one. Empty `sections` means all but the slow ones; empty `recipes`, all.

    A CPU is timed on one thread and on all. An unknown name raises UsageError at once.
    """
    for section in sections:
        require_choice("section", section, SECTIONS)
    for recipe in recipes:
        require_choice("recipe", recipe, RECIPES)
    chosen = sections or [name for name, section in SECTIONS.items() if section.by_default]
    return _tables(setting_for(device, tuple(recipes) or RECIPES, quick), chosen, quick)


def _tables(setting: Setting, sections: Sequence[str], quick: bool) -> Iterator[Table]:
    all_threads = torch.get_num_threads()
    try:
        for name in sections:
            section = SECTIONS[name]
            for threads in (
                sorted({1, all_threads}) if section.per_thread_count and not setting.on_gpu else [all_threads]
            ):
                torch.set_num_threads(threads)
                rows = [replace(row, target=None) if quick else row for row in section.run(setting)]
                yield Table(name, section.title(setting), threads, rows)
    finally:
        torch.set_num_threads(all_threads)
