"""A visit that leaves records: its loss, and now and then a test of the model."""

import contextlib
import math
from collections.abc import Container
from typing import NamedTuple, Protocol

from peer.learning.fast_path import FastPath
from peer.learning.learner import Learner, VisitError
from peer.learning.trainer import Progress, Trained
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Score
from peer.settings import Settings


class Write(Protocol):
    def __call__(self, kind: str, **fields: object) -> None: ...


class Visitor(NamedTuple):
    name: str
    number: int
    shard: int
    tested_shard: int | None  # None where this process sees all test data
    is_simulated: bool = False  # then it sees all training data too


def evaluation_fields(score: Score) -> dict[str, float | None]:
    return {"test_loss": None} | {f"test_{name}": mean for name, mean in score.means}


def training_fields(learner: Learner, copy: Copy, tested: Container[str]) -> dict[str, object]:
    """What a simulation adds to an evaluation with those fields."""
    return {"train_accuracy": learner.training_accuracy(copy)} if "test_accuracy" in tested else {}


def is_test_due(before: int, after: int, settings: Settings) -> bool:
    """Between those counts of updates. The final model has a test of its own."""
    marks = [updates * settings.evaluations // settings.updates for updates in (before, after)]
    return marks[0] < marks[1] and after < settings.updates


def path_fields(path: FastPath) -> dict[str, object]:
    precision = str(path.precision).removeprefix("torch.")
    return {"precision": precision, "layout": path.layout, "threads": path.threads}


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
    trainer = learner.trainer(trained.schema)
    where = {"updates": after, "hops": journey.hops, "bytes_sent": journey.bytes_sent}
    models_sent = journey.hops * trainer.state.models_per_hop
    score, copy = Score(), Copy(journey, trained.weights, schema=trained.schema)
    with contextlib.suppress(VisitError):  # the training is sound; the last test will report it
        if is_test_due(before, after, settings):
            score = learner.score(copy, visitor.tested_shard, progress, exact=False)
    loss = trained.loss if math.isfinite(trained.loss) else None  # JSON has no NaN
    write(
        "visit",
        peer=visitor.name,
        turn=journey.turn,
        steps=visit.steps,
        gradients=trained.gradients,
        **where,
        models_sent=models_sent,
        train_loss=loss,
    )
    if score.samples:
        figures = evaluation_fields(score)
        training = training_fields(learner, copy, figures) if visitor.is_simulated else {}
        write("evaluation", **where, models_sent=models_sent, **figures, **training)
    if trainer.path and not journey.among(visitor.number + 1).visits[visitor.number]:
        write("path", **path_fields(trainer.path))
    return trained
