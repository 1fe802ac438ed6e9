"""Measures the time of AdamW's step and the size of its state."""

import functools
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch

from octavo.bench.measure import Row, Setting, ratio_rows
from octavo.kernels.common.adamw import STATE_DTYPES
from octavo.kernels.runtime.timer import Work
from octavo.optim import AdamW
from octavo.training.model import SIZES, ByteLlama

Build = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
SMALL_TENSORS, SMALL_LENGTH = 1000, 777
_FUSED = functools.partial(torch.optim.AdamW, fused=True)
_OURS: dict[str, Build] = {name: functools.partial(AdamW, state_format=name) for name in STATE_DTYPES}


def _model_shapes(setting: Setting) -> list[tuple[int, ...]]:
    with torch.device("meta"):
        return [parameter.shape for parameter in ByteLlama(SIZES[setting.model]).parameters()]


def _stepped(
    build: Build, shapes: list[tuple[int, ...]], setting: Setting, dtype: torch.dtype = torch.float32
) -> torch.optim.Optimizer:
    """Returns an optimizer over random parameters, after one step has created its state."""
    parameters = [setting.random(*shape).to(dtype).requires_grad_() for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = build(parameters)
    optimizer.step()
    return optimizer


def _torchao(parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    from torchao.optim import AdamWFp8

    return AdamWFp8(parameters)


def optimizer(setting: Setting) -> Iterator[Row]:
    """Steps the model's parameters in float32 and in BF16, and then many small tensors."""
    model = _model_shapes(setting)
    small: list[tuple[int, ...]] = [(SMALL_LENGTH,)] * SMALL_TENSORS
    for name, build in _OURS.items():
        states = _stepped(build, model, setting).state
        nbytes = sum(tensor.nbytes for state in states.values() for tensor in state.values())
        count = sum(parameter.numel() for parameter in states)
        yield Row(f"{name} state", nbytes / count, "bytes a parameter", target=2.1 if name == "fp8" else None)

    # torchao compiles a kernel for each shape, which takes too long for a quick run.
    peers = {"torchao fp8": _torchao} if find_spec("torchao") and setting.model != "tiny" else {}
    for suffix, shapes, dtype, builds in (
        (" step", model, torch.float32, _OURS | peers),
        (" step, BF16 parameters", model, torch.bfloat16, _OURS),
        (f" step, {SMALL_TENSORS} tensors of {SMALL_LENGTH}", small, torch.float32, _OURS),
    ):
        work = functools.partial(_step, shapes=shapes, setting=setting, dtype=dtype)
        candidates = {name + suffix: functools.partial(work, build) for name, build in builds.items()}
        targets = {name + suffix: None if setting.on_gpu else 2.0 for name in _OURS}
        yield from ratio_rows(setting, ("PyTorch's fused AdamW", work(_FUSED)), candidates, targets)


def _step(build: Build, shapes: list[tuple[int, ...]], setting: Setting, dtype: torch.dtype) -> Work:
    return _stepped(build, shapes, setting, dtype).step
