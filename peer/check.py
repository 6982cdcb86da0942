"""`rwpeer check`: tries a peer's folder before a run depends on it. It stores no model."""

import asyncio
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import grpc

from peer.disk import replace_durably
from peer.errors import RunError, UserError
from peer.folder import PeerFolder
from peer.live_folder import LiveFolder
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey
from peer.serve import check_port, load_learner, lock_folder

if TYPE_CHECKING:
    from peer.learning.learner import Learner

_TRIAL_FILE = "check"


class Finding(NamedTuple):
    topic: str
    text: str
    ok: bool = True


def check(path: Path) -> Iterator[Finding]:
    """A mistake after which nothing more can be tried is raised as `UserError`."""
    folder = PeerFolder.open(path)
    folder.keys()
    yield Finding("keys", "they match, and come from this network's authority")
    yield _tried("port", lambda: _port(folder))
    learner = load_learner(folder)
    yield _tried("data", lambda: _data(folder, learner))
    descriptions: list[bytes] = []
    yield from asyncio.run(_neighbours(folder, learner, descriptions))
    if learner.data.shard_sizes[folder.shard]:
        yield _tried("update", lambda: _update(folder, learner, descriptions))


def _tried(topic: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(topic, attempt())
    except (UserError, RunError, OSError) as error:
        return Finding(topic, str(error), ok=False)


def _port(folder: PeerFolder) -> str:
    try:
        lock = lock_folder(folder.path)
    except UserError:
        return "this peer's daemon is running"
    with lock:
        check_port(folder.config.listen)
        replace_durably(folder.disk, _TRIAL_FILE, [b"trial"])
        folder.disk.remove(_TRIAL_FILE)
    free_gb = shutil.disk_usage(folder.path).free / 1e9
    return f"{folder.config.listen} is free, and the folder has room for {free_gb:.1f} GB"


def _data(folder: PeerFolder, learner: Learner) -> str:
    if not (samples := learner.data.shard_sizes[folder.shard]):
        return "none, so this peer will only relay the model"
    remark = learner.task.surveyed and learner.task.surveyed.remark
    held = len(learner.data.testing(folder.shard))
    return f"{samples:,} samples to train on and {held:,} to test on" + (
        f"; {remark}" if remark else ""
    )


async def _neighbours(
    folder: PeerFolder, learner: Learner, descriptions: list[bytes]
) -> list[Finding]:
    from peer.daemon import terms_of
    from peer.transport.survey import Surveyor

    terms = terms_of(folder, learner)

    async def call(peer: int) -> Finding:
        member = folder.config.members[peer]
        try:
            descriptions.append(await Surveyor(LiveFolder(folder), terms, None).ask(peer, {}))
        except grpc.aio.AioRpcError as error:
            if "connection refused" in (error.details() or "").lower():
                return Finding(
                    member.name, f"its host answers; nothing serves {member.address} yet"
                )
            silence = f"no answer from {member.address}: {error.details()}"
            return Finding(member.name, terms.refusal(member, error) or silence, ok=False)
        return Finding(member.name, "it answers, with the same settings")

    return await asyncio.gather(*map(call, sorted(folder.graph.neighbours[folder.me])))


def _update(folder: PeerFolder, learner: Learner, descriptions: list[bytes]) -> str:
    """With the schema of the run if it has begun, or else that of the hosts within reach."""
    from peer.learning.learner import VisitError

    stored = folder.store.load().copy
    schema = stored.schema if stored else b""
    if not schema and (surveyed := learner.task.surveyed):
        try:
            schema = surveyed.schema(surveyed.pool([surveyed.describe(), *descriptions]))
        except UserError as error:
            if len(descriptions) + 1 == len(folder.graph):
                raise
            return f"not tried, until more hosts add their data to this: {error}"
    start = Copy(Journey.start(len(folder.graph)), b"", schema=schema)
    try:
        trained = learner.visit(folder.shard, Visit(0, start, b"", steps=1))
        began_s = time.perf_counter()  # the first has warmed up
        learner.visit(folder.shard, Visit(0, start, b"", steps=1))
        taken_s = time.perf_counter() - began_s
        learner.try_testing(trained.schema, folder.shard)
    except VisitError as error:
        raise UserError(f"{error}{error.traceback}") from None
    device, size_mb = learner.hardware.device, len(trained.weights) / 1e6
    return f"loss {trained.loss:.4g}, in {taken_s:.2g} s on {device}; {size_mb:.3g} MB travel"
