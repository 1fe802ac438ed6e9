"""Measures the time and peak memory of a convolution, forward and backward."""

import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn

from octavo.bench import resident
from octavo.bench.measure import Row, Setting, narrowest_bits, ratio_rows
from octavo.conversion import convert
from octavo.core import presets
from octavo.kernels.common.convolution import channels_last_format
from octavo.kernels.runtime.timer import Work
from octavo.nn.scaling.model_state import step

_CPU_TARGET = 1.5
_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "Conv2d": functools.partial(nn.Conv2d, kernel_size=3, padding=1),
    "Conv3d": functools.partial(nn.Conv3d, kernel_size=3, padding=1),
    "ConvTranspose2d": functools.partial(nn.ConvTranspose2d, kernel_size=4, stride=2, padding=1),
}


def shape_for(setting: Setting, kind: str = "Conv2d") -> tuple[int, ...]:
    """Returns the input's shape, [batch, channels, height, width]. A video also has a depth."""
    batch, channels, side = (128, 256, 56) if setting.on_gpu else (8, 64, 56)
    if setting.model == "tiny":
        batch, channels, side = 2, 32, 32
    return (1, channels, 2 * batch, side, side) if kind == "Conv3d" else (batch, channels, side, side)


def _work(
    recipe: str | None, kind: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Work:
    """Returns a forward and backward pass through a convolution, which is unconverted if `recipe` is None."""
    layer = _LAYERS[kind](shape[1], shape[1], device=device, dtype=dtype)
    if recipe is not None:
        convert(layer, recipe, all_convolutions=True)
    layout = channels_last_format(shape) if device.type == "cuda" else torch.contiguous_format
    x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)
    g = torch.randn_like(layer(x))
    x.requires_grad_()

    def run() -> None:
        layer(x).backward(g)
        if recipe is not None:
            step(layer)
        for tensor in (x, *layer.parameters()):
            tensor.grad = None

    return run


def convolution(setting: Setting, kind: str = "Conv2d") -> Iterator[Row]:
    """Yields each recipe's time, and then its peak memory, as multiples of the unconverted layer's."""
    shape = shape_for(setting, kind)
    arguments = (kind, shape, setting.device, setting.dtype)
    candidates = {name: functools.partial(_work, name, *arguments) for name in setting.recipes}
    with_target = [
        name for name in setting.recipes if narrowest_bits(presets.recipe(name)) and not setting.on_gpu
    ]
    baseline = (setting.dtype_name, _work(None, *arguments))
    yield from ratio_rows(setting, baseline, candidates, dict.fromkeys(with_target, _CPU_TARGET))
    unit, recipes = f"× {setting.dtype_name}'s peak memory", [None, *setting.recipes]
    if setting.on_gpu:
        peaks = [_peak_on_gpu(_work(name, *arguments), setting.device) for name in recipes]
    elif resident.can_measure():
        peaks = _peaks_in_a_new_process(recipes, kind, shape)
    else:
        yield Row("memory", None, unit, error=resident.NEEDS_LINUX)
        return
    for name, peak in zip(setting.recipes, peaks[1:], strict=True):
        yield Row(
            f"{name}, memory", peak / max(peaks[0], 1), unit, target=1.0 if name in with_target else None
        )


def _peak_on_gpu(work: Work, device: torch.device) -> int:
    work()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def _peaks_in_a_new_process(recipes: list[str | None], kind: str, shape: tuple[int, ...]) -> list[int]:
    command = [sys.executable, "-m", __name__, json.dumps([recipes, kind, shape, torch.get_num_threads()])]
    environment = resident.environment()
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def _peak_on_cpu(recipe: str | None, kind: str, shape: tuple[int, ...]) -> int:
    """Measures over two steps, so that it counts the scratch memory that the first leaves behind."""
    from octavo.kernels.cpu.scratch import release_scratch

    work = _work(recipe, kind, shape, torch.device("cpu"), torch.float32)
    for _ in range(2):  # compiles and checks the kernels
        work()
    release_scratch()
    return resident.rise_during(lambda: (work(), work()))


if __name__ == "__main__":
    _recipes, _kind, _shape, _threads = json.loads(sys.argv[1])
    torch.set_num_threads(_threads)
    print(json.dumps([_peak_on_cpu(recipe, _kind, tuple(_shape)) for recipe in _recipes]))
