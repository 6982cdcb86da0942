"""CIFAR-100, by default with ResNet-32."""

from functools import partial

from peer.tasks import cifar
from peer.tasks.resnet import ResNet


def model(name: str = "resnet32") -> ResNet:
    return ResNet(depth=int(name.removeprefix("resnet")), classes=100)


train_data = partial(cifar.load, classes=100, part="train")
test_data = partial(cifar.load, classes=100, part="test")
prepare = cifar.prepare
