"""`plan`."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from octavo.core import presets
from octavo.core.errors import UsageError, require_choice, require_flag, require_integer
from octavo.core.recipe import Recipe
from octavo.insight.arguments import parse_count, require_number
from octavo.insight.cost.calibration import measured_rates
from octavo.insight.cost.cards import find_card, load_cards
from octavo.insight.cost.job import CHECKPOINTING, DTYPE_BYTES, MOMENT_BYTES, Job
from octavo.insight.cost.memory import MOST_SEQUENCES, largest_batch, memory_parts
from octavo.insight.cost.result import GIB, CostPlan, Estimate
from octavo.insight.cost.shape import outline, shape_of
from octavo.insight.cost.speed import Rates, step_parts

DEFAULT_RECIPES = ("bf16", "fp8", "fp8-delayed", "fp8-rowwise", "fp8-block", "mxfp8", "nvfp4", "int8")
DEFAULT_SEQ_LEN = 2048


def plan(
    model: Any,
    gpu: str = "h100",
    tokens: float | str = 1e10,
    *,
    gpus: int = 1,
    price: float | None = None,
    recipes: Iterable[str | Recipe] = DEFAULT_RECIPES,
    seq_len: int | None = None,
    batch_size: int | None = None,
    shards: int | None = None,
    checkpointing: str = "none",
    fuse: bool = False,
    optimizer_state: str = "fp32",
    dtype: str = "bfloat16",
    against: str = "a100",
    cards: str | os.PathLike[str] | None = None,
    bench: str | os.PathLike[str] | None = None,
) -> CostPlan:
    """Estimates each recipe's memory, time and cost from the model's shapes; no weight is read.

    `batch_size` is for one GPU, and by default the largest that fits. `shards` GPUs share one copy of the
    model: all by default, as under FSDP, and 1 for DDP. `price` is for one GPU and hour.
    """
    known = load_cards(cards)
    card, rival = find_card(gpu, known), find_card(against, known)
    count, chosen = parse_count("tokens", tokens), _named(recipes)
    if price is not None:
        require_number("price, in dollars a GPU-hour,", price, 0, 10**6)
        card = replace(card, price=price)
        rival = card if rival.name == card.name else rival
    require_integer("gpus", gpus, 1, 10**6)
    for name, given, most in (
        ("seq_len", seq_len, 10**8),
        ("batch_size", batch_size, MOST_SEQUENCES),
        ("shards", shards, gpus),
    ):
        if given is not None:
            require_integer(name, given, 1, most)
    if gpus % (shards := shards or gpus):
        raise UsageError(f"shards must divide gpus, and {shards} does not divide {gpus}.")
    require_choice("checkpointing", checkpointing, CHECKPOINTING)
    require_choice("optimizer state", optimizer_state, MOMENT_BYTES)
    require_choice("dtype", dtype, DTYPE_BYTES)
    require_flag("fuse", fuse)
    rates = Rates(card, {} if bench is None else measured_rates(bench, card))
    shape = shape_of(outline(model))
    seq_len = seq_len or min(DEFAULT_SEQ_LEN, shape.longest or DEFAULT_SEQ_LEN)
    job = Job(
        shape, presets.recipe("bf16"), gpus, shards, 1, seq_len, checkpointing, fuse, optimizer_state, dtype
    )
    other = _estimate(job, rates if rival.name == card.name else Rates(rival), count, batch_size, None)
    estimates = {
        name: _estimate(replace(job, recipe=recipe), rates, count, batch_size, other)
        for name, recipe in chosen.items()
    }
    return CostPlan(
        card.name, gpus, count, seq_len, shape.parameters, card.price, card.date, estimates, other
    )


def _named(recipes: Iterable[str | Recipe]) -> dict[str, Recipe]:
    several = isinstance(recipes, Iterable) and not isinstance(recipes, str)
    given: Any = recipes if several else [recipes]
    listed = [presets.recipe(each) for each in given]
    named = {recipe.name: recipe for recipe in listed}
    if not named or len(named) < len(set(listed)):
        raise UsageError("Give at least one recipe, and each a name of its own.")
    return named


def _estimate(
    job: Job, rates: Rates, tokens: int, batch_size: int | None, other: Estimate | None
) -> Estimate:
    card = rates.card
    largest = largest_batch(job, (card.memory_gib - card.reserve_gib) * GIB)
    whole_run = math.ceil(tokens / (job.seq_len * job.gpus))
    job = replace(job, batch_size=batch_size or max(1, min(largest, whole_run)))
    memory, step = memory_parts(job), step_parts(job, rates)
    peak, seconds = memory.pop("peak"), sum(step.values())
    hours = math.ceil(tokens / (job.tokens * job.gpus)) * seconds / 3600
    fits = job.batch_size <= largest
    rival_dollars = other.dollars if other and other.fits and fits else None
    figures: dict[str, Any] = {
        "memory": memory,
        "peak_bytes": peak,
        "largest_batch": largest,
        "step": step,
        "step_seconds": seconds,
        "tokens_per_s": job.tokens / seconds,
        "hours": hours,
        "dollars": None if card.price is None else hours * job.gpus * card.price,
        "break_even_price": None if rival_dollars is None else rival_dollars / (hours * job.gpus),
        "product_flops": rates.flops(job.recipe.forward, job.plain_bytes, job.recipe.name),
        "bandwidth": rates.bandwidth,
    }
    measured = {
        "product_flops": job.recipe.name in rates.measured,
        "bandwidth": "bandwidth" in rates.measured,
    }
    basis = {name: "measured" if measured.get(name) else "estimated" for name in figures}
    emulated = rates.emulates(job.recipe)
    return Estimate(
        job.recipe.name, card.name, emulated, fits=fits, batch_size=job.batch_size, basis=basis, **figures
    )
