"""SGD, momentum or Adam, with its state at one client or at the server."""

import torch
from torch import Tensor

from orchestrator.rounds.cohort import Cohort, Model
from peer.learning import adam


class Optimizer:
    def __init__(self, cohort: Cohort, owner: int) -> None:
        self._settings = settings = cohort.settings
        names = {"sgd": "", "momentum": "m", "adam": "mv"}[settings.optimizer]
        self.state = {name: cohort.kept(name, owner) for name in names}
        self._count = cohort.kept("count", owner, torch.zeros((), dtype=torch.int64))

    def direction(self, g: Tensor) -> Tensor:
        """Takes g into the state."""
        self.take_in(g)
        return self._scaled(self.state.get("m", g), int(self._count))

    def frozen_direction(self, g: Tensor) -> Tensor:
        """Mime's: g joins the momentum for this step alone."""
        m = adam.first_moment(self.state["m"], g, self._settings) if self.state else g
        return self._scaled(m, int(self._count) + 1)

    def take_in(self, g: Tensor) -> None:
        self._count += 1
        for name, moment in self.state.items():
            renew = adam.first_moment if name == "m" else adam.second_moment
            moment.copy_(renew(moment, g, self._settings))

    def _scaled(self, m: Tensor, count_in_m: int) -> Tensor:
        if "v" not in self.state:
            return m
        root = adam.root(self.state["v"], int(self._count), self._settings)
        return adam.unbiased(m, count_in_m, self._settings) / root


def train_locally(cohort: Cohort, client: int, model: Model, steps: int) -> Model:
    """In place. The optimizer's state stays with the client from round to round."""
    optimizer = Optimizer(cohort, client)
    with cohort.job(client, model.statistics) as job:
        for step, batch in enumerate(job.batches(steps)):
            direction = optimizer.direction(job.gradient(model.w, batch))
            model.w.sub_(direction, alpha=cohort.step_size(step))
    return model
