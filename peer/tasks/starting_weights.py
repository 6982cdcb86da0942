"""The schema that comes with the weights that the operator gave a run to start from."""

import json
from pathlib import Path

import safetensors

from peer.errors import UserError
from peer.settings import Settings
from peer.tasks.names import key_of


def schema_in(file: Path, settings: Settings) -> bytes:
    """Weights mean something only with the classes, columns and scaling that they learnt.

    For `images`, those of another model or size have none, and serve as a backbone.
    """
    with safetensors.safe_open(file, "pt") as opened:
        schema = json.loads((opened.metadata() or {}).get("rwpeer", "{}")).get("schema") or {}
    if settings.task == "images":
        wanted = {"task": "images", "model": settings.model, "image_size": settings.image_size}
        return json.dumps(schema).encode() if wanted.items() <= schema.items() else b""
    if schema.get("task") != "table" or key_of(schema["label"]["name"]) != key_of(
        str(settings.label)
    ):
        raise UserError(f"The starting weights are no model of a table's '{settings.label}'.")
    return json.dumps(schema).encode()
