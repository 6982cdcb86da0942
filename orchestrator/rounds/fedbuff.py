"""FedBuff (Nguyen et al., 2022): the server does not wait for the slow."""

import math

import numpy as np
import torch
from torch import Tensor

from orchestrator.rounds.cohort import SERVER, Cohort, Model, mean
from orchestrator.rounds.compressors import uploaded
from orchestrator.rounds.optimizer import train_locally

_END_S, _VERSION = 0, 1  # the columns of the roster
_IDLE = math.inf


def fedbuff(cohort: Cohort, steps: int) -> Model:
    """A round lasts until the buffer is full. A client's work is computed as it ends."""
    settings, account, server = cohort.settings, cohort.account, cohort.model_of(SERVER)
    idle = torch.full((len(cohort.sizes), 2), _IDLE, dtype=torch.float64)
    roster = cohort.kept("roster", SERVER, idle).numpy()
    changes, statistics = list[Tensor](), list[Tensor]()
    while len(changes) < settings.buffer_size:
        if account.clock_s not in roster[:, _END_S]:  # all that end together are heard first
            _put_to_work(cohort, roster)
        client = int(roster[:, _END_S].argmin())
        account.clock_s, version = roster[client].tolist()
        roster[client] = _IDLE
        start = cohort.model_of(client)
        trained = train_locally(cohort, client, Model(*map(Tensor.clone, start)), steps)
        change = uploaded(cohort, {client: trained.w - start.w})
        changes.append(change / math.sqrt(1 + account.rounds - version))
        statistics.append(trained.statistics)
    server.w.add_(mean(changes), alpha=settings.server_learning_rate)
    server.statistics.copy_(mean(statistics))
    return server


def _put_to_work(cohort: Cohort, roster: np.ndarray) -> None:
    settings, account = cohort.settings, cohort.account
    idle = [client for client in cohort.holders if roster[client, _END_S] == _IDLE]
    places = min(settings.clients or len(cohort.holders), len(cohort.holders))
    free = places - (len(cohort.holders) - len(idle))
    for client in cohort.chance(account.messages, 3).choice(idle, free, replace=False).tolist():
        pace = np.random.default_rng([settings.seed, client, 4]).lognormal(0, settings.pace_spread)
        duration_s = pace * settings.local_steps * settings.simulated_update_s
        roster[client] = account.clock_s + duration_s, account.rounds
        for own, servers in zip(cohort.model_of(client), cohort.model_of(SERVER), strict=True):
            own.copy_(servers)
        cohort.send(SERVER, vectors=1)
