"""The two ends of a link, and the references that they keep through faults."""

import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.virtual.disk import VirtualDisk
from peer.disk import FolderDisk
from peer.protocol.values import Copy, Journey
from peer.settings import Settings
from peer.wire.codec import Blueprint, Codec, LacksBaseError
from peer.wire.delta import Delta
from peer.wire.references import MAX_LINKS
from peer.wire.tensors import layout_of

VALUES = 2000
LAYOUT = layout_of({"w": torch.zeros(VALUES)})
INITIAL = np.ones(VALUES, np.float32).tobytes()


class Network:
    def __init__(self, disks):
        self.disks, self.holder = disks, 0
        self.codecs = [self.codec(disk) for disk in disks]
        self.copy = Copy(Journey.start(len(disks)), INITIAL)
        self.chance = np.random.default_rng(0)

    def codec(self, disk, initial=INITIAL):
        settings = Settings(codec="delta")
        return Codec(settings, Blueprint(LAYOUT, initial), disk)

    def visit(self):
        journey, before, grain, _ = self.copy
        change = self.chance.normal(0, 0.01, VALUES).astype(np.float32)
        after = (np.frombuffer(before, np.float32) + change).tobytes()
        grain = Delta(LAYOUT).grain_after_visit(before, after, grain, ["w"], 1)
        self.copy = Copy(journey, after, grain)

    def hand_off(self, receiver, stop=None):
        """As the transport does it. Returns the packet, or None if `stop` left the model here."""
        sender, here, there = self.holder, self.codecs[self.holder], self.codecs[receiver]
        copy = self.copy._replace(journey=self.copy.journey.after_hop(sender))
        for packet in here.packets(receiver, copy):
            with contextlib.suppress(LacksBaseError):
                base = there.base(sender, packet.label)
                here.remember(receiver, packet.label, packet.weights)
                if stop == "before the payload":
                    return None
                arrived = there.unpack(packet.label, packet.payload, base)
                break
        there.remember(sender, packet.label, arrived.weights)
        if stop == "before the commit":
            return None
        if stop != "after the commit":
            there.settle(sender, packet.label)
            if stop != "before the acknowledgement":
                here.settle(receiver, packet.label)
        assert arrived == packet.arriving
        error = np.frombuffer(arrived.weights, np.float32) - np.frombuffer(copy.weights, np.float32)
        assert np.abs(error).max() < 0.006
        self.copy, self.holder = arrived, receiver
        return packet

    def hop(self, receiver):
        self.visit()
        return self.hand_off(receiver)


STOPS = [
    "before the payload",
    "before the commit",
    "after the commit",
    "before the acknowledgement",
]


@given(st.lists(st.tuples(st.integers(1, 2), st.lists(st.sampled_from(STOPS), max_size=3))))
def test_an_interrupted_hand_off_changes_no_later_payload(hops):
    calm, stormy = (Network([VirtualDisk() for _ in range(3)]) for _ in "ab")
    for offset, stops in hops:
        receiver = (calm.holder + offset) % 3
        stormy.visit()
        packet = next(filter(None, (stormy.hand_off(receiver, stop) for stop in [*stops, None])))
        assert packet == calm.hop(receiver)
        assert all(len(disk.names()) <= 4 for disk in stormy.disks)


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize("harm", ["wiped", "torn", "garbled"])
def test_a_harmed_reference_costs_one_larger_hop(tmp_path, end, harm):
    network = Network([FolderDisk(tmp_path / name) for name in "ab"])
    for _ in range(50):
        network.hop(1), (usual := network.hop(0))
    (file,) = (tmp_path / "ab"[end]).iterdir()
    file.write_bytes(bytes(4) + file.read_bytes()[4 : None if harm == "garbled" else 100])
    if harm == "wiped":
        file.unlink()
    assert len(network.hop(1).payload) > 2 * len(usual.payload)
    assert len(network.hop(0).payload) < 1.1 * len(usual.payload) < len(INITIAL) / 10


def test_a_peer_that_built_another_initial_model_gets_the_first_crossing_whole():
    network = Network([VirtualDisk(), VirtualDisk()])
    network.codecs[1] = network.codec(network.disks[1], initial=bytes(len(INITIAL)))
    assert network.hop(1).payload == network.copy.weights
    assert len(network.hop(0).payload) < len(INITIAL) / 10


def test_a_disk_without_room_for_references_stops_no_hand_off():
    network = Network([VirtualDisk(), VirtualDisk()])
    network.disks[1].full = True
    assert all(len(network.hop(hop % 2).payload) < len(INITIAL) / 4 for hop in range(1, 9))


def test_the_final_model_goes_exactly():
    network = Network([VirtualDisk(), VirtualDisk()])
    network.visit()
    journey = network.copy.journey
    network.copy = final = network.copy._replace(
        journey=journey._replace(stamp=journey.stamp._replace(final=True))
    )
    assert network.hand_off(1).arriving.weights == final.weights
    assert not network.disks[0].names()


def test_a_hub_keeps_references_for_its_most_recent_links_only():
    network = Network([VirtualDisk() for _ in range(MAX_LINKS + 9)])
    for spoke in [*range(1, MAX_LINKS + 9), 1]:
        network.hop(spoke), network.hop(0)
    kept = {int(name.split("-")[1]) for name in network.disks[0].names()}
    assert kept == {1, *range(10, MAX_LINKS + 9)}
    assert len(network.disks[0].names()) == MAX_LINKS
