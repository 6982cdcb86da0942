"""Weights and messages to bytes and back, and what a decoder does with rubbish."""

import contextlib
import tracemalloc

import pytest
import torch
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.protocol.values import Claim, Heartbeat, Journey, Report, Stamp
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.messages import Decoder, MalformedError, encode_heartbeat, encode_journey
from peer.wire.layout import BadPayloadError, Layout, PayloadCheck
from peer.wire.tensors import layout_of, pack, unpack

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int8, torch.bool, torch.complex64]
SHAPES = st.lists(st.integers(0, 4), max_size=4)
STAMP = Stamp(40, False, 17, 20, 0xFFFFFFFF)
JOURNEY = Journey(STAMP, (1, 2, 5), (0, 3, 0), 7, 1000, 2, 1, 2, 480, 0.1)
HEARTBEAT = Heartbeat(
    Claim(2, 9, STAMP),
    77,
    (Report(1, 3, 5, frozenset({0, 2}), STAMP, 4, True, "ouch", frozenset({(0, 7)})),),
    True,
    False,
    True,
    False,
)
DECODER = Decoder(peers=3, updates=100)


@given(st.lists(st.tuples(st.sampled_from(DTYPES), SHAPES), max_size=6))
def test_any_tensors_come_back_exactly_and_cost_only_their_values(specs):
    torch.manual_seed(0)
    tensors = {"first": torch.randn(3, 2).T}
    tensors |= {
        f"t{i}": (9 * torch.rand(shape)).to(dtype) for i, (dtype, shape) in enumerate(specs)
    }
    payload = pack(tensors, layout_of(tensors))
    back = unpack(payload, Layout.from_json(layout_of(tensors).json))
    assert len(payload) == sum(tensor.nbytes for tensor in tensors.values())
    assert list(back) == list(tensors)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)


def test_tied_tensors_travel_once():
    tied = torch.rand(5)
    tensors = {"in": tied, "out": tied.detach(), "twin": tied.clone()}
    payload = pack(tensors, layout_of(tensors))
    assert len(payload) == 2 * tied.nbytes
    assert torch.equal(unpack(payload, layout_of(tensors))["out"], tied)


def test_the_digest_covers_names_shapes_and_values():
    variants = [
        {"a": torch.zeros(4)},
        {"b": torch.zeros(4)},
        {"a": torch.zeros(2, 2)},
        {"a": torch.ones(4)},
    ]
    assert len({layout_of(v).sha256(pack(v, layout_of(v))) for v in variants}) == 4


@given(st.sampled_from(FLOATS), st.sampled_from(["nan", "inf", "-inf"]), st.integers(1, 3))
def test_only_what_began_infinite_may_be(dtype, value, index):
    tensors = {
        "count": torch.tensor(-1),
        "w": torch.full((4,), torch.finfo(dtype).max, dtype=dtype),
    }
    tensors["w"][0] = -torch.inf
    layout = layout_of(tensors)
    check = PayloadCheck(layout, pack(tensors, layout))
    check(pack(tensors, layout))
    tensors["w"][index] = float(value)
    with pytest.raises(BadPayloadError, match="'w' has become NaN or infinite"):
        check(pack(tensors, layout))


@settings(max_examples=300, deadline=1000)
@given(st.one_of(st.binary(max_size=64), st.binary(min_size=16, max_size=16)))
def test_a_payload_that_passes_the_check_is_a_finite_model(payload):
    layout = layout_of({"w": torch.zeros(3), "h": torch.zeros(2, dtype=torch.bfloat16)})
    sound = len(payload) == 16 and all(t.isfinite().all() for t in unpack(payload, layout).values())
    with contextlib.nullcontext() if sound else pytest.raises(BadPayloadError):
        PayloadCheck(layout, bytes(16))(payload)


def test_messages_come_back_whole():
    assert DECODER.journey(encode_journey(JOURNEY)) == JOURNEY
    assert DECODER.heartbeat(encode_heartbeat(HEARTBEAT)) == HEARTBEAT


def test_another_peers_text_cannot_drive_a_terminal():
    report = HEARTBEAT.reports[0]._replace(trouble="\x1b[2J\n" + "x" * 10_000)
    decoded = DECODER.heartbeat(encode_heartbeat(HEARTBEAT._replace(reports=(report,))))
    assert decoded.reports[0].trouble == " [2J " + "x" * 395


@settings(max_examples=1000, deadline=1000)
@given(
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 2), st.binary(max_size=3)), max_size=3),
)
def test_a_mangled_message_is_refused_or_sound_in_bounded_memory(is_journey, edits):
    message = encode_journey(JOURNEY) if is_journey else encode_heartbeat(HEARTBEAT)
    raw = bytearray(message.SerializeToString())
    for start, length, replacement in edits:
        raw[start % len(raw) : start % len(raw) + length] = replacement
    tracemalloc.start()
    try:
        with contextlib.suppress(DecodeError, MalformedError):
            if is_journey:
                journey = DECODER.journey(pb.Journey.FromString(bytes(raw)))
                assert len(journey.visits) == len(journey.skips)
                assert journey.stamp.updates <= 100
            else:
                heartbeat = DECODER.heartbeat(pb.Heartbeat.FromString(bytes(raw)))
                peers = {heartbeat.lead.peer}.union(
                    *({r.peer, *r.hears} for r in heartbeat.reports)
                )
                assert peers <= {0, 1, 2}
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
