"""What one real daemon does with callers and payloads that it should not accept."""

import asyncio
import struct
from datetime import UTC, datetime

import grpc
import psutil
import pytest
from cryptography import x509
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.fleet import Fleet
from orchestrator.certificates import Authority
from peer.charter import Member
from peer.checksum import checksum
from peer.learning.learner import Learner
from peer.protocol.values import Journey
from peer.tasks.task import Task
from peer.transport import terms as terms_module
from peer.transport.channels import dial
from peer.transport.generated import rwpeer_pb2 as pb
from peer.transport.generated.rwpeer_pb2_grpc import PeerStub
from peer.transport.identity import certified_name
from peer.transport.messages import encode_journey
from peer.transport.options import MAX_MESSAGE_BYTES, MAX_TRANSFERS, channel_options
from peer.transport.terms import Terms
from peer.wire.tensors import layout_of, pack
from tests import tiny_task
from tests.helpers import FAST_FAULTS

PEERS = 7
LAYOUT = layout_of(tiny_task.model().state_dict())
WEIGHTS = bytes(pack(tiny_task.model().state_dict(), LAYOUT))
NOT_FINITE = WEIGHTS[:-4] + struct.pack("<f", float("nan"))
JOURNEY = Journey.start(PEERS).after_visit(1, 5).after_hop(1)


@pytest.fixture(scope="module")
def lone_fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("guards") / "net", PEERS, **FAST_FAULTS) as fleet:
        fleet.start(0)
        yield fleet


@pytest.fixture
async def fleet(lone_fleet):
    """Only peer-0 runs. After each test it still answers, has stored nothing and has not grown."""
    await lone_fleet.until(0, bool)
    process = psutil.Process(lone_fleet.processes[0].pid)
    before_bytes = process.memory_info().rss
    yield lone_fleet
    assert (await lone_fleet.status(0))["updates"] == 0
    assert lone_fleet.folders[0].store.load().copy is None
    assert process.memory_info().rss - before_bytes < 64 * 2**20


def channel_as(fleet, peer=1, keys=None, expecting="peer-0"):
    return dial(
        keys or fleet.folders[peer].keys(),
        Member(name=expecting, address=fleet.addresses[0], sends_to=()),
    )


def header(fleet, payload=WEIGHTS, journey=JOURNEY, **changes):
    fields = {
        "hello": Terms(fleet.folders[1], LAYOUT).hello,
        "journey": encode_journey(journey),
        "size_bytes": len(payload),
        "weights_checksum": checksum(payload),
    }
    return pb.Parcel(header=pb.Header(**fields | changes))


async def verdict(channel, *parcels):
    """Sends each parcel only if the one before was welcome, and then falls silent."""
    call = PeerStub(channel).ReceiveModel(timeout=20)
    for index, parcel in enumerate(parcels):
        await call.write(parcel)
        if index == 0 and (answer := await call.read()).verdict:
            return answer
    while not (answer := await call.read()).verdict:
        pass
    return answer


async def refusal_code(channel):
    async with channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await PeerStub(channel).ReceiveModel(timeout=20).read()
    return refusal.value.code()


async def test_a_member_is_served(fleet):
    async with channel_as(fleet) as channel:
        answer = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING


async def test_callers_without_this_networks_certificate_are_refused(fleet):
    authority, options = (
        fleet.folders[0].keys().authority,
        channel_options(certified_name("peer-0")),
    )
    foreign = (
        Authority.create("other").issue(certified_name("peer-1"))._replace(authority=authority)
    )
    for channel in (
        grpc.aio.insecure_channel(fleet.addresses[0], options),
        grpc.aio.secure_channel(
            fleet.addresses[0], grpc.ssl_channel_credentials(authority), options
        ),
        channel_as(fleet, keys=foreign),
    ):
        assert await refusal_code(channel) is grpc.StatusCode.UNAVAILABLE


async def test_a_certified_caller_that_is_no_member_is_refused(fleet):
    authority = Authority.load(fleet.folders[0].path.with_name("operator"))
    channel = channel_as(fleet, keys=authority.issue(certified_name("peer-99")))
    assert await refusal_code(channel) is grpc.StatusCode.PERMISSION_DENIED


async def test_one_member_cannot_answer_for_another(fleet):
    assert await refusal_code(channel_as(fleet, expecting="peer-2")) is grpc.StatusCode.UNAVAILABLE


def test_no_clock_is_wrong_enough_to_void_a_certificate():
    keys = Authority.create("net").issue("peer-0")
    for certificate in map(x509.load_pem_x509_certificate, keys[:2]):
        assert certificate.not_valid_before_utc < datetime.fromtimestamp(0, UTC)
        assert certificate.not_valid_after_utc.year == 9999


async def test_another_protocol_version_is_named(fleet, monkeypatch):
    monkeypatch.setattr(terms_module, "PROTOCOL_VERSION", 99)
    async with channel_as(fleet) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            await verdict(channel, header(fleet))
    differences = Terms(fleet.folders[1], LAYOUT).differences(refusal.value.details())
    assert differences == "protocol version (1 there, 99 here)"


@pytest.mark.parametrize(
    ("changes", "chunks", "cause"),
    [
        ({"size_bytes": 2**40}, [], "1099511627776 bytes for a model of 404"),
        ({"weights_checksum": bytes(100_000)}, [], "a header of up to"),
        ({"journey": JOURNEY._replace(skips=())}, [], "a visit count for each member"),
        ({"journey": JOURNEY.after_visit(1, 999)}, [], "updates within the run"),
        ({}, [WEIGHTS + b"!"], "a chunk of 405 bytes"),
        ({}, [WEIGHTS[:1]], "a chunk of 1 bytes"),
        ({}, [WEIGHTS[::-1]], "does not match its checksum"),
        ({"payload": NOT_FINITE}, [NOT_FINITE], "NaN or infinite"),
        ({}, [], "stalled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_transfer_is_refused_with_its_cause(fleet, changes, chunks, cause):
    async with channel_as(fleet) as channel:
        answer = await verdict(
            channel, header(fleet, **changes), *(pb.Parcel(chunk=c) for c in chunks)
        )
    assert answer.verdict == pb.Receipt.REFUSED
    assert cause in answer.reason


async def test_a_difference_needs_its_base_and_has_to_be_sound(fleet):
    settings = fleet.folders[0].config.settings
    initial = Learner(Task(settings, fleet.folders[0].path), settings, PEERS).blueprint().initial
    async with channel_as(fleet) as channel:
        answer = await verdict(channel, header(fleet, b"rubbish", base_checksum=bytes(32)))
        assert answer.verdict == pb.Receipt.LACKS_BASE
        known = header(fleet, b"rubbish", base_checksum=checksum(initial))
        answer = await verdict(channel, known, pb.Parcel(chunk=b"rubbish"))
    assert answer.verdict == pb.Receipt.REFUSED
    assert "does not expand" in answer.reason


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_a_message_that_is_or_expands_past_the_limit_is_refused(fleet, compression):
    size_bytes = 50 * MAX_MESSAGE_BYTES if compression else 2 * MAX_MESSAGE_BYTES
    async with channel_as(fleet) as channel:
        call = PeerStub(channel).ReceiveModel(
            [pb.Parcel(chunk=bytes(size_bytes))], compression=compression
        )
        try:
            # gRPC drops the message and ends the stream. The peer's answer may outrun its error.
            assert "ended early" in (await call.read()).reason
        except grpc.aio.AioRpcError as refusal:
            assert refusal.code().name in ("RESOURCE_EXHAUSTED", "UNIMPLEMENTED")


async def test_transfers_past_the_limit_are_refused(fleet):
    channels = [channel_as(fleet, peer) for peer in range(1, MAX_TRANSFERS + 1)]
    calls = [PeerStub(channel).ReceiveModel() for channel in channels]
    for peer, call in enumerate(calls, start=1):
        await call.write(header(fleet))
        assert (await call.read()).verdict == pb.Receipt.PENDING
        assert await refusal_code(channel_as(fleet, peer)) is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert await refusal_code(channel_as(fleet, PEERS - 1)) is grpc.StatusCode.RESOURCE_EXHAUSTED
    for call, channel in zip(calls, channels, strict=True):
        await call.done_writing()
        assert "ended early" in (await call.read()).reason
        await channel.close()


async def test_a_flood_of_heartbeats_is_paced_and_a_malformed_one_refused(fleet):
    hello = pb.Pulse(hello=Terms(fleet.folders[1], LAYOUT).hello)
    async with channel_as(fleet) as channel:
        beats = [pb.Pulse(heartbeat=pb.Heartbeat(lead=pb.Claim(peer=1)))] * 1000
        flood = PeerStub(channel).Gossip(
            [hello, *beats, pb.Pulse(heartbeat={"lead": {"peer": 99}})]
        )
        assert (await fleet.status(0))["state"] == "waiting"
        assert not flood.done()
        assert await asyncio.wait_for(flood.code(), 30) is grpc.StatusCode.INVALID_ARGUMENT
