"""Algorithm 3 as one would first write it: eager, float32, no tuning.

Takes a task, a batch size and a device, and prints the mean seconds per update.
"""

import itertools
import math
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from peer.settings import Settings
from peer.tasks.task import Task

WARM_UP_UPDATES, TIMED_S = 5, 10
GPU_WORKERS = 8  # or else the GPU would wait for the images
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


def resnet20() -> nn.Module:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(
        *convolve(3, 16), nn.ReLU(), *map(Block, widths[:-1], widths[1:], strict=True), *head
    )


def update_s(name: str, batch_size: int, device: torch.device) -> float:
    task = Task(Settings(task=name))
    model = (resnet20() if name == "cifar10" else task.model()).to(device)
    data = Images() if name == "cifar10" else task.dataset("train_data")
    workers = 0 if device.type == "cpu" else GPU_WORKERS
    loader = DataLoader(
        data,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=bool(workers),
        pin_memory=bool(workers),
    )
    weights = list(model.parameters())
    v = [torch.zeros_like(w) for w in weights]
    batches, began_s = itertools.chain.from_iterable(itertools.repeat(loader)), math.inf
    for update, loaded in enumerate(batches, start=-WARM_UP_UPDATES):
        batch = [tensor.to(device, non_blocking=True) for tensor in loaded]
        if update == 0:
            began_s = time.perf_counter()
        if time.perf_counter() > began_s + TIMED_S:
            break
        ascent = torch.autograd.grad(task.loss(model, batch), weights)
        scale = RHO / torch.stack([g.norm() for g in ascent]).norm()
        for w, up in zip(weights, ascent, strict=True):
            w.data += scale * up
        descent = torch.autograd.grad(task.loss(model, batch), weights)
        for w, up, g, squares in zip(weights, ascent, descent, v, strict=True):
            squares += g * g
            w.data -= scale * up + LEARNING_RATE * g / (squares + DAMPING).sqrt()
    weights[0].cpu()  # waits for the GPU
    return (time.perf_counter() - began_s) / update


if __name__ == "__main__":
    print(update_s(sys.argv[1], int(sys.argv[2]), torch.device(sys.argv[3])))
