"""The newest model of each run on a peer's disk."""

from typing import NamedTuple

from peer.errors import UserError
from peer.folder import PeerFolder
from peer.protocol.values import Copy
from peer.store import StateStore


class StoredModel(NamedTuple):
    copy: Copy
    layout: bytes
    store: StateStore
    about: str  # for people

    def file_content(self) -> bytes:
        from peer.export import model_file  # it takes torch, and so seconds
        from peer.wire.layout import Layout

        layout = Layout.from_json(self.layout)
        frozen = self.store.load_frozen(layout.frozen)
        if layout.frozen and frozen is None:
            raise UserError("The frozen weights are damaged. Export from another peer.")
        return model_file(self.copy, layout, frozen)


def stored_model(folder: PeerFolder, run_number: int = 0) -> StoredModel:
    """0 is the present run."""
    stores, present = folder.stores(), folder.config.run_number
    number = run_number or present
    saved = stores[number].load() if number in stores else None
    damaged = saved.damaged if saved else []
    damage = "".join(f" Its state file '{name}' is damaged." for name in damaged)
    of_run = f" of run {number}" if max(number, present) > 1 else ""
    if saved is None or saved.copy is None or not saved.copy.weights:
        others = ", ".join(map(str, sorted(stores.keys() - {number, present})))
        why = damage or " The walk has not come by yet." * (number == present)
        raise UserError(
            f"{folder.path} holds no model{of_run}.{why}"
            + (f" Earlier runs, for --run: {others}." if others else "")
        )
    stamp = saved.copy.journey.stamp
    total = f" of {folder.config.settings.updates}" if number == present else ""
    about = "the final model" if stamp.final else f"the model after {stamp.updates}{total} updates"
    about += of_run + (f" ({damage.strip()})" if damage else "")
    return StoredModel(saved.copy, saved.layout, stores[number], about)
