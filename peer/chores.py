"""A daemon's work on the model besides visits: agreeing on its schema, and the final test."""

import asyncio
import json
import logging
from collections.abc import Callable
from functools import partial

from peer.errors import RunError, UserError
from peer.learning.learner import Learner, VisitError
from peer.learning.trainer import Trained
from peer.protocol import events as ev
from peer.protocol.node import Node
from peer.protocol.values import Copy, Score
from peer.transport.messages import printable
from peer.transport.survey import Surveyor
from peer.visits import VisitRunner
from peer.wire.codec import Codec, Codecs
from peer.wire.layout import BadPayloadError

_SURVEY_ATTEMPTS = 4
_log = logging.getLogger(__name__)


class Chores:
    def __init__(
        self,
        learner: Learner,
        visits: VisitRunner,
        codecs: Codecs,
        surveyor: Surveyor,
        dispatch: Callable[[ev.Event], None],
    ) -> None:
        self._learner, self._visits, self._codecs = learner, visits, codecs
        self._surveyor, self._dispatch = surveyor, dispatch

    async def survey_and_visit(self, visit: ev.Visit, node: Node) -> Trained:
        for attempts_left in reversed(range(_SURVEY_ATTEMPTS)):
            try:
                schema = await self._surveyor.schema(node.membership.view.parents)
                break
            except (RunError, UserError) as error:
                if isinstance(error, UserError) or not attempts_left:
                    raise VisitError(str(error)) from None
            await asyncio.sleep(node.rules.failure_timeout_s)  # a dead peer leaves the view
        _log.info("the hosts' data gives the schema %s", printable(schema.decode()))
        return await self._visits.run(visit._replace(copy=visit.copy._replace(schema=schema)))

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

    async def test(self, final: Copy, shard: int) -> None:
        score = Score()
        try:
            if final.weights:  # a run may be stopped before its survey
                score = await self._visits.between_visits(
                    partial(self._learner.score, final, shard)
                )
        except VisitError as error:
            _log.warning("%s", error, exc_info=error.__cause__)
            self._dispatch(ev.Noticed("test", printable(str(error))))
        self._dispatch(ev.Scored(final.journey.stamp, score))
