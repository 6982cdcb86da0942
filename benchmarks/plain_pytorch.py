"""Algorithm 3 on ResNet-20 as one would first write it: eager, float32, no tuning.

Prints the mean seconds per update: whole, and without loading and augmenting the batch.
"""

import time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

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


class Images(Dataset[tuple[Tensor, int]]):
    """Random pixels, served as torchvision serves CIFAR's."""

    def __init__(self) -> None:
        self.pixels = np.random.default_rng(0).integers(
            256, size=(10_000, 32, 32, 3), dtype=np.uint8
        )
        crop, flip = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose(
            [crop, flip, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
        )

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), index % 10


def main() -> None:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(*convolve(3, 16), nn.ReLU(), *map(Block, widths, widths[1:]), *head)
    weights = list(model.parameters())
    v = [torch.zeros_like(w) for w in weights]
    batches = iter(DataLoader(Images(), batch_size=128, shuffle=True))
    loading_s = 0.0
    for update in range(WARM_UP_UPDATES + TIMED_UPDATES):
        if update == WARM_UP_UPDATES:
            started_s, loading_s = time.perf_counter(), 0.0
        loading_s -= time.perf_counter()
        images, labels = next(batches)
        loading_s += time.perf_counter()
        ascent = torch.autograd.grad(F.cross_entropy(model(images), labels), weights)
        scale = RHO / torch.stack([g.norm() for g in ascent]).norm()
        for w, up in zip(weights, ascent, strict=True):
            w.data += scale * up
        descent = torch.autograd.grad(F.cross_entropy(model(images), labels), weights)
        for w, up, g, squares in zip(weights, ascent, descent, v, strict=True):
            squares += g * g
            w.data -= scale * up + LEARNING_RATE * g / (squares + DAMPING).sqrt()
    total_s = time.perf_counter() - started_s
    print(total_s / TIMED_UPDATES, (total_s - loading_s) / TIMED_UPDATES)


if __name__ == "__main__":
    main()
