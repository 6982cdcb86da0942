"""One round of the methods in which all peers step, and average with their neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.rounds.cohort import Cohort, Model, mean
from orchestrator.rounds.compressors import compress
from orchestrator.rounds.optimizer import train_locally

Mixing = list[dict[int, float]]  # row i has Wᵢⱼ for each j that sends to i


def gossip(cohort: Cohort, steps: int) -> Model:
    models, mixing = _stepped(cohort, steps), mixing_matrix(cohort)
    for senders in mixing:
        for sender in senders:
            cohort.send(sender, vectors=1)
    _mix([model.w for model in models], [model.w for model in models], mixing)
    return _consensus(models, mixing)


def choco(cohort: Cohort, steps: int) -> Model:
    """Koloskova et al. (2019). Every peer's public copy starts as the initial model."""
    models, mixing = _stepped(cohort, steps), mixing_matrix(cohort)
    public = [cohort.kept("public", peer, cohort.initial.w) for peer in range(len(models))]
    for peer, model in enumerate(models):
        (difference,), size_bytes, _ = compress(cohort, {peer: model.w - public[peer]})
        public[peer] += difference
        cohort.send(peer, size_bytes=size_bytes, count=len(cohort.graph.successors[peer]))
    _mix([model.w for model in models], public, mixing, cohort.settings.consensus_step)
    return _consensus(models, mixing)


def mixing_matrix(cohort: Cohort) -> Mixing:
    """Doubly stochastic, with the rest of each row on its own peer."""
    out, peers = cohort.graph.successors, range(len(cohort.graph))
    if cohort.settings.mixing == "static":
        mixing: Mixing = [{} for _ in peers]
        for j in peers:
            for i in sorted(out[j]):
                mixing[i][j] = 1 / (1 + max(len(out[i]), len(out[j])))
        return mixing
    if cohort.graph.directed:  # Ying et al. (2021): one offset of the exponential graph at a time
        offset = sorted(out[0])[cohort.account.rounds % len(out[0])]
        return [{(i - offset) % len(peers): 0.5} for i in peers]
    edges, partners = [(i, j) for i in peers for j in sorted(out[i]) if i < j], dict[int, int]()
    for index in cohort.chance().permutation(len(edges)):
        i, j = edges[index]
        if i not in partners and j not in partners:
            partners |= {i: j, j: i}
    return [{partners[i]: 0.5} if i in partners else {} for i in peers]


def _stepped(cohort: Cohort, steps: int) -> list[Model]:
    for peer in cohort.holders:
        train_locally(cohort, peer, cohort.model_of(peer), steps)
    return [cohort.model_of(peer) for peer in range(len(cohort.graph))]


def _mix(x: Sequence[Tensor], shown: Sequence[Tensor], mixing: Mixing, gamma: float = 1) -> None:
    """xᵢ += γ Σⱼ Wᵢⱼ (shownⱼ − shownᵢ)."""
    pulls = [torch.zeros_like(each) for each in x]
    for i, row in enumerate(mixing):
        for j, weight in row.items():
            pulls[i].add_(shown[j] - shown[i], alpha=weight)
    for own, pull in zip(x, pulls, strict=True):
        own.add_(pull, alpha=gamma)


def _consensus(models: Sequence[Model], mixing: Mixing) -> Model:
    """Mixes the statistics, which go exactly. The run's model is the mean, which no peer holds."""
    statistics = [model.statistics for model in models]
    _mix(statistics, statistics, mixing)
    return Model(mean([model.w for model in models]), mean(statistics))
