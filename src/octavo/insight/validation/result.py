"""Defines the result of `octavo.validate`."""

from dataclasses import asdict, dataclass, field

from octavo.insight.files import strict_json
from octavo.insight.findings import Finding

VERSION = 1


@dataclass(frozen=True)
class TensorReport:
    """What happens to one tensor on its way from float32, through BF16, to its format.

    Signal-to-noise ratios (SNR) are in decibels. Shares run from 0 to 1, and are of the non-zero values.

    Attributes:
        format: The name of the element format, or of the dtype if the recipe does not cast this tensor.
        bits: The width of that format.
        amax: The largest finite magnitude.
        non_finite: The number of NaNs and infinities, which the other figures treat as zeros.
        bf16_snr: The SNR after rounding to BF16.
        bf16_flushed: The share that BF16 rounds to zero.
        bf16_clipped: The share that lies beyond BF16's range.
        snr: The SNR in `format`.
        channel_snr: The median channel's SNR, which an outlier's own large signal cannot flatter.
        flushed: The share that `format` rounds to zero.
        clipped: The share that lies more than half a step beyond the range of `format`.
        outlier_ratio: The largest channel's amax over the median channel's. For a weight, rows count too.
        outlier_channels: The indices of up to eight channels that are at least 20 times the median.
        histogram: The share of the scaled magnitudes in each power of two, from 2**-28 to 2**20.
    """

    format: str
    bits: int
    amax: float
    non_finite: int
    bf16_snr: float
    bf16_flushed: float
    bf16_clipped: float
    snr: float
    channel_snr: float
    flushed: float
    clipped: float
    outlier_ratio: float
    outlier_channels: list[int]
    histogram: list[float]


@dataclass
class LayerReport:
    """The figures of one layer. Those that were not measured are None.

    Attributes:
        name: The layer's qualified name.
        recipe: The name of its recipe.
        weight: What the recipe does to its weight.
        input: What the recipe does to its float32 input. It needs batches.
        grad_output: What the recipe does to its output's float32 gradient. It needs batches and gradients.
        output_snr: The SNR of its output in the converted model, so with the errors of all earlier layers.
        weight_grad_snr: The SNR of its weight's gradient in the converted model.
        reference_snr: The SNR of its weight against the reference's. It needs a reference.
    """

    name: str
    recipe: str
    weight: TensorReport
    input: TensorReport | None = None
    grad_output: TensorReport | None = None
    output_snr: float | None = None
    weight_grad_snr: float | None = None
    reference_snr: float | None = None

    def tensors(self) -> dict[str, TensorReport]:
        """Maps "weight", "input" and "grad_output" to their reports, as far as they were measured."""
        named = {"weight": self.weight, "input": self.input, "grad_output": self.grad_output}
        return {role: report for role, report in named.items() if report}

    def ratios(self) -> dict[str, float]:
        """Maps the label of each measured signal-to-noise ratio to its value in decibels."""
        ratios = {"weight in BF16": self.weight.bf16_snr}
        ratios |= {role.replace("grad_output", "gradient"): each.snr for role, each in self.tensors().items()}
        further = {
            "output": self.output_snr,
            "weight's gradient": self.weight_grad_snr,
            "reference": self.reference_snr,
        }
        return ratios | {label: snr for label, snr in further.items() if snr is not None}

    @property
    def worst_snr(self) -> float:
        """The lowest SNR, overall or of the median channel, among the forward GEMM's operands."""
        return min(min(each.snr, each.channel_snr) for each in (self.weight, self.input) if each)


@dataclass(frozen=True)
class Validation:
    """The verdict on a recipe. Printing it gives the main figures and the findings.

    Attributes:
        recipe: The recipe's name.
        layers: A report for each layer that the recipe reaches.
        findings: The thresholds that failed, worst first.
        kl: The mean KL divergence from the float32 output, in nats a position. It is None without batches.
        perplexity_before: A causal language model's perplexity on the batches in float32, or else None.
        perplexity_after: The same under the recipe.
    """

    recipe: str
    layers: list[LayerReport] = field(repr=False)
    findings: list[Finding]
    kl: float | None = None
    perplexity_before: float | None = None
    perplexity_after: float | None = None

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def to_json(self) -> str:
        """Returns all fields, `ok` and a format version as one JSON object. Infinite ratios are null."""
        return strict_json({"version": VERSION, "ok": self.ok, **asdict(self)})

    def table(self, noisiest: int | None = None) -> list[list[str]]:
        """Returns a heading and a row of cells for each layer, or for only the `noisiest` so many."""
        layers = (
            self.layers
            if noisiest is None
            else sorted(self.layers, key=lambda each: each.worst_snr)[:noisiest]
        )
        labels = list(dict.fromkeys(label for layer in layers for label in layer.ratios()))
        rows = [["Layer", *labels, "weight flushed", "weight clipped"]]
        for layer in layers:
            ratios, weight = layer.ratios(), layer.weight
            cells = [f"{ratios[label]:.1f}" if label in ratios else "" for label in labels]
            rows.append([layer.name, *cells, f"{weight.flushed:.2%}", f"{weight.clipped:.2%}"])
        return rows

    def __str__(self) -> str:
        return "\n".join(self.lines(len(self.findings)))

    def lines(self, most_findings: int) -> list[str]:
        """Returns the printed lines, which list at most `most_findings` of the findings."""
        lines = [f"{len(self.layers)} layers under {self.recipe}: {'ok' if self.ok else 'FAILED'}"]
        if self.kl is not None:
            lines.append(f"KL divergence {self.kl:.4g} nats")
        if self.perplexity_before is not None:
            lines.append(f"Perplexity {self.perplexity_before:.5g} before, {self.perplexity_after:.5g} after")
        lines += [f"{number}. {each}" for number, each in enumerate(self.findings[:most_findings], 1)]
        omitted = len(self.findings) - most_findings
        return lines + [f"{omitted:,} more findings are in the JSON and the report."] * (omitted > 0)
