"""A torchvision classifier with a head for the agreed classes, and its inputs."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal

import safetensors.torch
import torch
import torchvision
from pydantic import Field
from torch import Tensor, nn

from peer.errors import UserError, suggest
from peer.settings import MAX_IMAGE_SIZE
from peer.tasks.names import Classes, Message, Name
from peer.tasks.pixels import Colour, standardized


class ImagesSchema(Message):
    task: Literal["images"] = "images"
    classes: Classes
    model: Name
    image_size: int = Field(ge=1, le=MAX_IMAGE_SIZE)
    # ImageNet's, for values from 0 to 1.
    mean: Colour = (0.485, 0.456, 0.406)
    deviation: Colour = (0.229, 0.224, 0.225)


def loaded_side(image_size: int) -> int:
    """With a margin to crop from, as in ImageNet's 256 for 224."""
    return round(image_size * 8 / 7)


def inputs_of(pixels: Tensor, schema: ImagesSchema, training: bool) -> Tensor:
    """Cropped at random in training. Never mirrored, since left and right may be the classes."""
    size, margin = schema.image_size, pixels.shape[1] - schema.image_size
    corners = torch.randint(margin + 1, (len(pixels), 2)).tolist() if training else None
    crops = [
        image[top : top + size, left : left + size]
        for image, (top, left) in zip(
            pixels, corners or [[margin // 2] * 2] * len(pixels), strict=True
        )
    ]
    return standardized(torch.stack(crops), schema.mean, schema.deviation, unit=255)


def network(schema: ImagesSchema, weights: Path | str = "none", freeze: bool = False) -> nn.Module:
    """`weights` is none, imagenet or a file."""
    net = _built(schema.model, pretrained=weights == "imagenet")
    name, old = [(n, m) for n, m in net.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
    inputs, outputs = old.weight.shape[1], len(schema.classes)
    head = (
        nn.Linear(inputs, outputs) if isinstance(old, nn.Linear) else nn.Conv2d(inputs, outputs, 1)
    )
    net.set_submodule(name, head)
    if isinstance(weights, Path):
        _load_backbone(net, name, weights)
    if freeze:
        net.requires_grad_(False)
        head.requires_grad_(True)
        for layer in net.modules():
            if isinstance(layer, nn.BatchNorm2d):
                _freeze_statistics(layer)
    return net


def _freeze_statistics(layer: nn.BatchNorm2d) -> None:
    """As frozen parameters, they need not travel."""
    layer.register_forward_pre_hook(lambda layer, inputs: setattr(layer, "training", False))
    layer.eval()
    for name in ("running_mean", "running_var"):
        setattr(layer, name, nn.Parameter(getattr(layer, name), requires_grad=False))


def _built(model: str, pretrained: bool) -> nn.Module:
    if model not in (known := torchvision.models.list_models(torchvision.models)):
        raise UserError(f"torchvision has no classifier '{model}'.{suggest(model, known)}")
    # These two come with further heads, and with an input scaling of their own.
    options = (
        {"transform_input": True, "init_weights": False}
        if model in ("googlenet", "inception_v3")
        else {}
    )
    try:
        with redirect_stdout(sys.stderr):
            net: nn.Module = torchvision.models.get_model(
                model, weights="DEFAULT" if pretrained else None, **options
            )
    except OSError as error:
        raise UserError(
            f"Cannot download the ImageNet weights of {model}: {error}. Give `weights` a file that "
            "has them, or none."
        ) from None
    for name in {"aux_logits", "AuxLogits", "aux1", "aux2"} if options else ():
        setattr(net, name, None)
    return net


def _load_backbone(net: nn.Module, head: str, file: Path) -> None:
    try:
        if file.suffix.lower() == ".safetensors":
            entries = safetensors.torch.load_file(file)
        else:
            entries = torch.load(file, "cpu", weights_only=True)
        backbone = {
            name: value for name, value in entries.items() if not name.startswith(f"{head}.")
        }
        missing = net.load_state_dict(backbone, strict=False).missing_keys
    except Exception as error:
        raise UserError(f"{file} holds no weights for this model: {error!s:.300}") from None
    if missing := [name for name in missing if not name.startswith(f"{head}.")]:
        raise UserError(f"{file} holds no weights for this model: it lacks '{missing[0]}'.")
