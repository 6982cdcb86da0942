"""An ImageNet ResNet-18 (Wightman et al., 2021) with a new head, on CIFAR-10 at 64×64 pixels."""

import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.tasks import resnet8

train_data, test_data = resnet8.train_data, resnet8.test_data


def model() -> nn.Module:
    net: nn.Module = torchvision.models.resnet18()
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    net.fc = nn.Linear(512, 10)
    return net


def prepare(batch: list[Tensor], training: bool) -> list[Tensor]:
    images, labels = resnet8.prepare(batch, training)
    return [F.interpolate(images, scale_factor=2, mode="bilinear"), labels]
