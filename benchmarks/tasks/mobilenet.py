"""torchvision's MobileNetV2 on random images of 64×64 pixels, for timing."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import mobilenet_v2


def model() -> nn.Module:
    net: nn.Module = mobilenet_v2(num_classes=10)
    return net


def train_data(data: Path) -> TensorDataset:
    return TensorDataset(torch.randn(1000, 3, 64, 64), torch.randint(10, (1000,)))
