"""A copy of the model as a file for plain PyTorch."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch

from peer.errors import UserError
from peer.protocol.values import Copy
from peer.store import Frozen
from peer.wire.layout import Layout
from peer.wire.objects import as_state
from peer.wire.tensors import unpack

MODEL_FORMAT = 1


def model_file(copy: Copy, layout: Layout, frozen: Frozen | None) -> bytes:
    views = unpack(frozen.weights, Layout.from_json(frozen.layout)) if frozen else {}
    views |= unpack(copy.weights, layout.of_model)
    tensors = {name: view.clone() for name, view in views.items()}
    about = {
        "format": MODEL_FORMAT,
        "updates": copy.journey.stamp.updates,
        "model_sha256": layout.sha256(copy.weights),
        "schema": json.loads(copy.schema or "null"),
    }
    # One key only: safetensors orders several arbitrarily, and equal models should be equal files.
    return safetensors.torch.save(tensors, metadata={"rwpeer": json.dumps(about)})


def load_state(path: Path | str) -> dict[str, Any]:
    """For `load_state_dict`, with the entries that are not dense tensors as they were."""
    return as_state(safetensors.torch.load_file(path))


def read_about(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about: dict[str, Any] = json.loads((file.metadata() or {})["rwpeer"])
        found = about["format"]
    except (
        safetensors.SafetensorError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
    ):
        cause = "is not a model that rwpeer wrote" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}.") from None
    if found != MODEL_FORMAT:
        raise UserError(
            f"{path} is in format {found}, and this rwpeer reads {MODEL_FORMAT}. Upgrade it."
        )
    return about
