"""Carries out the protocol's effects with a real clock, disk, network and trainer."""

import asyncio
import contextlib
import itertools
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from peer.errors import RunError, UserError
from peer.folder import STATE_FOLDER, PeerFolder
from peer.learning.learner import Learner, VisitError
from peer.learning.trainer import Trained
from peer.protocol import events as ev
from peer.protocol.node import Node
from peer.protocol.status import Status, state_of, status_of
from peer.protocol.values import Copy, Heartbeat, Journey, Receipt, Rules, Score, Stamp, Verdict
from peer.transport.client import Caller, Link
from peer.transport.messages import Decoder, printable
from peer.transport.server import Servicer, start_server
from peer.transport.survey import Surveyor
from peer.transport.terms import Terms
from peer.visits import VisitRunner
from peer.wire.codec import Codec
from peer.wire.layout import BadPayloadError, Layout

Observer = Callable[[Node, list[ev.Effect]], None]
_LEAVE_S = 6.0
_GOODBYE_S = 1.0
_SURVEY_ATTEMPTS = 4
_log = logging.getLogger(__name__)


def terms_of(folder: PeerFolder, learner: Learner) -> Terms:
    return Terms(folder, None if learner.task.surveyed else learner.blueprint().layout)


class Daemon:
    def __init__(
        self,
        folder: PeerFolder,
        learner: Learner,
        visits: VisitRunner | None = None,
        rules: Rules | None = None,
        observe: Observer = lambda node, effects: None,
        tests_final: bool = True,
    ) -> None:
        """`observe` sees each step before its effects are carried out."""
        self._folder, self._learner, self._observe = folder, learner, observe
        self._visits = visits or VisitRunner(partial(learner.visit, folder.me))
        self._rules = rules or folder.config.settings.rules
        self._names, self._store = folder.graph.names, folder.store
        self._terms = terms_of(folder, learner)
        self._surveyor = Surveyor(folder, self._terms, learner.task.surveyed)
        decoder = Decoder(len(self._names), self._rules.updates)
        self._codecs = learner.codecs(folder.disk)
        self._caller = Caller(
            folder.keys(), self._terms, decoder, self._codecs, self._rules.failure_timeout_s
        )
        self._links: dict[int, Link] = {}
        self._tickets = itertools.count()
        self._offers: dict[int, asyncio.Future[Receipt]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._visit: list[asyncio.Task[Any]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._final_sha256: tuple[Journey, str] | None = None
        self._logged_state = ""
        self._tests_final = tests_final
        self._tested: Stamp | None = None

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        saved, damage = self._restore()
        graph, me = self._folder.graph, self._folder.me
        samples, entropy = self._learner.data.shard_sizes[me], secrets.randbits(64)
        self._node = Node(graph, me, self._rules, samples, saved, entropy, self._loop.time())
        servicer = Servicer(self._folder, self._terms, self._codecs, self._surveyor, self)
        self._server = await start_server(self._folder, servicer)
        _log.info("listening on %s at %d updates", self._folder.config.listen, self._node.stamp[0])
        self._dispatch(ev.Noticed("damage", damage))
        if surveyed := self._learner.task.surveyed:
            self._dispatch(ev.Noticed("data", surveyed.remark))

    def leave(self) -> None:
        """Hands on what this peer holds, if that can be done in time, and ends."""
        self._loop.call_later(_LEAVE_S, self._end)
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
            await self._server.stop(None)

    def _restore(self) -> tuple[ev.Store, str]:
        saved = self._store.load()
        self._codecs.of(b"")
        layout = self._codecs.of(saved.copy.schema if saved.copy else b"").layout
        if saved.copy is not None and saved.layout != layout.json:
            raise UserError(
                f"The task's model has {layout}, but the model in "
                f"{self._folder.path / STATE_FOLDER} has {Layout.from_json(saved.layout)}."
            )
        for name in saved.damaged:
            self._store.set_aside(name)
        damage = "; ".join(
            f"{STATE_FOLDER}/{n} was damaged, and is set aside" for n in saved.damaged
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
        if state_of(self._node) != "finished":
            return status_of(self._node)
        journey, weights, _, schema = self._node.copy
        if self._final_sha256 is None or self._final_sha256[0] != journey:
            self._final_sha256 = (journey, self._codecs.of(schema).layout.sha256(weights))
        return status_of(self._node, self._final_sha256[1])

    async def adopt(self, schema: bytes, schema_checksum: bytes) -> Codec:
        try:
            if not isinstance(json.loads(schema), dict):
                raise ValueError("it is no object")
            codec = await self._visits.between_visits(lambda _: self._codecs.of(schema))
        except Exception as error:
            trouble = f"it cannot build the model for the agreed schema: {error}"
        else:
            differs = codec.schema_checksum != schema_checksum
            trouble = f"it builds another model than the sender: {codec.layout}" * differs
        self._dispatch(ev.Noticed("schema", printable(trouble)))
        if trouble:
            raise BadPayloadError(printable(trouble))
        return codec

    # Events and effects

    def _dispatch(self, event: ev.Event) -> None:
        if self._ended.done():
            return
        try:
            effects = self._node.handle(event, self._loop.time())
            self._observe(self._node, effects)
            for effect in effects:
                self._carry_out(effect)
            if self._tests_final and self._node.stamp.final and self._tested != self._node.stamp:
                self._tested = self._node.stamp
                self._spawn(self._test(self._node.copy))
            if (state := state_of(self._node)) != self._logged_state:
                self._logged_state, status = state, self.status()
                _log.info("%s at %d updates. %s", state, status["updates"], status["reason"] or "")
        except Exception as error:
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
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
                    training = asyncio.create_task(self._survey_and_visit(effect))
                else:
                    training = self._visits.run(effect)
                self._visit = [training, self._spawn(self._train(effect, training))]
                self._connect_in_time(effect)
            case ev.CancelVisit():
                for task in self._visit:
                    task.cancel()
            case ev.Send():
                self._spawn(self._send(effect, self._link(effect.receiver).hand_off(effect.copy)))
            case ev.Disconnect(peer):
                _log.info("no link with %s", self._names[peer])
                self._link(peer).disconnect()
            case ev.Exit():
                self._end()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception() is not None:
                self._end(task.exception())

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
            lead_s = self._rules.failure_timeout_s / 2
            wait_s = self._visits.expected_s(visit) - lead_s
            self._loop.call_later(wait_s, self._link(receiver).connect)

    async def _survey_and_visit(self, visit: ev.Visit) -> Trained:
        for attempts_left in reversed(range(_SURVEY_ATTEMPTS)):
            try:
                schema = await self._surveyor.schema(self._node.membership.view.parents)
                break
            except (RunError, UserError) as error:
                if isinstance(error, UserError) or not attempts_left:
                    raise VisitError(str(error)) from None
            await asyncio.sleep(self._rules.failure_timeout_s)  # a dead peer leaves the view
        _log.info("the hosts' data gives the schema %s", printable(schema.decode()))
        return await self._visits.run(visit._replace(copy=visit.copy._replace(schema=schema)))

    async def _test(self, final: Copy) -> None:
        try:
            score = await self._visits.between_visits(
                partial(self._learner.score, final, self._folder.me)
            )
        except VisitError as error:
            _log.warning("%s", error, exc_info=error.__cause__)
            self._dispatch(ev.Noticed("test", printable(str(error))))
            score = Score()
        self._dispatch(ev.Scored(final.journey.stamp, score))

    async def _train(self, visit: ev.Visit, training: Awaitable[Trained]) -> None:
        try:
            trained = await training
        except VisitError as error:
            _log.warning("no update in this visit: %s", error, exc_info=error.__cause__)
            self._dispatch(ev.VisitFailed(visit.ticket, printable(str(error))))
        else:
            updates = visit.copy.journey.stamp.updates + visit.steps
            _log.info(
                "trained to %d of %d updates, loss %.4f", updates, self._rules.updates, trained.loss
            )
            self._dispatch(trained.as_event(visit))

    async def _send(self, send: ev.Send, sending: Awaitable[tuple[Receipt, int]]) -> None:
        receipt, size_bytes = await sending
        if receipt.verdict in (Verdict.REFUSED, Verdict.UNKNOWN):
            _log.warning(
                "the hand-off to %s failed: %s", self._names[send.receiver], receipt.reason
            )
        self._dispatch(ev.Sent(send.ticket, send.receiver, receipt, size_bytes))
