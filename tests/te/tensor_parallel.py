"""Checks for two gloo ranks: `octavo.te`'s shards give the result of one whole layer in float64."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import octavo
import octavo.te as te
from tests.support.checks import relative_error


def shard(name, whole, own, gated=False):
    """This rank's part of a tensor, by the marks on its parameter. Gate and up are split one by one."""
    if not getattr(own, "tensor_model_parallel", False) or own.shape == whole.shape:
        return whole
    parts = whole.chunk(2 if gated and "fc1" in name else 1)
    return torch.cat([part.chunk(2, own.partition_dim)[dist.get_rank()] for part in parts])


def compare(build, x, split_in=None, split_out=None, recipe=None, gated=False, formula=None, **given):
    """`split_in` and `split_out` are the axes along which the ranks split the input and the output."""

    def part(tensor, axis):
        return tensor if axis is None else tensor.chunk(2, axis)[dist.get_rank()]

    whole, ours = build(), build(tp_size=2)
    ours.set_tensor_parallel_group(dist.group.WORLD)
    with torch.no_grad():
        for (name, full), own in zip(whole.named_parameters(), ours.parameters(), strict=True):
            own.copy_(shard(name, full.add_(torch.randn_like(full) * 0.2), own, gated))
    whole = whole if recipe else whole.double()
    inputs = (
        x.to(torch.float32 if recipe else torch.float64, copy=True).requires_grad_(),
        part(x, split_in).clone().requires_grad_(),
    )
    with te.autocast(recipe is not None, recipe=recipe):
        expected = formula(whole, inputs[0]) if formula else whole(inputs[0], **given)
        actual = ours(inputs[1], **given)
    g = torch.randn(expected.shape)
    expected.backward(g.to(expected))
    actual.backward(part(g, split_out))
    pairs = [(actual, part(expected, split_out)), (inputs[1].grad, part(inputs[0].grad, split_in))]
    for (name, full), own in zip(whole.named_parameters(), ours.parameters(), strict=True):
        if getattr(own, "sequence_parallel", False):  # as in Transformer Engine, the trainer sums these
            dist.all_reduce(own.grad)
        if "key_bias" not in name:  # softmax cancels it, so its gradient is only noise
            pairs.append((own.grad, shard(name, full.grad, own, gated)))
    for index, (own, exact) in enumerate(pairs):
        assert own.shape == exact.shape
        assert relative_error(own, exact) < (2e-2 if recipe else 1e-5), (index, relative_error(own, exact))


def te_tensor_parallel_layers_equal_whole_ones(folder):
    torch.manual_seed(0)
    x, cpu = torch.randn(4, 3, 16), {"device": "cpu"}
    for by_rows in (False, True):
        first, common = 0 if by_rows else None, {"sequence_parallel": by_rows, **cpu}

        def layer(kind, *sizes, common=common, **options):
            return lambda **ranks: kind(*sizes, **options, **common, **ranks)

        def plain(whole, x):
            return F.linear(x, whole.weight, whole.bias)

        def mlp(whole, x):
            normed = F.layer_norm(x, (16,), whole.layer_norm_weight, whole.layer_norm_bias)
            gate, up = F.linear(normed, whole.fc1_weight, whole.fc1_bias).chunk(2, -1)
            return F.linear(F.silu(gate) * up, whole.fc2_weight, whole.fc2_bias)

        compare(layer(te.Linear, 16, 12, parallel_mode="column"), x, first, -1, formula=plain)
        compare(layer(te.Linear, 16, 12, parallel_mode="row"), x, -1, first, formula=plain)
        compare(layer(te.LayerNormLinear, 16, 12, parallel_mode="column"), x, first, -1)
        mlps = layer(te.LayerNormMLP, 16, 12, activation="swiglu", set_parallel_mode=True)
        compare(mlps, x, first, first, gated=True, formula=mlp)
        for fused, given in ((False, {"core_attention_bias_type": "alibi"}), (True, {})):
            options = {"set_parallel_mode": True, "fuse_qkv_params": fused, "activation": "swiglu"}
            block = layer(te.TransformerLayer, 16, 12, 4, 2, 1e-5, 0.0, 0.0, **options)
            compare(block, x, first, first, gated=True, **given)
        # No block of MXFP8 crosses a shard, so the ranks round as one device does.
        block = layer(te.TransformerLayer, 128, 128, 4, 2, 1e-5, 0.0, 0.0, set_parallel_mode=True)
        compare(block, torch.randn(16, 4, 128), first, first, te.recipe.MXFP8BlockScaling())


def te_ranks_gather_norm_outputs_reduce_amaxes_and_refuse_uneven_rows(folder):
    rank, ranks = dist.get_rank(), {"tp_group": dist.group.WORLD, "sequence_parallel": True, "device": "cpu"}
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    for gathered in (False, True):
        options = {"return_layernorm_output": True, "return_layernorm_output_gathered": gathered}
        _, normed = te.LayerNormLinear(8, 8, parallel_mode="column", **options, **ranks)(x.chunk(2)[rank])
        assert (
            relative_error(normed, F.layer_norm((x if gathered else x.chunk(2)[rank]).double(), (8,))) < 1e-6
        )
    with pytest.raises(octavo.OctavoError, match="its size is 3"):
        te.Linear(8, 8, parallel_mode="row", **ranks)(torch.ones(3, 4))
    with pytest.raises(octavo.OctavoError, match="tp_size=4, but the group has 2"):
        te.Linear(8, 8, tp_size=4).set_tensor_parallel_group(dist.group.WORLD)
    alone = [dist.new_group([own]) for own in range(2)][rank]
    for group, amax in ((None, 2), (alone, 1 + rank)):
        layer = te.Linear(8, 8, device="cpu")
        with te.autocast(recipe=te.recipe.DelayedScaling(), amax_reduction_group=group):
            layer(torch.full((2, 8), 1.0 + rank))
        octavo.step(layer)
        state = octavo.scaling_state(copy.deepcopy(layer))
        assert next(own for name, own in state.items() if name.endswith("input_history"))[0] == amax
