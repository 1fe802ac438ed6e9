"""Measures each layer's weight, input and output gradient during one step, and then removes its hooks."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.conversion.survey import LayerInfo
from octavo.insight.monitoring.hooks import Guard, Hook
from octavo.insight.operands import (
    casts_of,
    clipping_point,
    first_float,
    histogram,
    outlier_ratios,
    scaled_magnitudes,
    smallest,
    token_matrix,
    weight_matrix,
)
from octavo.nn.layer import RecipeLayer
from octavo.ops.quantize import quantize

FIELDS = ("amax", "outlier_ratio", "scale", "clipped", "underflow")
SHARE_SAMPLE = 2**12  # the clipped and flushed shares are counted on this many elements; amax is over all

Layers = dict[str, dict[str, dict[str, Any]]]


class Sample:
    """One step's measurements. They stay on the GPU until `collect` queues their copy, so nothing waits."""

    def __init__(self, watched: list[LayerInfo], guard: Guard, *, hooks: bool, histograms: bool) -> None:
        self.watched, self.guard, self.histograms = watched, guard, histograms
        self.figures: dict[tuple[str, str], Tensor] = {}
        self.casts: dict[tuple[str, str], Any] = {}
        self.handles = [
            layer.module.register_forward_hook(
                Hook(guard, partial(self._on_forward, layer.name)), with_kwargs=True
            )
            for layer in (watched if hooks else ())
        ]
        self.open = True

    @property
    def saw_input(self) -> bool:
        return any(role == "input" for _, role in self.figures)

    def read_weights(self, siblings: dict[nn.Module, tuple[Any, ...]]) -> None:
        """Measures the weights before the step, after which one NaN would have reached them all.

        `siblings` maps each merged projection to all those that share its scale.
        """
        for layer in self.watched:
            merged = [weight_matrix(own, own.weight) for own in siblings.get(layer.module, ())]
            amaxes = [torch.linalg.vector_norm(own, torch.inf).float() for own in merged if own.numel()]
            shared = torch.stack(amaxes).amax() if amaxes else None
            for weight in layer.weights:
                self._measure(layer.name, "weight", layer.module, weight_matrix(layer.module, weight), shared)

    def _on_forward(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        x, y = first_float((args, kwargs)), first_float(output)
        if torch.is_grad_enabled() and x is not None and y is not None:
            self._measure(name, "input", module, token_matrix(module, x))
            if y.requires_grad:
                y.register_hook(Hook(self.guard, partial(self._on_gradient, name, module)))

    def _on_gradient(self, name: str, module: nn.Module, gradient: Tensor | None) -> None:
        if self.open and gradient is not None:
            self._measure(name, "grad_output", module, token_matrix(module, gradient))

    def _measure(
        self, name: str, role: str, module: nn.Module, x: Tensor, shared: Tensor | None = None
    ) -> None:
        """Records `FIELDS` for the matrix `x`. `shared` is the amax that sets its scale, if not its own."""
        if x.numel() == 0 or x.is_meta:
            return
        cast = casts_of(module.recipe)[role] if isinstance(module, RecipeLayer) else None
        if role == "input":
            channels = torch.maximum(x.amax(0), -x.amin(0)).float()
            amax, ratio = channels.amax(), outlier_ratios(channels).amax()
        else:
            low, high = torch.aminmax(x)
            amax = torch.maximum(high, -low).float()
            ratio = torch.full_like(amax, torch.nan)
        parts = [amax, ratio]
        if cast is not None:
            scale, magnitudes, scaled = _scaled(
                x, amax if shared is None else shared, cast, _delayed_scale(module, role)
            )
            nonzero = torch.count_nonzero(magnitudes)
            clipped = torch.count_nonzero(scaled > clipping_point(cast.element))
            flushed = nonzero - torch.count_nonzero(scaled > smallest(cast.element) / 2)
            parts += [scale, clipped / nonzero, flushed / nonzero]
        figures = torch.stack(parts)
        if cast is not None and self.histograms:
            figures = torch.cat((figures, histogram(scaled)))
        if (before := self.figures.get((name, role))) is not None and before.shape == figures.shape:
            figures = torch.maximum(before, figures)  # the worst of the step's calls
        self.figures[name, role], self.casts[name, role] = figures, cast

    def stop(self) -> None:
        self.open = False
        for handle in self.handles:
            handle.remove()

    def collect(self) -> None:
        """Removes the hooks, and queues one copy to the host for each device."""
        self.stop()
        self._add_recorded_amaxes()
        by_device = defaultdict(list)
        for key, figures in self.figures.items():
            by_device[figures.device].append(key)
        for keys in by_device.values():
            parts = [self.figures[key] for key in keys]
            on_host = torch.cat(parts).to("cpu", non_blocking=len(by_device) == 1)
            self.figures.update(zip(keys, on_host.split([len(part) for part in parts]), strict=True))

    def _add_recorded_amaxes(self) -> None:
        """Takes the amaxes that delayed casts recorded, since no hook runs inside compiled code."""
        for layer in self.watched:
            tensors = layer.module._scaling.tensors if isinstance(layer.module, RecipeLayer) else {}
            for role in ("input", "grad_output") if not self.handles else ():
                if (history := tensors.get(f"{role}_history")) is not None:
                    self.figures[layer.name, role] = history[:1].clone()

    def layers(self) -> Layers:
        """Returns each layer's figures, in running order. The device must have finished the step."""
        layers: Layers = {name: {} for name, role in self.figures if role == "input"}
        for (name, role), figures in self.figures.items():
            numbers = figures.tolist()
            known = {
                field: number for field, number in zip(FIELDS, numbers, strict=False) if number == number
            }
            entry: dict[str, Any] = {"amax": numbers[0]} | known
            if cast := self.casts.get((name, role)):
                entry["format"] = cast.format
            if counts := numbers[len(FIELDS) :]:
                entry["histogram"] = [int(count) for count in counts]
            layers.setdefault(name, {})[role] = entry
        return layers


def _delayed_scale(layer: Any, role: str) -> Tensor | None:
    """Returns the delayed scale of the layer's weight, input or gradient, or None if it has none."""
    scaling = layer._scaling
    slots = [index for index, slot in enumerate(scaling.slots) if slot.name == role]
    return scaling.tensors["scales"][slots[0]] if slots else None


def _scaled(x: Tensor, amax: Tensor, cast: Any, delayed: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tensor's scale (NaN with block scales), and some rows' magnitudes unscaled and scaled."""
    count = max(1, SHARE_SAMPLE // x.shape[1])
    if cast.block is not None:
        tile = cast.block[0]
        rows = (x[:: max(1, len(x) // count)] if tile == 1 else x[: max(tile, count // tile * tile)]).float()
        magnitudes = rows.abs()
        scaled = scaled_magnitudes(magnitudes, quantize(rows, cast, seed=0))
        return torch.full_like(amax, torch.nan), magnitudes, scaled
    scale = torch.ones_like(amax) if cast.scale == "none" else cast.target / amax
    if cast.scale == "pow2" or cast.scale.startswith("e8m0"):
        scale = scale.log2().floor().exp2()
    if delayed is not None:
        usable = delayed > 0
        if cast.delayed.overflow == "rescale":
            usable = usable & (amax * delayed <= cast.element.largest)
        scale = torch.where(usable, delayed, scale)
    # An odd stride does not keep meeting the same position of each sequence.
    magnitudes = x[:: max(1, len(x) // count) | 1].abs().float()
    return scale, magnitudes, magnitudes * scale
