"""A host's task and data, with the model that a copy's schema calls for.

The daemon and `simulate` share it.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from peer.disk import Disk
from peer.errors import UserError
from peer.learning.hardware import choose_hardware
from peer.learning.local_data import LocalData
from peer.learning.memory import release_working_memory
from peer.learning.trainer import Progress, Trained, Trainer
from peer.protocol.events import Visit
from peer.protocol.values import Copy, Journey, Score
from peer.settings import Settings
from peer.tasks.task import Task
from peer.wire.codec import Blueprint, Codecs
from peer.wire.layout import BadPayloadError, Layout
from peer.wire.objects import UnsendableError


class VisitError(Exception):
    """The visit made no update. The message says why."""

    traceback = ""  # through the user's code


class Learner:
    """Building one touches no GPU, so a process may fork after it."""

    def __init__(self, task: Task, settings: Settings, peers: int) -> None:
        self.task, self.settings, self._peers = task, settings, peers
        self.hardware = choose_hardware(settings)
        self._trainers: dict[bytes, Trainer] = {}
        if not task.surveyed or task.start_schema:
            self.trainer(task.start_schema)
        self.data = LocalData(task, settings, peers, self.hardware.device)
        self.own_schema = (
            task.start_schema or task.schema_of_classes()
        )  # for a copy that has none yet

    @property
    def needs_survey(self) -> bool:
        return self.task.surveyed is not None and not self.own_schema

    def do_without_survey(self) -> None:
        """Where this process sees all the data."""
        if surveyed := self.task.surveyed:
            self.own_schema = surveyed.schema(surveyed.describe())
            self.trainer(self.own_schema)

    def trainer(self, schema: bytes) -> Trainer:
        """Building one draws random numbers, so it must not happen beside a visit."""
        schema = (schema or self.own_schema) if self.task.surveyed else b""
        if schema not in self._trainers:
            self._trainers[schema] = Trainer(self.task.bound(schema), self.settings, self.hardware)
        return self._trainers[schema]

    def blueprint(self, schema: bytes = b"") -> Blueprint:
        """Before the survey, the walk carries a model without tensors."""
        if self.needs_survey and not schema:
            return Blueprint(Layout(()), b"")
        return self.trainer(schema).blueprint

    def codecs(self, disk: Disk) -> Codecs:
        """One peer's, with its references on that disk."""
        return Codecs(self.settings, self.blueprint, disk)

    def first_copy(self) -> Copy:
        return Copy(Journey.start(self._peers), self.blueprint().initial)

    def visit(self, peer: int, visit: Visit, progress: Progress = lambda: None) -> Trained:
        """Depends on its arguments and the seed alone. Calls `progress` after each update."""
        if not len(samples := self.data.training(peer)):
            raise VisitError("it has no data, and only relays the model")
        schema = visit.copy.schema or self.own_schema
        with self.blamed(""):
            trainer = self._fitting_trainer(schema)
            copy = visit.copy._replace(weights=visit.copy.weights or trainer.blueprint.initial)
            trained = trainer.visit(peer, samples, visit._replace(copy=copy), progress)
        return trained._replace(schema=schema)

    def rehearse(self, peer: int) -> None:
        """Does now what would hold up the first visit. That visit will report any error."""
        with suppress(VisitError):
            self.visit(peer, Visit(0, self.first_copy(), b"", 1))
        release_working_memory()

    def score(
        self,
        copy: Copy,
        peer: int | None = None,
        progress: Progress = lambda: None,
        exact: bool = True,
    ) -> Score:
        """On what that peer keeps for testing, or on all such data. `exact` takes no fast path."""
        with self.blamed("testing the model failed: "):
            if not len(samples := self.data.testing(peer)):
                return Score()
            trainer = self._fitting_trainer(copy.schema)
            return Score.of(len(samples), trainer.test(samples, copy.weights, progress, exact))

    def training_accuracy(self, copy: Copy) -> float | None:
        """Over all peers' data, so not for a daemon. None where the task's code gives none."""
        with suppress(VisitError), self.blamed(""):
            trainer, samples = self._fitting_trainer(copy.schema), self.data.scored_training
            means = trainer.test(samples, copy.weights, lambda: None, exact=False)
            return dict(Score.of(len(samples), means).means).get("accuracy")
        return None

    def try_testing(self, schema: bytes = b"", peer: int | None = None) -> None:
        """Finds a mistake in the task's test code before the training, not after it."""
        if self.task.has_test_data and not len(self.data.test):
            raise UserError("The test data is empty.")
        if len(samples := self.data.testing(peer)):
            try:
                self.trainer(schema).try_testing(samples)
            except Exception as error:
                about = f"{self.task.describe(error)}{self.task.traceback(error)}"
                raise UserError(f"Testing the model fails. {about}") from None

    def _fitting_trainer(self, schema: bytes) -> Trainer:
        if mismatch := self.task.mismatch(schema, own=self.own_schema):
            raise UserError(mismatch)
        return self.trainer(schema)

    @contextmanager
    def blamed(self, prefix: str) -> Iterator[None]:
        try:
            yield
        except BadPayloadError as error:
            raise VisitError(f"{error}; is the learning rate too high?") from None
        except (UserError, UnsendableError) as error:
            raise VisitError(prefix + str(error).partition("\n")[0]) from error.__cause__
        except (Exception, SystemExit) as error:
            failure = VisitError(prefix + self.task.describe(error))
            failure.traceback = self.task.traceback(error)
            raise failure from error
