"""The CIFAR ResNets of He et al. (2016), with their parameter-free shortcuts.

Shortcuts and pooling work on an N×H×W×C view. On the N×C×H×W tensor, their gradients would come
back in that order, and push the whole backward pass off the channels-last kernels.
"""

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
        self._padding = (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self._padding:
            halved = x.permute(0, 2, 3, 1)[:, ::2, ::2]
            x = F.pad(halved, (self._padding, self._padding)).permute(0, 3, 1, 2)
        return residual.add_(x).relu_()


class ResNet(nn.Module):
    def __init__(self, depth: int, classes: int) -> None:
        super().__init__()
        widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
        self.conv = _convolution(3, widths[0])
        self.bn = nn.BatchNorm2d(widths[0])
        self.blocks = nn.Sequential(*map(_Block, [widths[0], *widths], widths))
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.bn(self.conv(images)).relu_())
        logits: Tensor = self.head(features.permute(0, 2, 3, 1).mean((1, 2)))
        return logits
