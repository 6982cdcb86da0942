"""The CIFAR ResNets of He et al. (2016), with their parameter-free shortcuts.

Slicing, padding and `mean` would give their gradients in N×C×H×W order, and push the backward pass
off the fast layouts. So a shortcut is a fixed convolution, and the mean is a pooling.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    # PyTorch's initial weights. Behind BatchNorm, He's larger ones only shorten every step.
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, outputs, stride=outputs // inputs)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.widening: Tensor | None
        widening = torch.eye(outputs, inputs).roll((outputs - inputs) // 2, 0)[..., None, None]
        self.register_buffer("widening", widening if outputs > inputs else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.widening is not None:
            x = F.conv2d(x, self.widening, stride=2)
        return residual.add_(x).relu_()


class ResNet(nn.Module):
    def __init__(self, depth: int, classes: int) -> None:
        super().__init__()
        widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
        self.conv = _convolution(3, widths[0])
        self.bn = nn.BatchNorm2d(widths[0])
        self.blocks = nn.Sequential(*map(_Block, [widths[0], *widths[:-1]], widths, strict=True))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.bn(self.conv(images)).relu_())
        logits: Tensor = self.head(F.avg_pool2d(features, features.shape[2:], 1).flatten(1))
        return logits
