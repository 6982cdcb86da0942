"""From gradients to a step, with no history that a peer's long absence could spoil."""

from collections import defaultdict

import torch
from torch import Tensor

from peer.learning.algorithm import LocalState, mean_squares, zeros_for
from peer.learning.tuned.roles import Role

_MOMENTUM = 0.75
_SQUARES_DECAY = 0.99
_TINY = 1e-20
# Muon's iteration (Jordan et al., 2024). It takes all singular values near 1, not to it.
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


def initial_state(weights: list[Tensor], roles: list[Role]) -> LocalState:
    return {"updates": torch.zeros((), dtype=torch.int64)} | {
        f"v{index}": zeros_for(_real(weight))
        for index, (weight, role) in enumerate(zip(weights, roles, strict=True))
        if not role.orthogonal
    }


class BaseUpdate:
    """Lasts for one visit, and so does its momentum."""

    def __init__(
        self, weights: list[Tensor], roles: list[Role], state: LocalState, precision: torch.dtype
    ) -> None:
        self._weights, self._roles, self._state, self._precision = weights, roles, state, precision
        self._others = [index for index, role in enumerate(roles) if not role.orthogonal]
        self._rates = [roles[index].rate_at(weights[index]) for index in self._others]
        self._matrices: dict[torch.Size, list[int]] = defaultdict(list)
        for index, role in enumerate(roles):
            if role.orthogonal:
                self._matrices[weights[index].shape].append(index)
        self._momenta: dict[torch.Size, Tensor] = {}

    @torch.no_grad()
    def __call__(self, g: list[Tensor], learning_rate: float, pace: Tensor) -> None:
        """`pace` is the share of the full step to take."""
        for shape, group in self._matrices.items():
            stacked = torch.stack([g[index].flatten(1) for index in group]).float()
            momentum = stacked.add(self._momenta.get(shape, 0), alpha=_MOMENTUM)
            self._momenta[shape] = momentum
            steps = orthogonalized(stacked.add_(momentum, alpha=_MOMENTUM), self._precision) * pace
            # Steps in random directions then hold a matrix near its initial size.
            # One that this peer's data does not use is left as it is.
            shares_kept = 1 - pace * learning_rate**2 * momentum.flatten(1).any(1)
            for index, step, kept in zip(group, steps, shares_kept, strict=True):
                weight, role = self._weights[index], self._roles[index]
                if role.decays:
                    weight.mul_(kept)
                weight.sub_(step.view(shape), alpha=learning_rate * role.rate)
        self._state["updates"] += 1
        if self._others:
            self._update_others(g, learning_rate, pace)

    def _update_others(self, g: list[Tensor], learning_rate: float, pace: Tensor) -> None:
        v = [self._state[f"v{index}"] for index in self._others]
        g = [_real(g[index]) for index in self._others]
        root = mean_squares(v, g, _SQUARES_DECAY, int(self._state["updates"]))
        torch._foreach_sqrt_(root)
        torch._foreach_add_(root, 1e-8)
        torch._foreach_addcdiv_(
            [_real(self._weights[index]) for index in self._others],
            torch._foreach_mul(g, pace),
            root,
            [-learning_rate * rate for rate in self._rates],
        )


def orthogonalized(matrices: Tensor, precision: torch.dtype) -> Tensor:
    """Each of a stack, with its singular values evened out and a root mean square of 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = _normalized(matrices.mT if tall else matrices).to(precision)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = _normalized(x.float()).mul_(x[0].numel() ** 0.5)
    return x.mT.contiguous() if tall else x


def _normalized(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.matrix_norm(matrices, keepdim=True)
    return matrices / (norms + _TINY)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
