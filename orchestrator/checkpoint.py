"""Where an undisturbed simulation stands, so that the same command can go on from there."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from orchestrator.virtual.disk import VirtualDisk
from peer.disk import FolderDisk
from peer.protocol.events import Store
from peer.protocol.values import Buffer, Copy
from peer.store import Saved, StateStore

_MIN_GAP_S = 1.0
_MAX_SHARE_OF_TIME = 0.01
_LOCAL_STATE = "local-state"


class Checkpoint:
    """A peer's state file, with all the peers' memory in place of one optimizer state."""

    def __init__(self, folder: Path, run: str) -> None:
        self._store = StateStore(FolderDisk(folder), run)
        self._due_s = time.monotonic() + _MIN_GAP_S

    def load(self) -> Saved:
        """Without a sound checkpoint the run starts over, which gives the same result."""
        return self._store.load()

    def save_if_due(self, state: Callable[[], tuple[Store, bytes]]) -> None:
        """The bytes come back as `layout`."""
        if (began_s := time.monotonic()) >= self._due_s:
            self._store.commit(*state())
            taken_s = time.monotonic() - began_s
            self._due_s = began_s + max(_MIN_GAP_S, taken_s / _MAX_SHARE_OF_TIME)


@dataclass
class Position:
    """Of a walk, between a hop and the next visit."""

    copy: Copy
    disks: list[VirtualDisk]  # with each peer's references
    peer: int = 0
    local_states: dict[int, Buffer] = field(default_factory=dict)
    troubles: dict[str, str] = field(default_factory=dict)

    def restore(self, saved: Saved) -> None:
        if saved.copy is None:
            return
        self.copy = saved.copy
        self.peer, self.troubles = json.loads(saved.layout)
        for key, content in safetensors.numpy.load(saved.local_state).items():
            peer, name = key.split("/")
            if name == _LOCAL_STATE:
                self.local_states[int(peer)] = content.tobytes()
            else:
                self.disks[int(peer)].write(name, [content.tobytes()])

    def saved(self) -> tuple[Store, bytes]:
        files = {f"{peer}/{_LOCAL_STATE}": state for peer, state in self.local_states.items()}
        for peer, disk in enumerate(self.disks):
            files |= {f"{peer}/{name}": disk.read(name) or b"" for name in disk.names()}
        arrays = {key: np.frombuffer(content, np.uint8) for key, content in files.items()}
        place = json.dumps([self.peer, self.troubles]).encode()
        return Store(self.copy, safetensors.numpy.save(arrays)), place
