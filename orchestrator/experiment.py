"""What `run` and `simulate` share: loading the task, keeping the metrics, writing the result."""

import json
import platform
import shutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from orchestrator import run_folder as files
from orchestrator.journal import Display, Journal, Tally
from orchestrator.run_folder import RunFolder
from orchestrator.watching.tensorboard import Curves
from peer.disk import write_durably
from peer.errors import RunError, UserError
from peer.export import model_file
from peer.history import Record
from peer.learning.learner import Learner, VisitError
from peer.learning.memory import tune_allocator
from peer.protocol.status import Metrics, metrics_of
from peer.protocol.values import Copy, Score
from peer.records import evaluation_fields, training_fields
from peer.tasks.task import Task
from peer.wire.objects import OBJECTS


class Outcome(NamedTuple):
    final: Copy
    troubles: dict[str, str]
    simulated_seconds: float | None = None
    figures: Mapping[str, Any] = {}  # for the result, where a walk's do not apply


class Experiment:
    """Creating one loads the task, and writes nothing."""

    def __init__(self, folder: RunFolder, display: Display, curves: Curves | None = None) -> None:
        self._curves = curves
        tune_allocator()
        self.folder, self.plan, self._display = folder, folder.plan, display
        settings = self.plan.settings
        self.learner = Learner(Task(settings), settings, len(self.plan.graph))
        if not self.learner.data.samples:
            raise UserError("The training data is empty.")
        self.learner.do_without_survey()
        if self.learner.hardware.device.type == "cpu":  # a GPU has to stay untouched
            self.learner.try_testing()
        self.tally = Tally()

    def conduct(self, train: Callable[[Experiment], Outcome]) -> dict[str, Any]:
        """Returns the result, as written."""
        path = self.folder.path
        with self.folder.claimed():
            if not self.plan.resumes:
                (path / files.JOURNAL_FILE).unlink(missing_ok=True)
            self.journal = Journal(path / files.JOURNAL_FILE)
            earlier = self.journal.read_new()
            for record in earlier:
                self.tally.add(record)
            self.tally.statuses.clear()
            self.tally.traceback = {}
            self.journal.continue_from(self.tally.seconds)
            self._write_metrics(earlier)
            try:
                outcome = train(self)
            except RunError, UserError:
                self.catch_up()
                if not self.tally.visit:
                    self.folder.release()
                raise
            return self._finish(outcome)

    def catch_up(self) -> None:
        """Takes in what the journal has gained, and shows it."""
        records = self.journal.read_new()
        for record in records:
            self.tally.add(record)
        if lines := _metric_lines(records):
            with (self.folder.path / files.METRICS_FILE).open("ab") as metrics:
                metrics.write(lines)
        if self._curves:
            self._curves.add(records)
        self._display(self.tally)

    def _write_metrics(self, records: list[Record]) -> None:
        write_durably(self.folder.path / files.METRICS_FILE, _metric_lines(records))

    def _test(self, outcome: Outcome) -> tuple[dict[str, float | None], Metrics]:
        """On all test data, and on what each peer has held out."""
        learner, names = self.learner, self.plan.graph.names if self.learner.data.holds_out else ()
        if (surveyed := learner.task.surveyed) and surveyed.remark:
            outcome.troubles["the data"] = surveyed.remark
        try:
            central = learner.score(outcome.final)
            scores = {name: learner.score(outcome.final, peer) for peer, name in enumerate(names)}
        except VisitError as error:
            outcome.troubles["the test"] = f"{error}{error.traceback}"
            central, scores = Score(), {}
        return evaluation_fields(central) if central.samples else {}, metrics_of(scores)

    def _finish(self, outcome: Outcome) -> dict[str, Any]:
        path, (journey, weights, _, schema) = self.folder.path, outcome.final
        state = self.learner.trainer(schema).state
        seconds, updates = self.journal.seconds, journey.stamp.updates
        write_durably(
            path / files.MODEL_FILE, model_file(outcome.final, state.layout, state.frozen())
        )
        figures, metrics = self._test(outcome)
        counts = {"updates": updates, "hops": journey.hops, "bytes_sent": journey.bytes_sent}
        walks = {"relative_communication": journey.hops * state.models_per_hop / updates}
        models_sent = (walks | dict(outcome.figures))["relative_communication"] * updates
        if figures:
            is_simulated = self.plan.command == "simulate"
            training = training_fields(self.learner, outcome.final, figures) if is_simulated else {}
            self.journal.write(
                "evaluation", **counts, models_sent=models_sent, **figures, **training
            )
        self.catch_up()
        self._write_metrics(records := Journal(path / files.JOURNAL_FILE).read_new())
        visits = dict(zip(self.plan.graph.names, journey.visits, strict=True))
        result = {
            "format": files.RUN_FORMAT,
            "command": self.plan.command,
            "algorithm": self.plan.settings.algorithm,
            **counts,
            "seconds": seconds,
            "simulated_seconds": outcome.simulated_seconds,
            **{"test_accuracy": None, "test_loss": None} | figures,
            "metrics": metrics,
            "schema": json.loads(schema or "null"),
            "has_objects": any(slot.name == OBJECTS for slot in state.layout.slots),
            "final_bytes_sent": self.tally.final_bytes_sent,
            **walks,
            "gradient_evaluations": sum(each.get("gradients", 0) for each in _once(records)),
            **outcome.figures,
            "visits": visits,
            "unseen": [name for name, count in visits.items() if not count],
            "reroutes": journey.reroutes,
            "takeovers": journey.takeovers,
            "lost_updates": max(0, self.tally.updates_computed - updates),
            "troubles": outcome.troubles,
            "model_sha256": state.layout.sha256(weights),
            "settings": self.plan.settings.model_dump(mode="json"),
            **self.plan.sources,
            "hardware": {
                "machine": platform.machine(),
                "device": str(self.learner.hardware.device),
                **self.tally.path,
            },
            "versions": files.versions(),
        }
        self.folder.write(files.RESULT_FILE, result)
        (path / files.JOURNAL_FILE).unlink()
        shutil.rmtree(path / files.CHECKPOINT_FOLDER, ignore_errors=True)
        return result


def _metric_lines(records: list[Record]) -> bytes:
    return files.as_lines(_once(records))


def _once(records: list[Record]) -> list[Record]:
    """A visit or an evaluation that was done again, after an interruption, stands once."""
    latest = {
        (record["kind"], record["updates"], record.get("peer"), record.get("turn")): record
        for record in records
        if record["kind"] in ("visit", "evaluation")
    }
    return list(latest.values())
