"""A few hundred schedules, and proof that the simulator sees bugs."""

import subprocess
import sys

import pytest

from orchestrator.faults.promises import BrokenPromiseError
from orchestrator.faults.schedule import Schedule
from orchestrator.virtual.disk import VirtualDisk
from peer.protocol import events as ev
from peer.protocol.gossip import Gossip
from peer.protocol.node import Node
from peer.protocol.values import Verdict
from peer.store import StateStore

consider, commit, take_walk = Node._consider, StateStore.commit, Node._take_walk


def acknowledge_at_once(node, offer):
    node._reply(offer.ticket, Verdict.STORED)
    if offer.copy.journey.stamp > node.membership.lead.stamp:
        node._save(ev.Store(offer.copy))


def accept_a_duplicate(node, offer):
    if offer.copy.journey.stamp == node.stamp:
        node._save(ev.Store(offer.copy), offer.ticket)
    else:
        consider(node, offer)


def forget_the_optimizer_state(store, effect, layout):
    commit(store, effect._replace(local_state=None), layout)


def never_take_over(node):
    if not node._handed_on:
        take_walk(node)


BUGS = {
    "acknowledge before storing": (
        Node,
        "_consider",
        acknowledge_at_once,
        "on the receiver's disk",
    ),
    "no sync of the file": (VirtualDisk, "sync", lambda *_: None, "1: "),
    "no sync of the folder": (VirtualDisk, "sync_folder", lambda *_: None, "1: "),
    "optimizer state apart": (StateStore, "commit", forget_the_optimizer_state, "optimizer state"),
    "no duplicate check": (Node, "_consider", accept_a_duplicate, "trained on once"),
    "the stale copy wins": (Node, "_outdated", lambda *_: False, "never goes back"),
    "no quorum": (Node, "has_quorum", property(lambda _: True), "a fragment does not finish"),
    "no takeover": (Node, "_take_walk", never_take_over, "outlives its holder"),
    "no yielding": (Node, "_outdone", lambda _: False, "one walk"),
    "the final model stays put": (Gossip, "_choose_final_source", lambda _: None, "the run ends"),
}


def broken_promise(seed):
    try:
        Schedule(seed).play()
    except BrokenPromiseError as broken:
        return str(broken)
    return ""


def test_no_schedule_breaks_a_promise():
    command = [sys.executable, "-m", "orchestrator.faults", "--schedules", "200"]
    played = subprocess.run(command, capture_output=True, text=True)
    assert played.returncode == 0, played.stdout + played.stderr


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    owner, name, replacement, promise = BUGS[bug]
    monkeypatch.setattr(owner, name, replacement)
    assert any(promise in broken_promise(seed) for seed in range(99))


def test_a_seed_replays_as_the_same_transcript():
    command = [sys.executable, "-m", "orchestrator.faults", "--replay", "7"]
    transcript = subprocess.check_output(command, text=True)
    assert transcript == subprocess.check_output(command, text=True)
    assert all(
        words in transcript for words in ("FAULT", "HEALED", "trains on", "no promise broken")
    )
