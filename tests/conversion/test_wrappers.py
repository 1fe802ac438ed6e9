"""Whatever wraps a module's `forward`, a change of its class leaves a module that runs as the new class."""

import copy
import functools

import pytest
import torch
from torch import nn

import octavo
from tests.support.checks import assert_same_bits

accelerate = pytest.importorskip("accelerate")

from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module  # noqa: E402
from accelerate.state import AcceleratorState  # noqa: E402
from accelerate.utils import extract_model_from_parallel  # noqa: E402

from tests.support.models import tiny_model, tokens  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)


def mixed(module):
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(module)


def hooked(module):
    return add_hook_to_module(module, ModelHook())


ACCELERATE = {
    "mixed": mixed,
    "hooked": hooked,
    "mixed over hooked": lambda module: mixed(hooked(module)),
    "hooked over mixed": lambda module: hooked(mixed(module)),
    "unhooked": lambda module: remove_hook_from_module(hooked(module)),
    "unwrapped": lambda module: extract_model_from_parallel(mixed(module), keep_fp32_wrapper=False),
}


def closure(module):
    inner = module.forward
    return lambda x: inner(x)


def attribute(module):
    module.inner = module.forward
    return lambda x: module.inner(x)


class Calling:
    def __init__(self, module):
        self.inner = {"forward": module.forward}

    def __call__(self, x):
        return self.inner["forward"](x)


FOREIGN = {
    "closure": closure,
    "attribute": attribute,
    "object": Calling,
    "default": lambda module: lambda x, inner=module.forward: inner(x),
    "partial": lambda module: functools.partial(type(module).forward, module),
    "compiled": lambda module: torch.compile(module.forward, backend="eager"),
}
KINDS = {
    "converted": (lambda: nn.Linear(32, 32), lambda module: octavo.convert(module, "mxfp4")),
    "fused": (lambda: nn.LayerNorm(32), lambda module: octavo.convert(module, fuse=True)),
    "packed": (lambda: nn.Linear(32, 32), lambda module: octavo.pack(module, "int8")),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", ACCELERATE)
def test_accelerates_wrappers_may_come_first_or_last(wrapper, kind):
    (build, change), wrap, x = KINDS[kind], ACCELERATE[wrapper], torch.randn(4, 32)
    stock = build()
    first, last = change(wrap(copy.deepcopy(stock))), wrap(change(copy.deepcopy(stock)))
    assert type(first) is type(last) is not type(stock)
    assert_same_bits(first(x), last(x))
    expected = wrap(copy.deepcopy(octavo.revert(change(stock))))(x)
    for module in (first, last):
        assert_same_bits(octavo.revert(module)(x), expected)
        if wrapper != "mixed over hooked":  # wrappers come off from the outside
            remove_hook_from_module(module)
        assert_same_bits(extract_model_from_parallel(module, keep_fp32_wrapper=False)(x), stock(x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", FOREIGN)
def test_a_wrapper_that_came_later_follows_revert(wrapper, kind):
    (build, change), x = KINDS[kind], torch.randn(4, 32)
    module = change(build())
    expected = octavo.revert(copy.deepcopy(module))(x)
    module.forward = FOREIGN[wrapper](module)
    assert_same_bits(octavo.revert(module)(x), expected)
    assert "forward" in vars(module)


def test_reverting_a_copy_leaves_the_originals_wrapper_alone():
    layer, x = mixed(octavo.convert(nn.Linear(32, 32), "mxfp4")), torch.randn(4, 32)
    before = layer(x)
    assert not torch.equal(octavo.revert(copy.deepcopy(layer))(x), before)
    assert_same_bits(layer(x), before)


def test_trainer_in_bf16_trains_with_the_loss_fused(tmp_path):
    import transformers

    model, seen = tiny_model("Llama", num_hidden_layers=1), []
    model.register_forward_hook(lambda _, inputs, result: seen.append(result.logits))
    args = transformers.TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, bf16=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    callback = octavo.integrations.OctavoCallback("fp8", fuse=True, fuse_loss=True)
    data = [{"input_ids": row, "labels": row} for row in tokens()]
    transformers.Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
    octavo.revert(model).train()(tokens(), labels=tokens())
    assert [logits is None for logits in seen] == [True, True, False]
