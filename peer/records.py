"""A visit that leaves records: its loss, and now and then a test of the model."""

import contextlib
import math
from typing import NamedTuple, Protocol

from peer.learning.learner import Learner, VisitError
from peer.learning.trainer import Progress, Trained
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Score


class Write(Protocol):
    def __call__(self, kind: str, **fields: object) -> None: ...


class Visitor(NamedTuple):
    name: str
    number: int
    shard: int
    tested_shard: int | None  # None where this process sees all test data


def evaluation_fields(score: Score) -> dict[str, float | None]:
    return {"test_loss": None} | {f"test_{name}": mean for name, mean in score.means}


def recorded_visit(
    learner: Learner, write: Write, visitor: Visitor, visit: Visit, progress: Progress
) -> Trained:
    """The holder tests the model too: another process would fight it for the cores."""
    journey, settings = visit.copy.journey, learner.settings
    before, after = journey.stamp.updates, journey.stamp.updates + visit.steps

    def counted() -> None:
        write("update")
        progress()

    try:
        trained = learner.visit(visitor.shard, visit, counted)
    except VisitError as error:
        if error.traceback:
            write("traceback", peer=visitor.name, text=error.traceback)
        raise
    where = {"updates": after, "hops": journey.hops, "bytes_sent": journey.bytes_sent}
    marks = [updates * settings.evaluations // settings.updates for updates in (before, after)]
    due = marks[0] < marks[1] and after < settings.updates
    score, copy = Score(), Copy(journey, trained.weights, schema=trained.schema)
    with contextlib.suppress(VisitError):  # the training is sound; the last test will report it
        if due:
            score = learner.score(copy, visitor.tested_shard, progress, exact=False)
    loss = trained.loss if math.isfinite(trained.loss) else None  # JSON has no NaN
    write(
        "visit", peer=visitor.name, turn=journey.turn, steps=visit.steps, **where, train_loss=loss
    )
    if score.samples:
        write("evaluation", **where, **evaluation_fields(score))
    is_first = not journey.among(visitor.number + 1).visits[visitor.number]
    if is_first and (path := learner.trainer(trained.schema).path):
        precision = str(path.precision).removeprefix("torch.")
        write("path", precision=precision, layout=path.layout, threads=path.threads)
    return trained
