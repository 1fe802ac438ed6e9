"""Times forward and backward through linear layers, a Llama block and a whole model."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from octavo.bench.measure import Row, Setting, narrowest_bits, ratio_rows
from octavo.bench.peers import Conversion, peer_conversions
from octavo.conversion import convert
from octavo.core import presets
from octavo.kernels.common.precision import has_bf16_instructions
from octavo.kernels.runtime.timer import Work
from octavo.nn.scaling.model_state import step
from octavo.optim import AdamW
from octavo.training.model import SIZES, VOCABULARY, Block, ByteLlama
from octavo.training.options import Options

_GPU_SPEED_UPS = {"fp8-delayed": 1.7, "fp8": 1.55, "fp8-block": 1.4}
_BLOCK_SEQUENCE = 2048


class _Independent(nn.ModuleList):
    """Applies each layer to an input of its own."""

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def _conversions(setting: Setting) -> dict[str, Conversion]:
    ours = {name: functools.partial(convert, recipe=name) for name in setting.recipes}
    return ours | peer_conversions(setting.on_gpu)


def _passes(
    setting: Setting,
    plain: nn.Module,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    targets: Mapping[str, float | None],
) -> Iterator[Row]:
    """Times forward, backward and the update of delayed scales, for each recipe and other library."""
    plain.to(setting.device, setting.dtype)
    inputs = [x.requires_grad_() for x in inputs]

    def work(conversion: Conversion | None) -> Work:
        module = plain if conversion is None else copy.deepcopy(plain)
        call = module if conversion is None else conversion(module)

        def run() -> None:
            torch.autograd.backward(call(*inputs), grads)
            if conversion is not None:
                step(module)
            for tensor in (*inputs, *module.parameters()):
                tensor.grad = None

        return run

    candidates = {
        name: functools.partial(work, conversion) for name, conversion in _conversions(setting).items()
    }
    return ratio_rows(setting, (setting.dtype_name, work(None)), candidates, targets)


def _linear_target(name: str, setting: Setting) -> float | None:
    if setting.on_gpu:
        return 1 / _GPU_SPEED_UPS[name] if name in _GPU_SPEED_UPS else None
    bits = narrowest_bits(presets.recipe(name))
    return None if bits is None else 1.35 if bits < 8 else 0.65 if has_bf16_instructions() else 1.1


def linear(setting: Setting) -> Iterator[Row]:
    plain = _Independent(nn.Linear(*features, device=setting.device) for features in setting.linears)
    inputs, grads = (
        [setting.random(setting.tokens, size) for size in sizes]
        for sizes in zip(*setting.linears, strict=True)
    )
    return _passes(
        setting, plain, inputs, grads, {name: _linear_target(name, setting) for name in setting.recipes}
    )


def block(setting: Setting) -> Iterator[Row]:
    length = min(setting.tokens, _BLOCK_SEQUENCE if setting.on_gpu else 256)
    shape = (setting.tokens // length, length, setting.block.width)
    with setting.device:
        plain = Block(setting.block)
    return _passes(setting, plain, [setting.random(*shape)], [setting.random(*shape)], {})


def training_step(setting: Setting) -> Iterator[Row]:
    """Times a whole step with float32 weights. A fused model has Octavo's AdamW, and the others PyTorch's."""
    tokens = torch.randint(VOCABULARY, (Options.batch_size, Options.seq_len + 1), device=setting.device)

    def work(recipe: str | None, fuse: bool = False) -> Work:
        with setting.device:
            model = ByteLlama(SIZES[setting.model])
        if recipe is not None:
            convert(model, recipe, fuse=fuse)
        optimizer = AdamW(model.parameters()) if fuse else torch.optim.AdamW(model.parameters(), fused=True)

        def run() -> None:
            nn.functional.cross_entropy(
                model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            ).backward()
            optimizer.step()
            optimizer.zero_grad()

        return run

    candidates: dict[str, Callable[[], Work]] = {
        name: functools.partial(work, name) for name in setting.recipes
    }
    candidates |= {f"{name}, fused": functools.partial(work, name, True) for name in setting.recipes}
    targets = {} if setting.on_gpu else {"fp8-delayed": 1.25, "fp8-delayed, fused": 1.0}
    return ratio_rows(setting, ("float32", work(None)), candidates, targets)


def saved_bytes(model: nn.Module, x: Tensor, **options: object) -> int:
    """Returns the bytes that a forward pass saves for backward, not counting the parameters."""
    saved = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model(x, **options)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in saved.items() if address not in parameters)


def memory(setting: Setting) -> Iterator[Row]:
    """Measures the bytes that a linear layer saves for each element of its input."""
    x = setting.random(setting.tokens, setting.linears[0][0]).requires_grad_()
    for name in setting.recipes:
        layer = convert(nn.Linear(*setting.linears[0], device=setting.device, dtype=setting.dtype), name)
        target = {8: 1.1, 4: 0.6}.get(narrowest_bits(presets.recipe(name)) or 0)
        yield Row(name, saved_bytes(layer, x) / x.numel(), "bytes an element", target=target)
