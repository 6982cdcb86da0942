"""Where an undisturbed simulation stands, so that the same command can go on from there."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from orchestrator.virtual.disk import VirtualDisk
from peer.disk import FolderDisk
from peer.protocol.events import Store
from peer.protocol.values import Buffer, Copy
from peer.store import StateStore

_MIN_GAP_S = 1.0
_MAX_SHARE_OF_TIME = 0.01
_LOCAL_STATE = "local-state"


@dataclass
class Position:
    """Between a hop and the next visit."""

    copy: Copy
    disks: list[VirtualDisk]  # with each peer's references
    peer: int = 0
    local_states: dict[int, Buffer] = field(default_factory=dict)
    troubles: dict[str, str] = field(default_factory=dict)


class Checkpoint:
    """A peer's state file, with all the peers' files in place of one optimizer state."""

    def __init__(self, folder: Path, run: str) -> None:
        self._store = StateStore(FolderDisk(folder), run)
        self._due_s = time.monotonic() + _MIN_GAP_S

    def restore(self, position: Position) -> None:
        """Without a sound checkpoint the run starts over, which gives the same result."""
        saved = self._store.load()
        if saved.copy is None:
            return
        position.copy = saved.copy
        position.peer, position.troubles = json.loads(saved.layout)
        for key, content in safetensors.numpy.load(saved.local_state).items():
            peer, name = key.split("/")
            if name == _LOCAL_STATE:
                position.local_states[int(peer)] = content.tobytes()
            else:
                position.disks[int(peer)].write(name, [content.tobytes()])

    def save_if_due(self, position: Position) -> None:
        if (began_s := time.monotonic()) < self._due_s:
            return
        files = {f"{peer}/{_LOCAL_STATE}": state for peer, state in position.local_states.items()}
        for peer, disk in enumerate(position.disks):
            files |= {f"{peer}/{name}": disk.read(name) or b"" for name in disk.names()}
        arrays = {key: np.frombuffer(content, np.uint8) for key, content in files.items()}
        place = json.dumps([position.peer, position.troubles]).encode()
        self._store.commit(Store(position.copy, safetensors.numpy.save(arrays)), place)
        taken_s = time.monotonic() - began_s
        self._due_s = began_s + max(_MIN_GAP_S, taken_s / _MAX_SHARE_OF_TIME)
