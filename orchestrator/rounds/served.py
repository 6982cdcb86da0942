"""One round of each method that has a server and waits for its clients."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from orchestrator.rounds.cohort import POOLED, SERVER, Cohort, Model, mean
from orchestrator.rounds.compressors import uploaded
from orchestrator.rounds.optimizer import Optimizer, train_locally
from peer.learning.sam import same_randomness


def centralized(cohort: Cohort, steps: int) -> Model:
    return train_locally(cohort, POOLED, cohort.model_of(SERVER), steps)


def minibatch_sgd(cohort: Cohort, steps: int) -> Model:
    server, models = cohort.model_of(SERVER), _handed_out(cohort)
    gradients = {}
    for client, model in models.items():
        with cohort.job(client, model.statistics) as job:
            gradients[client] = job.gradient(model.w, next(job.batches(1)))
    direction = Optimizer(cohort, SERVER).direction(uploaded(cohort, gradients))
    server.w.sub_(direction, alpha=cohort.step_size(0))
    server.statistics.copy_(mean([model.statistics for model in models.values()]))
    return server


def local_sgd(cohort: Cohort, steps: int) -> Model:
    models = _handed_out(cohort)
    return _averaged(cohort, {c: train_locally(cohort, c, m, steps) for c, m in models.items()})


def fedavg(cohort: Cohort, steps: int) -> Model:
    models = {c: train_locally(cohort, c, m, steps) for c, m in _handed_out(cohort).items()}
    return _averaged(cohort, models, [cohort.sizes[client] for client in models])


def scaffold(cohort: Cohort, steps: int) -> Model:
    """Karimireddy et al. (2020), with their second choice of cᵢ."""
    w, c = cohort.model_of(SERVER).w, cohort.kept("c", SERVER)
    models, changes = _handed_out(cohort, vectors=2), []
    step_sizes = [cohort.step_size(step) for step in range(steps)]
    for client, (y, statistics) in models.items():
        own_c = cohort.kept("c", client)
        with cohort.job(client, statistics) as job:
            for step_size, batch in zip(step_sizes, job.batches(steps), strict=True):
                y -= step_size * (job.gradient(y, batch) - own_c + c)
        changes.append((w - y) / sum(step_sizes) - c)
        own_c += changes[-1]
    c += mean(changes) * len(changes) / len(cohort.holders)
    return _averaged(cohort, models, exact_vectors=1)


def mime(cohort: Cohort, steps: int, lite: bool = False) -> Model:
    """Karimireddy et al. (2021)."""
    w, optimizer = cohort.model_of(SERVER).w, Optimizer(cohort, SERVER)
    models, full_gradients = _handed_out(cohort, 1 + len(optimizer.state) + (not lite)), []
    for client, model in models.items():
        with cohort.job(client, model.statistics, counts=False) as job:
            full_gradients.append(job.full_gradient(w))
    c = mean(full_gradients)
    for client, (y, statistics) in models.items():
        with cohort.job(client, statistics) as job:
            for step, batch in enumerate(job.batches(steps)):
                with same_randomness(w.device):
                    correction = 0 if lite else c - job.gradient(w, batch, marks=False)
                g = job.gradient(y, batch) + correction
                y -= cohort.step_size(step) * optimizer.frozen_direction(g)
    optimizer.take_in(c)
    return _averaged(cohort, models, exact_vectors=1)


def _handed_out(cohort: Cohort, vectors: int = 1) -> dict[int, Model]:
    """A copy of the server's model for each client of this round."""
    clients = cohort.sample()
    cohort.send(SERVER, vectors, count=len(clients))
    return {client: Model(*map(Tensor.clone, cohort.model_of(SERVER))) for client in clients}


def _averaged(
    cohort: Cohort,
    models: Mapping[int, Model],
    weights: Sequence[float] | None = None,
    exact_vectors: int = 0,
) -> Model:
    server = cohort.model_of(SERVER)
    changes = {client: model.w - server.w for client, model in models.items()}
    change = uploaded(cohort, changes, weights, exact_vectors)
    server.w.add_(change, alpha=cohort.settings.server_learning_rate)
    server.statistics.copy_(mean([model.statistics for model in models.values()], weights))
    return server
