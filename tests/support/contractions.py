"""Convolutions and grouped layers in float64, on operands that the oracle rounded."""

import copy

import pytest
import torch
from torch import nn

import octavo
from octavo.core.operand_plan import plan_for
from tests.support import layers, oracle
from tests.support.gemms import on_a_grid, operand

_HADAMARD = oracle.hadamard(torch.eye(16))

# The class, its options, and the shape of an input.
CONVOLUTIONS = {
    "plain": (nn.Conv2d, (40, 33, 3), {"padding": 1}, (3, 40, 7, 9)),
    "strided-dilated-grouped": (
        nn.Conv2d,
        (12, 34, (3, 2)),
        {"stride": (2, 3), "padding": (2, 1), "dilation": (2, 1), "groups": 2, "bias": False},
        (2, 12, 9, 11),
    ),
    "depthwise": (
        nn.Conv2d,
        (5, 10, 3),
        {"groups": 5, "padding": 1, "padding_mode": "reflect"},
        (2, 5, 6, 5),
    ),
    "same-and-even": (nn.Conv2d, (3, 7, (2, 4)), {"padding": "same"}, (3, 6, 7)),
    "circular-1d": (
        nn.Conv1d,
        (17, 8, 5),
        {"stride": 2, "padding": 3, "padding_mode": "circular"},
        (2, 17, 40),
    ),
    "replicate-1d": (nn.Conv1d, (4, 4, 3), {"padding": "same", "padding_mode": "replicate"}, (4, 9)),
    "3d": (nn.Conv3d, (34, 9, 3), {"padding": 1}, (2, 34, 4, 3, 5)),
    "strided-3d": (
        nn.Conv3d,
        (6, 10, (3, 2, 3)),
        {"stride": (2, 1, 3), "padding": (3, 0, 1), "dilation": (1, 2, 1), "groups": 2},
        (2, 6, 6, 4, 7),
    ),
    "same-3d": (nn.Conv3d, (3, 4, (2, 3, 1)), {"padding": "same", "dilation": (3, 1, 1)}, (3, 5, 4, 3)),
    "replicate-3d": (nn.Conv3d, (3, 4, 3), {"padding": 1, "padding_mode": "replicate"}, (1, 3, 2, 4, 3)),
    "transposed-1d": (nn.ConvTranspose1d, (17, 5, 7), {"stride": 3, "padding": 2}, (17, 11)),
    "transposed-2d": (
        nn.ConvTranspose2d,
        (36, 10, (4, 1)),
        {"stride": 2, "padding": (1, 0), "output_padding": (0, 1), "groups": 2},
        (2, 36, 5, 4),
    ),
    "transposed-3d": (
        nn.ConvTranspose3d,
        (6, 9, (3, 2, 2)),
        {"stride": (2, 2, 1), "padding": (1, 0, 1), "output_padding": 1, "dilation": (1, 2, 2), "groups": 3},
        (2, 6, 3, 2, 4),
    ),
    "dilated-transposed-3d": (
        nn.ConvTranspose3d,
        (3, 4, 2),
        {"stride": (3, 1, 2), "dilation": (2, 1, 1), "output_padding": (2, 0, 0), "bias": False},
        (1, 3, 4, 2, 3),
    ),
}


def convolution(name, recipe):
    cls, arguments, options, shape = CONVOLUTIONS[name]
    torch.manual_seed(0)
    layer = octavo.convert(cls(*arguments, **options), recipe, all_convolutions=True)
    return layer, on_a_grid(layers.batch(0, *shape))


class Grouped(nn.Module):
    """Three groups, of which the second is empty."""

    def __init__(self):
        super().__init__()
        self.layer = octavo.revert(octavo.nn.GroupedLinear(3, 48, 20))

    def forward(self, x):
        rows = x.flatten(0, 1)
        first = rows.shape[0] // 3
        return self.layer(rows, [first, 0, rows.shape[0] - first])


class AttentionOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(48, 2, batch_first=True)

    def forward(self, x):
        memory = x.flip(1)
        return self.layer(self.layer(x, x, x)[0], memory, memory)[0]


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.pointwise = nn.Conv1d(48, 20, 3, padding=1), nn.Conv1d(20, 8, 1)

    def forward(self, x):
        return self.pointwise(self.layer(x.mT))


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.up = nn.Conv3d(8, 6, 3, padding=1), nn.ConvTranspose3d(6, 4, 3, (2, 1, 1))

    def forward(self, x):
        return self.up(self.layer(x.unflatten(2, (8, 2, 3)).transpose(1, 2)))


class Routing(nn.Module):
    def __init__(self):
        from transformers.models.mixtral import modeling_mixtral as mixtral

        super().__init__()
        config = mixtral.MixtralConfig(hidden_size=48, intermediate_size=24, num_local_experts=4)
        config._experts_implementation = "eager"
        self.layer = mixtral.MixtralExperts(config)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.1)

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = rows[:, :3].softmax(1).topk(2)  # the last expert gets nothing
        return self.layer(rows, chosen, shares)


KINDS = {
    "convolution": Convolving,
    "grouped": Grouped,
    "attention": AttentionOptions,
    "experts": Routing,
    "video": Upsampling,
}


def model_of(kind, recipe=None, seed=0):
    """It takes [batch, length, 48]."""
    if kind == "experts":
        pytest.importorskip("transformers")
    torch.manual_seed(seed)
    return KINDS[kind]() if recipe is None else octavo.convert(KINDS[kind](), recipe, all_convolutions=True)


def rounded(matrix, spec, recipe, rng):
    """The float64 values of `matrix` as one operand, transformed back and lying as it did."""
    values = operand(matrix.float(), spec, recipe, rng)
    if spec.product.rotate:
        values = (values.unflatten(1, (-1, 16)) @ _HADAMARD.T).flatten(1)
    return values[:, : matrix.shape[spec.axis]].movedim(1, spec.axis)


def _rng_state(layer):
    return octavo.scaling_state(layer).get("backward_stream", torch.zeros(2)).cpu()


def _assert_within_rounding(actual, expected, device):
    """Tensor cores add FP8 products with fewer bits than float32 has."""
    tolerance = 2e-3 if device.type == "cuda" else 3e-6
    for name, mine, theirs in zip(("y", "grad_x", "grad_w", "grad_bias"), actual, expected, strict=False):
        assert mine.shape == theirs.shape, name
        assert (mine.cpu() - theirs).abs().max() <= tolerance * theirs.abs().max(), name


def assert_convolution_matches(layer, x):
    recipe, device, rng = layer.recipe, layer.weight.device, _rng_state(layer)
    plan, layer.weight.data = plan_for(recipe.to_json()), on_a_grid(layer.weight.data)
    plain = octavo.revert(copy.deepcopy(layer)).cpu().double()
    convolve = getattr(nn.functional, f"conv{'_transpose' * plain.transposed}{len(plain.kernel_size)}d")
    unpadded = x.double().reshape(-1, *x.shape[-plain.weight.ndim + 1 :]).requires_grad_()
    padding, amounts = plain.padding, plain._reversed_padding_repeated_twice
    source = unpadded
    if plain.padding_mode != "zeros" or amounts[::2] != amounts[1::2]:  # such padding is cast with the input
        source, padding = (
            nn.functional.pad(unpadded, amounts, plain.padding_mode.replace("zeros", "constant")),
            0,
        )

    def by_pixel(tensor, spec):
        last = tensor.detach().movedim(1, -1)
        return rounded(last.flatten(0, -2), spec, recipe, rng).reshape(last.shape).movedim(-1, 1)

    def out_first(w):
        return torch.cat([own.transpose(0, 1) for own in w.chunk(plain.groups)]) if plain.transposed else w

    def by_tap(spec):
        last = out_first(plain.weight.detach()).movedim((0, 1), (-2, -1))
        values = rounded(last.flatten(0, -2), spec, recipe, rng)
        return out_first(values.reshape(last.shape).movedim((-2, -1), (0, 1)))

    def contract(x, w, bias=None):
        extra = {"output_padding": plain.output_padding} if plain.transposed else {}
        return convolve(
            x, w, bias, plain.stride, padding, dilation=plain.dilation, groups=plain.groups, **extra
        )

    y = contract(by_pixel(source, plan.x_forward), by_tap(plan.w_forward), plain.bias).detach()
    g = on_a_grid(layers.batch(1, *y.shape))
    contract(source, by_tap(plan.w_for_input)).backward(by_pixel(g, plan.g_for_input))
    contract(by_pixel(source, plan.x_for_weight), plain.weight).backward(by_pixel(g, plan.g_for_weight))
    shape = plain(x.double()).shape
    expected = [
        y.view(shape),
        unpadded.grad.view(x.shape),
        plain.weight.grad,
        g.movedim(1, 0).flatten(1).sum(1),
    ]
    _assert_within_rounding(
        layers.forward_backward(layer, x.to(device), g.view(shape).to(device)), expected, device
    )


def _rounded_groups(parts, spec, recipe, rng):
    """Each group is rounded alone, but for what spans the tensor: its scale and the random bits' index."""
    cast = spec.cast
    if cast is None or not (cast.block is None or cast.scale == "e4m3" or cast.stochastic):
        return [rounded(part, spec, recipe, rng) if len(part) else part.double() for part in parts]
    if cast.block == (1, -1) and spec.axis == 0:  # side by side, each column is one group's
        height = max(map(len, parts))
        wide = torch.cat([nn.functional.pad(part, (0, 0, 0, height - len(part))) for part in parts], 1)
        columns = rounded(wide, spec, recipe, rng).chunk(len(parts), 1)
        return [values[: len(part)] for values, part in zip(columns, parts, strict=True)]
    multiple = 128 * (3 if cast.block and 3 in cast.block else 1)
    padded = [nn.functional.pad(part, (0, 0, 0, -len(part) % multiple)) for part in parts]
    whole = rounded(torch.cat(padded), spec, recipe, rng).split([len(part) for part in padded])
    kept = 16 if spec.product.rotate and spec.axis == 0 else 1
    return [values[: len(part) + -len(part) % kept] for values, part in zip(whole, parts, strict=True)]


def assert_grouped_matches(layer, sizes):
    recipe, device, rng = layer.recipe, layer.weight.device, _rng_state(layer)
    plan, layer.weight.data = plan_for(recipe.to_json()), on_a_grid(layer.weight.data)
    # Groups of very different sizes show a scale that leaks from one to the next.
    size = (16.0 ** -(torch.arange(len(sizes)) % 2)).repeat_interleave(torch.tensor(sizes))[:, None]
    x = on_a_grid(layers.batch(0, sum(sizes), layer.in_features)) * size
    g = on_a_grid(layers.batch(1, sum(sizes), layer.out_features)) * size
    xs, gs, ws = x.split(sizes), g.split(sizes), layer.weight.detach().cpu().unbind()

    def pairs(lefts, left_spec, rights, right_spec):
        """A Hadamard transform spreads rounding errors into its padding, so that is summed over too."""
        operands = []
        for parts, spec in ((lefts, left_spec), (rights, right_spec)):
            if spec.product.rotate:
                padding = [
                    (0, 0, 0, -len(part) % 16) if spec.axis == 0 else (0, -part.shape[1] % 16)
                    for part in parts
                ]
                parts = list(map(nn.functional.pad, parts, padding))
            operands.append(_rounded_groups(parts, spec, recipe, rng))
        return zip(*operands, strict=True)

    y = torch.cat([a @ b.T for a, b in pairs(xs, plan.x_forward, ws, plan.w_forward)])
    y += layer.bias.detach().cpu().repeat_interleave(torch.tensor(sizes), 0)
    grad_x = torch.cat([a @ b for a, b in pairs(gs, plan.g_for_input, ws, plan.w_for_input)])
    grad_w = torch.stack([a.T @ b for a, b in pairs(gs, plan.g_for_weight, xs, plan.x_for_weight)])
    on_device = torch.tensor(sizes, device=device)
    actual = layers.forward_backward(layer, x.to(device), g.to(device), lambda x: layer(x, on_device))
    _assert_within_rounding(actual, [y, grad_x, grad_w, torch.stack([part.sum(0) for part in gs])], device)
    for group in range(len(sizes)):  # the small groups, against their own size
        _assert_within_rounding([actual[2][group]], [grad_w[group]], device)


def assert_predicted_shapes_are_true(recipe, backend, device):
    """What the forward ops give on the meta device, as torch.compile sees them, and on `device`."""
    recipe, x = octavo.recipe(recipe), layers.batch(0, 1, 5, 4, 7).to(device)
    shared, window = (None, None, None, recipe.to_json(), backend), [2, 1, 1, 1, 0, 0, 1, 1, 1]
    sizes = torch.tensor([1, 3], device=device)
    for op, arguments in (
        (torch.ops.octavo.convolution_forward_v3, (x, x[:, :, :2, :1], None, *shared, window, False)),
        (torch.ops.octavo.grouped_forward_v3, (x[0, 0], x[0, :2], sizes, *shared)),
    ):
        on_meta = [each.to("meta") if isinstance(each, torch.Tensor) else each for each in arguments]
        results = (op(*each, torch.float32, bool(recipe.grad_weight.rhs)) for each in (arguments, on_meta))
        real, predicted = ([(each.shape, each.dtype) for each in result] for result in results)
        assert real == predicted
