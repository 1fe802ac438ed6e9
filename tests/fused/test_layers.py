"""Octavo's fused layers against the same layers put together from their parts."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import octavo
from octavo.kernels.runtime import registry
from octavo.nn import functional
from tests.support.cases import COMPOSED, QUANTISED, UNUSUAL
from tests.support.checks import assert_all_same, cpu_casts, relative_error
from tests.support.gradients import outputs_and_gradients

RECIPES = {**{name: name for name in ("fp32", *QUANTISED)}, **UNUSUAL}


def train(model, forward, x, steps=2):
    """Everything that a few steps give and leave."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(steps):
        leaf = (x * (1 + step)).requires_grad_()
        y = forward(model, leaf)
        y.square().mean().backward()
        seen += [y, leaf.grad, *(weight.grad for weight in model.parameters())]
        optimizer.step()
        optimizer.zero_grad()
    return [*seen, *octavo.scaling_state(model).values()]


def mlp_by_parts(mlp, x):
    return mlp.fc2(functional.activation(mlp.fc1(mlp.norm(x)), mlp.activation))


def assert_fusing_changes_no_bit(recipe, device, dtype=torch.float32):
    mlp = octavo.nn.NormMLP(
        40, 70, device=device, dtype=dtype, recipe=recipe, activation="swiglu", exact_activations=True
    )
    x, duplicate = torch.randn(3, 7, 40, device=device, dtype=dtype), copy.deepcopy(mlp)
    assert_all_same(train(mlp, lambda mlp, x: mlp(x), x), train(duplicate, mlp_by_parts, x))


@pytest.mark.parametrize("name", RECIPES)
def test_codes_written_by_a_fused_op_are_those_of_a_plain_cast(device, name):
    assert_fusing_changes_no_bit(RECIPES[name], device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_output_is_rounded_before_it_is_cast(device, dtype):
    assert_fusing_changes_no_bit("fp8-delayed", device, dtype)


@pytest.mark.parametrize("anywhere", ["hopper"], indirect=True)
@pytest.mark.parametrize("name", ["fp8-delayed", "nvfp4", "rescale"])
def test_the_triton_cast_computes_its_own_tiles(anywhere, name):
    assert_fusing_changes_no_bit(RECIPES[name], anywhere, torch.bfloat16)


@pytest.mark.parametrize("anywhere", ["hopper"], indirect=True)
def test_the_triton_kernels_pass_their_own_checks(anywhere, monkeypatch):
    monkeypatch.setattr("octavo.ops.self_check.ALIGNED_ROWS", 64)
    real = registry._problem
    monkeypatch.setattr(
        registry,
        "_is_verified",
        lambda entry, name: " " not in entry.op or not problems.append((entry.op, real(entry, name))),
    )
    problems = []
    block = octavo.nn.TransformerLayer(
        32, 48, 2, recipe="fp8-delayed", activation="geglu", rotary_base=100.0, fp8_attention=True
    )
    y = functional.softmax(block(torch.randn(1, 5, 32)), is_causal=True)
    functional.linear_cross_entropy(y, torch.randn(9, 32), torch.ones(1, 5).long()).backward()
    assert {problem for _, problem in problems} == {None}
    assert len({op for op, _ in problems}) == 10


@pytest.mark.parametrize("op", ["norm", "activation"])
def test_a_wrong_kernel_is_refused_with_a_warning(monkeypatch, op):
    from octavo.ops import fused

    def spoiled(backend, name, direction):
        function = real(backend, name, direction)
        if (backend, name, direction) != ("cpu", op, "forward"):
            return function
        return lambda x, *rest: function(x * 1.01 + 0.1, *rest)

    real, mlp, x = fused._function, octavo.nn.NormMLP(8, 8, recipe="fp32", norm="rmsnorm"), torch.randn(3, 8)
    monkeypatch.setattr(fused, "_function", spoiled)
    registry.reset()
    try:
        with pytest.warns(UserWarning, match=f"refuses the kernel 'numba' for {op} forward"):
            y = mlp(x)
    finally:
        registry.reset()
    torch.testing.assert_close(y, mlp.fc2(F.gelu(mlp.fc1(F.rms_norm(x, (8,), eps=1e-5)))))


def attention_formula(layer, x, mask=None):
    def project(linear, x):
        return F.linear(x, linear.weight.double(), linear.bias.double())

    def heads(linear, turned):
        y = project(linear, x).unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
        if turned:
            half = layer.head_dim // 2
            angles = torch.arange(x.shape[1])[:, None] * layer.rotary_base ** (
                -torch.arange(half).double() / half
            )
            y = torch.complex(y[..., :half], y[..., half:]) * torch.polar(torch.ones_like(angles), angles).to(
                y.device
            )
            y = torch.cat([y.real, y.imag], -1)
        return y.repeat_interleave(layer.q_proj.out_features // linear.out_features, 1)

    keep = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    scores = heads(layer.q_proj, True) @ heads(layer.k_proj, True).mT / math.sqrt(layer.head_dim)
    shares = scores.masked_fill(~(keep if mask is None else keep & mask), -1e300).softmax(-1)
    return project(layer.o_proj, (shares @ heads(layer.v_proj, False)).transpose(1, 2).flatten(2)), shares


@pytest.mark.parametrize("need_weights", [False, True])
def test_grouped_rotary_attention_matches_float64(device, need_weights):
    layer = octavo.nn.Attention(
        20, 6, device=device, recipe="fp32", num_kv_heads=2, head_dim=10, rotary_base=50.0
    )
    x, mask = torch.randn(2, 9, 20, device=device), (torch.arange(9, device=device) != 4).view(1, 1, 1, 9)
    actual = outputs_and_gradients(lambda x: layer(x, mask, need_weights=need_weights), x)
    expected = outputs_and_gradients(
        lambda x: attention_formula(layer, x, mask)[: 1 + need_weights], x.double()
    )
    assert max(map(relative_error, actual, expected)) < 1e-5


def block_formula(block, x):
    def norm(layer, x):
        return F.rms_norm(x, (x.shape[-1],), layer.weight.double() + 1, 1e-5)

    mlp = copy.deepcopy(block.mlp).double()
    x = x + attention_formula(block.attention, norm(block.norm, x))[0]
    gate, up = F.linear(norm(mlp.norm, x), mlp.fc1.weight, mlp.fc1.bias).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, mlp.fc2.weight, mlp.fc2.bias)


def llama_block(recipe, **options):
    fixed = {
        "activation": "swiglu",
        "norm": "rmsnorm",
        "zero_centered": True,
        "rotary_base": 1e4,
        "num_kv_heads": 2,
    }
    return octavo.nn.TransformerLayer(64, 96, 4, recipe=recipe, **fixed | options)


@pytest.mark.parametrize(
    ("recipe", "options", "allowed"),
    [("fp32", {}, 1e-5), ("fp8", {}, 0.04), ("mxfp8", {"fp8_attention": True}, 0.04), ("nvfp4", {}, 0.15)],
)
def test_transformer_layer_matches_float64(device, recipe, options, allowed):
    block, x = llama_block(recipe, device=device, **options), torch.randn(2, 19, 64, device=device)
    expected = outputs_and_gradients(lambda x: block_formula(block, x), x.double())
    assert max(map(relative_error, outputs_and_gradients(block, x), expected)) < allowed


def test_siblings_share_one_cast_and_one_saved_copy(monkeypatch):
    layer, x, saved = octavo.nn.Attention(32, 2, recipe="mxfp8"), torch.randn(1, 5, 32), set()
    casts = cpu_casts(monkeypatch)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.add((t.data_ptr(), t.dtype, t.shape)) or t, lambda t: t
    ):
        layer(x)
    assert casts.count((5, 32)) == 3  # the input in both orientations, and the output layer's
    assert sum(dtype == torch.uint8 and shape == (5, 32) for _, dtype, shape in saved) == 1
    assert not hasattr(x, "_octavo_codes")


def test_a_hook_sees_real_values_and_may_change_them():
    layer, x = octavo.nn.NormLinear(16, 8, recipe="fp8"), torch.randn(4, 16)
    plain, seen = layer(x), []
    with layer.linear.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0])):
        assert torch.equal(layer(x), plain)
    torch.testing.assert_close(seen[0], F.layer_norm(x, (16,)))
    for hook in (lambda _, __, y: y.mul_(0), lambda _, __, y: y * 0):
        with layer.norm.register_forward_hook(hook):
            assert torch.equal(layer(x), layer.linear.bias.expand(4, 8))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
def test_checkpointing_changes_no_bit(recipe, reentrant):
    block, x = llama_block(recipe, fp8_attention=recipe == "nvfp4"), torch.randn(2, 9, 64)
    expected = train(copy.deepcopy(block), lambda block, x: block(x), x)
    assert_all_same(train(block, lambda block, x: checkpoint(block, x, use_reentrant=reentrant), x), expected)


@pytest.mark.parametrize(
    ("recipe", "compiler"),
    [
        ("fp8-delayed", "inductor"),
        ("mxfp8", "aot_eager"),
        pytest.param("fp8-rowwise", "aot_eager", marks=pytest.mark.exhaustive),
    ],
)
def test_compiled_blocks_agree_with_no_break_and_no_recompile(recipe, compiler):
    torch._dynamo.reset()
    block = llama_block(recipe, fp8_attention=recipe == "mxfp8")
    duplicate, compiled = (
        copy.deepcopy(block),
        torch.compile(block, fullgraph=True, dynamic=True, backend=compiler),
    )
    for index, length in enumerate((9, 21, 33)):
        x = torch.randn(3, length, 64)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = train(block, lambda _, x: compiled(x), x, steps=1)
        expected = train(duplicate, lambda duplicate, x: duplicate(x), x, steps=1)
        assert (
            max(
                relative_error(a, b) for a, b in zip(actual, expected, strict=True) if b.float().norm() > 1e-6
            )
            < 0.02
        )


def test_dtypes_empty_inputs_frozen_weights_and_the_meta_device():
    block = llama_block("fp8-delayed", fp8_attention=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = block(torch.randn(2, 3, 64))
    y.sum().backward()
    assert {y.dtype, *(weight.grad.dtype for weight in block.parameters())} == {torch.float32}
    for shape in ((0, 3, 64), (2, 0, 64)):
        block.zero_grad()
        block(torch.randn(shape)).sum().backward()
        assert not any(weight.grad.any() for weight in block.parameters())
    x = torch.randn(2, 3, 64)
    thawed = outputs_and_gradients(block.eval(), x)
    assert_all_same(outputs_and_gradients(block.requires_grad_(False), x), thawed)
    with torch.inference_mode():
        assert torch.equal(block(x), thawed[0])
    assert block.to("meta")(x.to("meta")).shape == x.shape


def test_reverted_layers_run_in_full_precision_and_keep_their_keys():
    block, x = llama_block(COMPOSED["weights-only"]), torch.randn(1, 4, 64)
    keys = list(block.state_dict())
    assert relative_error(octavo.revert(block)(x), block_formula(block, x.double())) < 1e-6
    assert list(block.state_dict()) == keys
    assert list(octavo.nn.LayerNorm(4).state_dict()) == list(nn.LayerNorm(4).state_dict())


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: octavo.nn.Attention(10, 3), "must divide hidden_size"),
        (lambda: octavo.nn.Attention(12, 4, num_kv_heads=3), "must divide num_heads"),
        (lambda: octavo.nn.Attention(12, 4, rotary_base=1e4), "even head_dim"),
        (lambda: octavo.nn.Attention(12, 4)(torch.ones(3, 12)), "batch, tokens"),
        (lambda: octavo.nn.NormMLP(4, 4, activation="mish"), "Choose from"),
        (lambda: octavo.nn.NormLinear(4, 4, norm="batch"), "layernorm, rmsnorm"),
    ],
)
def test_bad_options_name_the_cause(build, words):
    with pytest.raises(octavo.OctavoError, match=words):
        build()


class GatedAttention(octavo.nn.Attention):
    def forward(self, input, mask=None, **options):
        return super().forward(input, mask, **options) * input.sigmoid()


class DoubledNorm(octavo.nn.LayerNorm):
    def forward(self, input):
        return super().forward(input) * 2


@pytest.mark.parametrize("change", ["attention", "norm", "checkpoint"])
def test_a_replaced_or_wrapped_part_of_a_block_gets_real_values(change):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    block, x = octavo.nn.TransformerLayer(24, 40, 2, exact_activations=True), torch.randn(2, 5, 24)
    if change == "norm":
        block.norm = DoubledNorm(24)
    else:
        block.attention = (
            GatedAttention(24, 2) if change == "attention" else checkpoint_wrapper(block.attention)
        )
    y, total = block.mlp(block.attention(block.norm(x)), x)
    actual, expected = (
        (out, *torch.autograd.grad(out.square().sum(), list(block.parameters())))
        for out in (block(x), total + y)
    )
    torch.testing.assert_close(actual, expected)
