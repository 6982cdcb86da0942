"""CIFAR-10 with ResNet-20."""

from functools import partial

from peer.tasks import cifar
from peer.tasks.resnet import ResNet

model = partial(ResNet, depth=20, classes=10)
train_data = partial(cifar.load, classes=10, part="train")
test_data = partial(cifar.load, classes=10, part="test")
prepare = cifar.prepare
