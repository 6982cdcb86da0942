"""Softmax regression in float64, whose gradient is easily worked out by hand."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES, CLASSES = 12, 5


def model():
    net = nn.Linear(FEATURES, CLASSES, dtype=torch.float64)
    with torch.no_grad():
        net.weight.copy_(torch.arange(CLASSES * FEATURES).view(CLASSES, -1).sin() / 4)
        net.bias.copy_(torch.arange(CLASSES) / 10)
    return net


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, FEATURES, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))


def train_data(data):
    return samples(96, seed=1)


def test_data(data):
    return samples(50, seed=2)
