"""Algorithm 3 on ResNet-20 as one would first write it: eager, float32, no tuning.

Prints the mean seconds per update. It loads and augments no data, which flatters it.
"""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WARM_UP_UPDATES, TIMED_UPDATES = 5, 60
RHO, LEARNING_RATE, DAMPING = 0.05, 0.001, 1e-5


def convolve(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first, second = convolve(inputs, outputs, outputs // inputs), convolve(outputs, outputs)
        self.body = nn.Sequential(*first, nn.ReLU(), *second)
        self.extra = (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        shortcut = (
            F.pad(x[..., ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        )
        return F.relu(self.body(x) + shortcut)


def main() -> None:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(*convolve(3, 16), nn.ReLU(), *map(Block, widths, widths[1:]), *head)
    weights = list(model.parameters())
    v = [torch.zeros_like(w) for w in weights]
    for update in range(WARM_UP_UPDATES + TIMED_UPDATES):
        if update == WARM_UP_UPDATES:
            started_s = time.perf_counter()
        images, labels = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
        ascent = torch.autograd.grad(F.cross_entropy(model(images), labels), weights)
        scale = RHO / torch.stack([g.norm() for g in ascent]).norm()
        for w, up in zip(weights, ascent, strict=True):
            w.data += scale * up
        descent = torch.autograd.grad(F.cross_entropy(model(images), labels), weights)
        for w, up, g, squares in zip(weights, ascent, descent, v, strict=True):
            squares += g * g
            w.data -= scale * up + LEARNING_RATE * g / (squares + DAMPING).sqrt()
    print((time.perf_counter() - started_s) / TIMED_UPDATES)


if __name__ == "__main__":
    main()
