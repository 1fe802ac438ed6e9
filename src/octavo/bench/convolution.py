"""Measures the time and peak memory of a 3×3 convolution, forward and backward."""

import functools
import json
import subprocess
import sys
from collections.abc import Iterator

import torch
from torch import nn

from octavo.bench import resident
from octavo.bench.measure import Row, Setting, narrowest_bits, ratio_rows
from octavo.conversion import convert
from octavo.core import presets
from octavo.kernels.runtime.timer import Work
from octavo.nn.scaling.model_state import step

_CPU_TARGET = 1.5


def shape_for(setting: Setting) -> tuple[int, ...]:
    """Returns the input's shape, [batch, channels, height, width]."""
    if setting.model == "tiny":
        return 2, 32, 32, 32
    return (128, 256, 56, 56) if setting.on_gpu else (8, 64, 56, 56)


def _work(recipe: str | None, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Work:
    """Returns a forward and backward pass through a convolution, which is unconverted if `recipe` is None."""
    layer = nn.Conv2d(shape[1], shape[1], 3, padding=1, device=device, dtype=dtype)
    if recipe is not None:
        convert(layer, recipe)
    layout = torch.channels_last if device.type == "cuda" else torch.contiguous_format
    x, g = (torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout) for _ in range(2))
    x.requires_grad_()

    def run() -> None:
        layer(x).backward(g)
        if recipe is not None:
            step(layer)
        for tensor in (x, *layer.parameters()):
            tensor.grad = None

    return run


def convolution(setting: Setting) -> Iterator[Row]:
    """Yields each recipe's time, and then its peak memory, as multiples of the unconverted layer's."""
    shape = shape_for(setting)
    arguments = (shape, setting.device, setting.dtype)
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
        peaks = _peaks_in_a_new_process(recipes, shape)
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


def _peaks_in_a_new_process(recipes: list[str | None], shape: tuple[int, ...]) -> list[int]:
    command = [sys.executable, "-m", __name__, json.dumps([recipes, shape, torch.get_num_threads()])]
    environment = resident.environment()
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def _peak_on_cpu(recipe: str | None, shape: tuple[int, ...]) -> int:
    """Measures over two steps, so that it counts the scratch memory that the first leaves behind."""
    from octavo.kernels.cpu.scratch import release_scratch

    work = _work(recipe, shape, torch.device("cpu"), torch.float32)
    for _ in range(2):  # compiles and checks the kernels
        work()
    release_scratch()
    return resident.rise_during(lambda: (work(), work()))


if __name__ == "__main__":
    _recipes, _shape, _threads = json.loads(sys.argv[1])
    torch.set_num_threads(_threads)
    print(json.dumps([_peak_on_cpu(recipe, tuple(_shape)) for recipe in _recipes]))
