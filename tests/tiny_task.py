"""A task that trains in milliseconds, and misbehaves when files beside it say so."""

import os
import select
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

HERE = Path(__file__).parent


def model():
    net = nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)
    )
    if (HERE / "ballast").exists():
        net.register_buffer("ballast", torch.rand(int((HERE / "ballast").read_text()) // 4))
    return net


def samples(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def train_data(data):
    return samples(0 if (HERE / "empty").exists() else 240, seed=1)


def test_data(data):
    return samples(100, seed=2)


def pause(duration_s):
    select.select([], [], [], duration_s)  # time.sleep fails under faketime


def misbehave():
    while (HERE / "hold").exists():
        (HERE / "held").touch()
        pause(0.01)
    if (HERE / "slow").exists():
        pause(0.005)
    if (HERE / "raise").exists():
        raise ValueError("the sensor file is garbled")
    if (HERE / "die").exists():
        os._exit(137)


def loss(model, batch):
    if model.training:
        misbehave()
    scale = float("nan") if (HERE / "nan").exists() else 1
    return scale * nn.functional.cross_entropy(model(batch[0]), batch[1])
