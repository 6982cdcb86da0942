"""CIFAR-100 with ResNet-32."""

from functools import partial

from peer.tasks import cifar
from peer.tasks.resnet import ResNet

model = partial(ResNet, depth=32, classes=100)
train_data = partial(cifar.load, classes=100, part="train")
test_data = partial(cifar.load, classes=100, part="test")
prepare = cifar.prepare
