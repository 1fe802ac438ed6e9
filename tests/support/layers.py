"""Small models, and passes through them."""

import torch
from torch import nn

import octavo


def layer(recipe, in_features=48, out_features=32, seed=0, **options):
    torch.manual_seed(seed)
    return octavo.convert(nn.Linear(in_features, out_features, **options), recipe)


def mlp(recipe=None, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 48))
    return model if recipe is None else octavo.convert(model, recipe)


def batch(step, *shape):
    return torch.randn(*shape or (24, 48), generator=torch.Generator().manual_seed(100 + step))


def forward_backward(model, x, g=None, call=None):
    """The output, the input's gradient and every parameter's."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    y.backward(batch(-1, *y.shape).to(y) if g is None else g)
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def train(model, optimizer, steps, call=None, shape=()):
    """Inputs change in size from step to step, so that a delayed scale differs from a current one."""
    results = []
    for step in steps:
        results += forward_backward(model, batch(step, *shape) * (1 + step % 3), call=call)
        optimizer.step()
    return results


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def warmed(recipe="fp8-delayed"):
    model = mlp(recipe)
    optimizer = sgd(model)
    train(model, optimizer, range(3))
    return model, optimizer
