"""CIFAR-10, by default with ResNet-20."""

from functools import partial

from peer.tasks import cifar
from peer.tasks.resnet import ResNet


def model(name: str = "resnet20") -> ResNet:
    return ResNet(depth=int(name.removeprefix("resnet")), classes=10)


train_data = partial(cifar.load, classes=10, part="train")
test_data = partial(cifar.load, classes=10, part="test")
prepare = cifar.prepare
