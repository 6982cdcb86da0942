"""A copy of the model as a file for plain PyTorch."""

import json
from pathlib import Path

import safetensors.torch

from peer.disk import write_durably
from peer.protocol.values import Copy
from peer.wire.layout import Layout
from peer.wire.tensors import unpack

MODEL_FORMAT = 1


def export_model(copy: Copy, layout: Layout, path: Path) -> None:
    tensors = {name: view.clone() for name, view in unpack(copy.weights, layout).items()}
    about = {
        "format": MODEL_FORMAT,
        "updates": copy.journey.stamp.updates,
        "model_sha256": layout.sha256(copy.weights),
    }
    # One key only: safetensors orders several arbitrarily, and equal models should be equal files.
    write_durably(path, safetensors.torch.save(tensors, metadata={"rwpeer": json.dumps(about)}))
