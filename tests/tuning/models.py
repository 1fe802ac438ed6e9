import torch
from torch import nn

import octavo
from octavo.training.model import ByteLlama, Size


def llama(layers=3):
    return ByteLlama(Size(width=32, layers=layers, ffn=64, heads=2))


def tokens():
    return torch.arange(24).view(2, 12)


def narrow_and_wide():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256))


def only_wide_layers_gain(layer):
    return 0.6 if layer.out_features >= 256 else 2.5


def recipes(model):
    return {layer.name: layer.recipe and str(layer.recipe) for layer in octavo.summary(model).layers}


def reasons(model):
    return {layer.name: layer.reason for layer in octavo.summary(model).layers if not layer.recipe}
