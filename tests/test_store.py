import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.virtual.disk import PowerCutError, VirtualDisk
from peer import store as store_module
from peer.disk import FolderDisk
from peer.errors import UserError
from peer.protocol.events import Store
from peer.protocol.values import Copy, Journey
from peer.store import Saved, StateStore

ARRIVED = Copy(Journey.start(2).after_hop(0), b"arrived\n")
VISITED = Copy(ARRIVED.journey.after_visit(1, 5), b"visited", b"grain")
RETURNED = Copy(VISITED.journey.after_hop(0).after_hop(0), b"returned")


@pytest.fixture(params=["real", "virtual"])
def disk(request, tmp_path):
    return FolderDisk(tmp_path / "state") if request.param == "real" else VirtualDisk()


def test_the_newest_copy_and_the_last_visits_state_come_back(disk):
    store = StateStore(disk, "run")
    assert store.load().copy is None
    for commit, state in [
        (Store(ARRIVED), b""),
        (Store(VISITED, b"v"), b"v"),
        (Store(RETURNED), b"v"),
    ]:
        store.commit(commit, b"layout")
        assert StateStore(disk, "run").load() == Saved(commit.copy, state, b"layout", [])


@given(st.integers(0, 3), st.integers(0, 20))
def test_a_power_cut_leaves_a_visit_whole_or_absent(operations, seed):
    disk = VirtualDisk()
    store = StateStore(disk, "run")
    store.commit(Store(ARRIVED, b"old"), b"")
    disk.operations_until_cut = operations
    with pytest.raises(PowerCutError):
        store.commit(Store(VISITED, b"new"), b"")
    disk.lose_power(random.Random(seed))
    assert store.load() in (Saved(ARRIVED, b"old", b"", []), Saved(VISITED, b"new", b"", []))


@given(st.integers(0, 10_000), st.integers(0, 7), st.booleans())
def test_damage_is_never_loaded(position, bit, truncate):
    disk = VirtualDisk()
    store = StateStore(disk, "run")
    store.commit(Store(ARRIVED), b"")
    store.commit(Store(VISITED, b"v"), b"")
    content = bytearray(disk.read("visit"))
    position %= len(content)
    content[position] ^= 1 << bit
    disk.write("visit", [bytes(content[:position] if truncate else content)])
    assert store.load() == Saved(ARRIVED, b"", b"", ["visit"])


def test_another_runs_or_a_later_releases_state_is_refused(disk, monkeypatch):
    StateStore(disk, "run").commit(Store(ARRIVED), b"")
    with pytest.raises(UserError, match="different run"):
        StateStore(disk, "other").load()
    monkeypatch.setattr(store_module, "STATE_FORMAT", 0)
    with pytest.raises(UserError, match="Upgrade rwpeer"):
        StateStore(disk, "run").load()
