"""Plays a method's rounds, with the records, tests and checkpoints that a walk has."""

import dataclasses
import json
import math
from functools import partial

import safetensors.torch
import torch

from orchestrator.checkpoint import Checkpoint
from orchestrator.experiment import Experiment, Outcome
from orchestrator.rounds import served
from orchestrator.rounds.cohort import SERVER, Account, Cohort, Method
from orchestrator.rounds.fedbuff import fedbuff
from orchestrator.rounds.gossip import choco, gossip
from orchestrator.run_folder import CHECKPOINT_FOLDER
from peer.errors import RunError
from peer.learning.learner import VisitError
from peer.protocol.events import Store
from peer.protocol.values import Copy, Journey, Stamp
from peer.records import evaluation_fields, is_test_due, path_fields, training_fields
from peer.settings import Settings

METHODS: dict[str, Method] = {
    "centralized": served.centralized,
    "minibatch-sgd": served.minibatch_sgd,
    "local-sgd": served.local_sgd,
    "fedavg": served.fedavg,
    "scaffold": served.scaffold,
    "mime": served.mime,
    "mime-lite": partial(served.mime, lite=True),
    "fedbuff": fedbuff,
    "gossip": gossip,
    "choco": choco,
}


def steps_after(done: int, settings: Settings) -> int:
    """K goes in a straight line to its last value. The run's last round may be short."""
    first, last = settings.local_steps, settings.last_local_steps or settings.local_steps
    return min(round(first + (last - first) * done / settings.updates), settings.updates - done)


def play_rounds(experiment: Experiment) -> Outcome:
    try:
        with experiment.learner.blamed(""):
            return _Conductor(experiment).play()
    except VisitError as error:
        if isinstance(error.__cause__, OSError):  # the run's folder, not the task's code
            raise error.__cause__ from None
        raise RunError(f"The run cannot go on: {error}{error.traceback}") from None


class _Conductor:
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._learner = experiment, experiment.learner
        self._trainer = experiment.learner.trainer(b"")
        self._cohort = Cohort(experiment.learner, experiment.plan.graph)
        self._checkpoint = Checkpoint(
            experiment.folder.path / CHECKPOINT_FOLDER, experiment.folder.run
        )

    def play(self) -> Outcome:
        self._restore()
        account, settings = self._cohort.account, self._cohort.settings
        target = settings.target_accuracy
        self._experiment.journal.write("path", **path_fields(self._cohort.path))
        while True:
            accuracy = self._play_round()
            is_reached = target is not None and (accuracy or 0) >= target
            if is_reached or account.updates == settings.updates:
                break
            self._checkpoint.save_if_due(self._saved)
        figures = {
            "rounds": account.rounds,
            "gradient_evaluations": account.gradients,
            "relative_communication": sum(account.models_sent) / account.updates,
            "busiest_communication": max(account.models_sent[:SERVER]) / account.updates,
            "reached_target": None if target is None else is_reached,
        }
        return Outcome(self._copy(), {}, account.clock_s or None, figures)

    def _play_round(self) -> float | None:
        """Returns the test accuracy, if a test was due."""
        cohort, write = self._cohort, self._experiment.journal.write
        account, settings, cohort.losses = cohort.account, cohort.settings, []
        before, steps = dataclasses.replace(account), steps_after(account.updates, settings)
        with self._trainer.state.frozen_stays():
            model = METHODS[settings.algorithm](cohort, steps)
        account.rounds += 1
        account.updates += steps
        cohort.vectors.weights.write(model.w)
        cohort.vectors.statistics.write(model.statistics)
        self._trainer.blueprint.check((copy := self._copy()).weights)
        loss = torch.stack(cohort.losses).float().mean().item()
        where = {
            "updates": account.updates,
            "hops": account.messages,
            "bytes_sent": account.bytes_sent,
            "models_sent": sum(account.models_sent),
        }
        work = {"steps": steps, "gradients": account.gradients - before.gradients}
        train_loss = loss if math.isfinite(loss) else None
        write("visit", peer=None, turn=before.rounds, **work, **where, train_loss=train_loss)
        figures = {}
        is_last = account.updates == settings.updates
        if is_test_due(before.updates, account.updates, settings) or (
            settings.target_accuracy and is_last
        ):
            if (score := self._learner.score(copy, exact=False)).samples:
                figures = evaluation_fields(score)
                training = training_fields(self._learner, copy, figures)
                write("evaluation", **where, **figures, **training)
            self._trainer.load(copy.weights, cohort.path, training=True)
        self._experiment.catch_up()
        return figures.get("test_accuracy")

    def _copy(self) -> Copy:
        account, schema = self._cohort.account, self._learner.own_schema
        visits, stamp = tuple(account.jobs), Stamp(account.updates)
        journey = Journey(stamp, visits, (0,) * len(visits), account.messages, account.bytes_sent)
        return Copy(journey, self._trainer.state.pack(), schema=schema)

    def _saved(self) -> tuple[Store, bytes]:
        memory = safetensors.torch.save({k: v.cpu() for k, v in self._cohort.memory.items()})
        account = json.dumps(dataclasses.asdict(self._cohort.account))
        return Store(self._copy(), memory), account.encode()

    def _restore(self) -> None:
        if (saved := self._checkpoint.load()).copy is not None:
            self._trainer.state.load(saved.copy.weights)
            self._cohort.account = Account(**json.loads(saved.layout))
            self._cohort.restore(safetensors.torch.load(saved.local_state))
