"""A running peer's folder, whose charter and key the operator may replace."""

from collections.abc import Callable

from peer.folder import Keys, PeerFolder, write_key


class LiveFolder:
    def __init__(self, folder: PeerFolder) -> None:
        self.now, self.keys = folder, folder.keys()
        self.on_charter: Callable[[PeerFolder], None] = lambda before: None
        self.on_key: Callable[[], None] = lambda: None

    def adopt(self, amended: PeerFolder) -> None:
        amended.keep_charter()
        before, self.now = self.now, amended
        self.on_charter(before)

    def replace_key(self, own_pem: bytes) -> None:
        write_key(self.now.path, own_pem)
        self.keys = Keys(self.keys.authority, own_pem)
        self.on_key()
