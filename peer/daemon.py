"""Carries out the protocol's effects with a real clock, disk, network and trainer."""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from peer.chores import Chores
from peer.errors import UserError
from peer.folder import PeerFolder
from peer.history import History
from peer.learning.learner import Learner, VisitError
from peer.learning.trainer import Trained
from peer.live_folder import LiveFolder
from peer.protocol import events as ev
from peer.protocol.node import Node
from peer.protocol.status import Status, state_of, status_of
from peer.protocol.values import Copy, Heartbeat, Journey, Receipt, Rules, Stamp, Verdict
from peer.records import Visitor, Write, recorded_visit
from peer.transport.client import Caller, Link
from peer.transport.courier import Courier
from peer.transport.messages import Decoder, printable
from peer.transport.server import Servicer
from peer.transport.survey import Surveyor
from peer.transport.terms import Terms
from peer.visits import VisitRunner
from peer.wire.layout import Layout

_LEAVE_S = 6.0
_GOODBYE_S = 1.0
_log = logging.getLogger(__name__)


class Supervision(NamedTuple):
    """By `rwpeer run`, which sees all the data and tests the final model itself."""

    rules: Rules
    observe: Callable[[Node], None]  # each step, before its effects are carried out
    write: Write


def terms_of(folder: PeerFolder, learner: Learner) -> Terms:
    return Terms(folder, None if learner.task.surveyed else learner.blueprint().layout)


class Daemon:
    """For one run."""

    def __init__(
        self,
        folder: LiveFolder,
        courier: Courier,
        history: History,
        learner: Learner,
        supervision: Supervision | None = None,
    ) -> None:
        self._folder, self._learner, self._history = folder.now, learner, history
        self._supervision, self._loop = supervision, asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        name, me, shard = folder.now.config.name, folder.now.me, folder.now.shard
        rules = supervision.rules if supervision else folder.now.rules
        visitor = Visitor(name, me, shard, None if supervision else shard)
        self._visits = VisitRunner(partial(recorded_visit, learner, self._record, visitor))
        self._store, self._codecs = folder.now.store, learner.codecs(folder.now.disk)
        terms, decoder = (
            terms_of(folder.now, learner),
            Decoder(len(folder.now.graph), rules.updates),
        )
        self._caller = Caller(
            folder, courier, terms, decoder, self._codecs, rules.failure_timeout_s
        )
        surveyor = Surveyor(folder, terms, learner.task.surveyed)
        self._chores = Chores(learner, self._visits, self._codecs, surveyor, self._dispatch)
        self.servicer = Servicer(self._caller, surveyor, self._chores.adopt, self)
        self._links: dict[int, Link] = {}
        self._tickets = itertools.count()
        self._offers: dict[int, asyncio.Future[Receipt]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._visit: list[asyncio.Task[Any]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._final_sha256: tuple[Journey, str] | None = None
        self._logged_state = ""
        self._tested: Stamp | None = None
        saved, self._damage = self._restore()
        samples, entropy = learner.data.shard_sizes[shard], secrets.randbits(64)
        self._node = Node(folder.now.graph, me, rules, samples, saved, entropy, self._loop.time())

    def start(self) -> None:
        """Once the server listens."""
        self._dispatch(ev.Noticed("damage", self._damage))
        if surveyed := self._learner.task.surveyed:
            self._dispatch(ev.Noticed("data", surveyed.remark))

    def amend(self, folder: PeerFolder) -> None:
        """The run and the members' numbers stay."""
        was_member, self._folder = self._folder.is_member, folder
        self._caller.terms.amend(folder)
        self._caller.decoder.amend(len(folder.graph))
        self._dispatch(ev.Amended(folder.graph, folder.config.stopped))
        for peer, link in list(self._links.items()):
            link.amend(folder.config.members[peer])
        if was_member and not folder.is_member:
            # The links that close the gap come up first, or the two sides would each walk.
            wait_s = self._node.rules.failure_timeout_s / 2
            self._loop.call_later(wait_s, self._dispatch, ev.Leave(after_visit=True))

    def redial(self) -> None:
        for link in self._links.values():
            link.redial()

    def leave(self) -> None:
        """Hands on what this peer holds, if that can be done in time, and ends."""
        self._loop.call_later(_LEAVE_S, self.end)
        self._dispatch(ev.Leave())

    async def wait_until_ended(self) -> None:
        try:
            await self._ended
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_S):
                    await asyncio.gather(*(link.say_goodbye() for link in self._links.values()))
        finally:
            for task in self._tasks:
                task.cancel()
            for link in self._links.values():
                link.disconnect()

    def _restore(self) -> tuple[ev.Store, str]:
        saved = self._store.load()
        self._codecs.of(b"")
        layout = self._codecs.of(saved.copy.schema if saved.copy else b"").layout
        if saved.copy is not None and saved.layout != layout.json:
            raise UserError(
                f"The task's model has {layout}, but the model in "
                f"{self._folder.state_path} has {Layout.from_json(saved.layout)}."
            )
        for name in saved.damaged:
            self._store.set_aside(name)
        damage = "; ".join(
            f"{self._folder.state_path.name}/{n} was damaged, and is set aside"
            for n in saved.damaged
        )
        if damage:
            _log.warning("%s", damage)
        return ev.Store(saved.copy or self._learner.first_copy(), saved.local_state), damage

    # What the server reports

    def heard(self, sender: int, heartbeat: Heartbeat) -> None:
        self._dispatch(ev.Heard(sender, heartbeat))

    def offered(self, copy: Copy) -> asyncio.Future[Receipt]:
        ticket = next(self._tickets)
        answer = self._offers[ticket] = self._loop.create_future()
        self._dispatch(ev.Offered(ticket, copy))
        return answer

    def status(self) -> Status:
        config, sha256 = self._folder.config, None
        if state_of(self._node) == "finished":
            journey, weights, _, schema = self._node.copy
            if self._final_sha256 is None or self._final_sha256[0] != journey:
                self._final_sha256 = (journey, self._codecs.of(schema).layout.sha256(weights))
            sha256 = self._final_sha256[1]
        return status_of(self._node, sha256, config.run_number, config.edition)

    # Events and effects

    def _dispatch(self, event: ev.Event) -> None:
        if self._ended.done():
            return
        try:
            effects = self._node.handle(event, self._loop.time())
            if self._supervision:
                self._supervision.observe(self._node)
            for effect in effects:
                self._carry_out(effect)
            if (
                not self._supervision
                and self._node.stamp.final
                and self._tested != self._node.stamp
            ):
                self._tested = self._node.stamp
                self._spawn(self._chores.test(self._node.copy, self._folder.shard))
            if (state := state_of(self._node)) != self._logged_state:
                self._logged_state, status = state, self.status()
                about = (status["updates"], status["reason"] or "")
                _log.info(
                    "%s at %d updates. %s",
                    state,
                    *about,
                    extra={"event": "state", "state": state, "updates": about[0]},
                )
        except Exception as error:
            self.end(error)

    def end(self, error: BaseException | None = None) -> None:
        """A daemon that has met a bug ends: one that only seemed alive would hold up the walk."""
        if self._ended.done():
            return
        if error is None:
            self._ended.set_result(None)
        else:
            self._ended.set_exception(error)

    def _carry_out(self, effect: ev.Effect) -> None:
        match effect:
            case ev.Beat(receiver, heartbeat):
                self._link(receiver).beat(heartbeat)
            case ev.SetTimer(at_s):
                if self._timer is not None:
                    self._timer.cancel()
                self._timer = self._loop.call_at(at_s, self._dispatch, ev.Tick())
            case ev.Store():
                self._spawn(self._commit(effect))
            case ev.Reply(ticket, receipt):
                self._offers.pop(ticket).set_result(receipt)
            case ev.Visit():
                if self._learner.needs_survey and not effect.copy.schema:
                    training = asyncio.create_task(
                        self._chores.survey_and_visit(effect, self._node)
                    )
                else:
                    training = self._visits.run(effect)
                self._visit = [training, self._spawn(self._train(effect, training))]
                self._connect_in_time(effect)
                updates = effect.copy.journey.stamp.updates
                self._record("arrival", peer=self._folder.config.name, updates=updates)
            case ev.CancelVisit():
                for task in self._visit:
                    task.cancel()
            case ev.Send():
                if effect.copy.journey.stamp.final:
                    self._record("final_sent", size_bytes=len(effect.copy.weights))
                self._spawn(self._send(effect, self._link(effect.receiver).hand_off(effect.copy)))
            case ev.Disconnect(peer):
                name = self._folder.graph.names[peer]
                _log.info("no link with %s", name, extra={"event": "link_lost", "other": name})
                self._link(peer).disconnect()
            case ev.Exit():
                self.end()

    def _record(self, kind: str, **fields: object) -> None:
        self._history.write(kind, **fields)
        if self._supervision:
            self._supervision.write(kind, **fields)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception() is not None:
                self.end(task.exception())

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(forget)
        return task

    def _link(self, peer: int) -> Link:
        if peer not in self._links:
            member = self._folder.config.members[peer]
            notice = partial(self._notice, member.name)
            self._links[peer] = Link(self._caller, peer, member, notice)
        return self._links[peer]

    def _notice(self, name: str, text: str) -> None:
        if text and text not in self._node.membership.own.trouble:
            _log.warning("%s", text)
        self._dispatch(ev.Noticed(f"link to {name}", text))

    async def _commit(self, store: ev.Store) -> None:
        """What follows is begun meanwhile, but nothing of it leaves this process."""
        schema = store.copy.schema
        layout = self._codecs.of(schema).layout

        def commit() -> None:
            self._store.keep_frozen(
                layout.frozen, lambda: self._learner.trainer(schema).state.frozen()
            )
            self._store.commit(store, layout.json)

        committing = self._loop.run_in_executor(None, commit)
        match ahead := self._node.foresee(store):
            case ev.Visit():
                self._visits.run_ahead(ahead)
            case ev.Send():
                self._link(ahead.receiver).code_ahead(ahead.copy)
        try:
            await committing
        except OSError as error:
            _log.error("cannot store the model: %s", error)
            self._dispatch(ev.StoreFailed(error.strerror or str(error)))
        else:
            self._dispatch(ev.Stored())
        self._visits.abandon_ahead()
        if isinstance(ahead, ev.Send):
            self._link(ahead.receiver).code_ahead(None)

    def _connect_in_time(self, visit: ev.Visit) -> None:
        """Shortly before the visit ends, since an idle connection is not kept for long."""
        visited = visit.copy.journey.after_visit(self._folder.me, visit.steps)
        if (receiver := self._node.likely_receiver(visited)) is not None:
            lead_s = self._node.rules.failure_timeout_s / 2
            wait_s = self._visits.expected_s(visit) - lead_s
            self._loop.call_later(wait_s, self._link(receiver).connect)

    async def _train(self, visit: ev.Visit, training: Awaitable[Trained]) -> None:
        try:
            trained = await training
        except VisitError as error:
            _log.warning("no update in this visit: %s", error, exc_info=error.__cause__)
            self._dispatch(ev.VisitFailed(visit.ticket, printable(str(error))))
        else:
            updates = visit.copy.journey.stamp.updates + visit.steps
            figures = {"updates": updates, "total": self._node.rules.updates, "loss": trained.loss}
            text = "trained to %(updates)d of %(total)d updates, loss %(loss).4f"
            _log.info(text, figures, extra={"event": "visit", "steps": visit.steps, **figures})
            self._dispatch(trained.as_event(visit))

    async def _send(self, send: ev.Send, sending: Awaitable[tuple[Receipt, int]]) -> None:
        receipt, size_bytes = await sending
        if receipt.verdict in (Verdict.REFUSED, Verdict.UNKNOWN):
            name = self._folder.graph.names[send.receiver]
            extra = {"event": "hand_off_failed", "other": name}
            _log.warning("the hand-off to %s failed: %s", name, receipt.reason, extra=extra)
        self._dispatch(ev.Sent(send.ticket, send.receiver, receipt, size_bytes))
