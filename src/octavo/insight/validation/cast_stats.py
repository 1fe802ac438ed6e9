"""Adds up what a cast does to a tensor, over all the batches in which it appears."""

import math

import torch
from torch import Tensor

from octavo.core.cast import Cast
from octavo.core.recipe import DTYPE_NAMES
from octavo.insight.operands import clipping_point, histogram, outlier_ratios, scaled_magnitudes
from octavo.insight.validation.result import TensorReport
from octavo.ops.quantize import quantize

OUTLIER_CHANNEL = 20.0  # a channel is listed from this many times the median channel
LISTED_CHANNELS = 8
HISTOGRAM_SAMPLE = 2**15


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of two energies in decibels. It is infinite without noise, and NaN with a NaN."""
    if math.isnan(signal + noise):
        return math.nan
    if noise == 0 or signal == 0 or noise == math.inf:
        return math.inf if noise == 0 else -math.inf
    return 10 * math.log10(signal / noise)


def energy(x: Tensor) -> float:
    """Returns the sum of squares, computed in float64."""
    return torch.linalg.vector_norm(x, dtype=torch.float64).item() ** 2


def subsample(x: Tensor, count: int) -> Tensor:
    """Returns about `count` elements. The stride is coprime with a row's length, to meet every channel."""
    stride = max(1, x.numel() // count)
    while x.numel() and math.gcd(stride, x.shape[-1]) > 1:
        stride += 1
    return x.flatten()[::stride]


class CastStats:
    """Accumulates the error of `cast`, or without one of rounding to `dtype`, which defaults to BF16."""

    def __init__(self, cast: Cast | None, dtype: torch.dtype | None) -> None:
        self.cast, self.dtype = cast, dtype or torch.bfloat16
        self.counts = dict.fromkeys(("all", "non_finite", "nonzero"), 0)
        self.counts |= dict.fromkeys(("flushed", "clipped", "bf16_flushed", "bf16_clipped"), 0)
        self.signal = self.noise = self.bf16_noise = 0.0
        self.channels: dict[int, Tensor] = {}  # by width: each channel's amax, signal and noise
        self.row_ratio = 0.0
        self.histogram = histogram(torch.zeros(0, dtype=torch.float32, device="cpu"))

    @torch.no_grad()
    def add(self, matrix: Tensor, *, rows_too: bool = False) -> None:
        """Adds one [rows, channels] matrix. With `rows_too`, a row can be an outlier as a channel can."""
        if matrix.numel() == 0:
            return
        x, counts = matrix.float().contiguous(), self.counts
        magnitudes = x.abs()
        if not magnitudes.amax().isfinite():  # count those values, and measure the others
            counts["non_finite"] += int((~x.isfinite()).sum())
            x = x.nan_to_num(0.0, 0.0, 0.0)
            magnitudes = x.abs()
        amax, nonzero = magnitudes.amax(0), _nonzero(x)
        counts["all"] += x.numel()
        counts["nonzero"] += nonzero
        narrow, clipped = _plainly_rounded(x, magnitudes, amax, torch.bfloat16)
        counts["bf16_clipped"] += clipped
        counts["bf16_flushed"] += nonzero - _nonzero(narrow)
        unit = max(amax.amax().item(), 1e-30)  # squares in these units neither overflow nor all vanish
        self.bf16_noise += _channel_energy(narrow - x, unit).sum().item()
        rounded = self._cast(x, narrow, magnitudes, amax)
        counts["flushed"] += nonzero - _nonzero(rounded)
        signal, noise = _channel_energy(x.clone(), unit), _channel_energy(rounded - x, unit)
        self.signal, self.noise = self.signal + signal.sum().item(), self.noise + noise.sum().item()
        now = torch.stack((amax.double(), signal, noise)).cpu()
        if (before := self.channels.get(len(amax))) is not None:
            now = torch.cat((torch.maximum(now[:1], before[:1]), now[1:] + before[1:]))
        self.channels[len(amax)] = now
        if rows_too:
            self.row_ratio = max(self.row_ratio, outlier_ratios(magnitudes.amax(1)).amax().item())

    def _cast(self, x: Tensor, narrow: Tensor, magnitudes: Tensor, amax: Tensor) -> Tensor:
        """Returns the values after the cast, and counts what it clipped. `narrow` is `x` rounded to BF16."""
        if self.cast is None:
            (rounded, clipped), scaled = _plainly_rounded(x, magnitudes, amax, self.dtype), magnitudes
        else:
            quantized = quantize(narrow, self.cast, seed=0)
            rounded, scaled = quantized.dequantize(), scaled_magnitudes(magnitudes, quantized)
            limit = clipping_point(self.cast.element) * (1 + 2**-8)  # the scale comes from the BF16 values
            clipped = int((scaled > limit).sum()) if scaled.amax() > limit else 0
        self.counts["clipped"] += clipped
        self.histogram += histogram(subsample(scaled, HISTOGRAM_SAMPLE)).cpu()
        return rounded

    def report(self) -> TensorReport:
        counts, nonzero = self.counts, max(self.counts["nonzero"], 1)
        amax, signal, noise = torch.cat([*self.channels.values()] or [torch.zeros(3, 1, device="cpu")], 1)
        ratios = outlier_ratios(amax)
        worst = ratios.topk(min(LISTED_CHANNELS, len(ratios)))
        by_channel = (signal / noise)[signal > 0]
        return TensorReport(
            format=self.cast.format if self.cast else DTYPE_NAMES[self.dtype],
            bits=self.cast.element.bits if self.cast else 8 * self.dtype.itemsize,
            amax=amax.amax().item(),
            non_finite=counts["non_finite"],
            bf16_snr=decibels(self.signal, self.bf16_noise),
            bf16_flushed=counts["bf16_flushed"] / nonzero,
            bf16_clipped=counts["bf16_clipped"] / nonzero,
            snr=decibels(self.signal, self.noise),
            channel_snr=decibels(by_channel.median().item(), 1.0) if len(by_channel) else math.inf,
            flushed=counts["flushed"] / nonzero,
            clipped=counts["clipped"] / nonzero,
            outlier_ratio=max(worst.values[0].item(), self.row_ratio),
            outlier_channels=worst.indices[worst.values >= OUTLIER_CHANNEL].tolist(),
            histogram=[
                round(share, 5) for share in (self.histogram / self.histogram.sum().clamp(min=1)).tolist()
            ],
        )


def _nonzero(x: Tensor) -> int:
    return int(torch.count_nonzero(x))


def _channel_energy(scratch: Tensor, unit: float) -> Tensor:
    """Returns each column's sum of squares, and overwrites `scratch`."""
    return scratch.div_(unit).square_().sum(0).double() * unit**2


def _plainly_rounded(x: Tensor, magnitudes: Tensor, amax: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """Returns `x` saturated and rounded to `dtype`, and how many of its values were clipped."""
    largest = torch.finfo(dtype).max
    if amax.amax() <= largest:
        return x.to(dtype).float(), 0
    return x.clamp(-largest, largest).to(dtype).float(), int((magnitudes > largest).sum())
