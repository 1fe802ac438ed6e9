"""Defines the rows that a benchmark yields and the sizes that it runs at, and times candidates."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from octavo.core.recipe import Recipe
from octavo.kernels.runtime.timer import Work, benchmark
from octavo.training.model import SIZES, Size


@dataclass(frozen=True)
class Row:
    """One figure. `value` is in `unit`, and is None after an `error`. `low` and `high` are its quartiles.

    A `target` is met if `value` is at most that. `seconds` is the candidate's own time.
    """

    name: str
    value: float | None
    unit: str
    low: float | None = None
    high: float | None = None
    seconds: float | None = None
    target: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Setting:
    """The device, recipes and sizes of a run of the suite."""

    device: torch.device
    recipes: tuple[str, ...]
    rounds: int
    cast_size: int  # the rows and the columns of the matrix that is cast
    tokens: int
    linears: tuple[tuple[int, int], ...]  # in and out features
    block: Size
    model: str  # a built-in size; "tiny" marks a quick run

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that people train in on this device without Octavo."""
        return torch.bfloat16 if self.on_gpu else torch.float32

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)


def setting_for(device: torch.device, recipes: tuple[str, ...], quick: bool) -> Setting:
    if quick:
        return Setting(device, recipes, 3, 256, 128, ((128, 256),), SIZES["tiny"], "tiny")
    if device.type == "cuda":
        four = ((4096, 3 * 4096), (4096, 4096), (4096, 16384), (16384, 4096))
        return Setting(device, recipes, 7, 8192, 16384, four, Size(4096, 1, 14336, 32), "medium")
    return Setting(device, recipes, 11, 2048, 1024, ((1024, 2048),), Size(512, 1, 1536, 8), "small")


def narrowest_bits(recipe: Recipe) -> int | None:
    """Returns the width of the recipe's narrowest cast, or None if it has no cast."""
    casts = [cast for product in recipe.products for cast in (product.lhs, product.rhs) if cast]
    return min((cast.element.bits for cast in casts), default=None)


def ratio_rows(
    setting: Setting,
    baseline: tuple[str, Work],
    candidates: Mapping[str, Callable[[], Work]],
    targets: Mapping[str, float | None],
    device_time: bool = False,
) -> Iterator[Row]:
    """Yields each candidate's time as a multiple of the named baseline's.

    A candidate is a function that builds its work. Each is built and timed against the baseline in turn, so
    only one holds memory. `device_time` leaves out the host's share on a GPU.
    """
    unit = f"× {baseline[0]}"
    for name, build in candidates.items():
        try:
            theirs, ours = benchmark(
                {0: baseline[1], 1: build()}, setting.device, setting.rounds, device_time=device_time
            ).values()
        except Exception as error:  # one candidate's failure must not cost the other figures
            message = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            yield Row(name, None, unit, target=targets.get(name), error=message)
            continue
        low, middle, high = ours.ratios_to(theirs)
        yield Row(name, middle, unit, low, high, ours.seconds, targets.get(name))
