"""What `plan` returns."""

from dataclasses import asdict, dataclass

from octavo.core.tables import render_figures
from octavo.insight.files import strict_json

VERSION = 1
GIB = 2**30


@dataclass(frozen=True)
class Estimate:
    """One recipe on one card. Memory is in bytes; it, the batches and `tokens_per_s` are for one GPU."""

    recipe: str
    gpu: str
    emulated: bool
    memory: dict[str, float]
    peak_bytes: float
    fits: bool
    largest_batch: int
    batch_size: int
    step: dict[str, float]
    step_seconds: float
    tokens_per_s: float
    hours: float
    dollars: float | None
    break_even_price: float | None
    product_flops: float
    bandwidth: float
    basis: dict[str, str]  # "estimated" or "measured", for each figure above


@dataclass(frozen=True)
class CostPlan:
    """`against` is the run in BF16 on the other card, which `break_even_price` refers to."""

    gpu: str
    gpus: int
    tokens: int
    seq_len: int
    parameters: int
    price: float | None
    card_date: str
    estimates: dict[str, Estimate]
    against: Estimate

    def to_json(self) -> str:
        return strict_json({"version": VERSION, **asdict(self)})

    def summary(self) -> str:
        price = "no price is known" if self.price is None else f"${self.price:.2f} a GPU-hour"
        return (
            f"{self.parameters:,} parameters, {self.tokens:,} tokens in sequences of {self.seq_len:,}, "
            f"on {self.gpus:,} × {self.gpu}; {price}."
        )

    def table(self) -> list[list[str]]:
        """The first row is the heading."""
        rows = [
            [
                "Recipe",
                "Peak GiB",
                "Batch",
                "Largest",
                "Step s",
                "Tokens/s/GPU",
                "Hours",
                "Dollars",
                "Break-even",
            ]
        ]
        for each in (*self.estimates.values(), self.against):
            name = f"bf16 on {each.gpu}" if each is self.against else each.recipe
            rows.append(
                [
                    name + ", emulated" * each.emulated + ", does not fit" * (not each.fits),
                    f"{each.peak_bytes / GIB:,.1f}",
                    f"{each.batch_size:,}",
                    f"{each.largest_batch:,}",
                    f"{each.step_seconds:.3g}",
                    f"{each.tokens_per_s:,.0f}",
                    f"{each.hours:,.2f}",
                    "" if each.dollars is None else f"{each.dollars:,.2f}",
                    "" if each.break_even_price is None else f"{each.break_even_price:,.2f}",
                ]
            )
        return rows

    def memory_table(self) -> list[list[str]]:
        rows = [
            [name, *(f"{size / GIB:,.2f}" for size in each.memory.values())]
            for name, each in self.estimates.items()
        ]
        return [["GiB", *self.against.memory], *rows]

    def notes(self) -> list[str]:
        measured = [
            f"{name}'s products {each.product_flops / 1e12:.4g} TFLOP/s"
            for name, each in self.estimates.items()
            if each.basis["product_flops"] == "measured"
        ]
        if (first := next(iter(self.estimates.values()))).basis["bandwidth"] == "measured":
            measured.append(f"memory {first.bandwidth / 1e9:.4g} GB/s")
        return [
            f"Every figure in the tables is estimated, from card data of {self.card_date or 'no date'}.",
            "Read hours and dollars as a floor: estimates have been 3% to 210% faster than published runs, "
            "and about 55% for the h100.",
            f"Measured: {', '.join(measured) or 'nothing; a bench result calibrates the rates'}.",
            f"Break-even is the {self.gpu}'s hourly price above which bf16 on {self.against.gpu} costs less.",
        ]

    def __str__(self) -> str:
        return "\n\n".join(
            [
                self.summary(),
                render_figures(self.table()),
                render_figures(self.memory_table()),
                "\n".join(self.notes()),
            ]
        )
