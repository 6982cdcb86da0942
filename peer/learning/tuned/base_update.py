"""From gradients to a step, with no history that a peer's long absence could spoil."""

from collections import defaultdict

import torch
from torch import Tensor

from peer.learning.algorithm import LocalState, mean_squares, zeros_for
from peer.learning.tuned.roles import Role, rates_at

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
        self._weights, self._roles, self._precision = weights, roles, precision
        self._others = [index for index, role in enumerate(roles) if not role.orthogonal]
        self._v = [state[f"v{index}"] for index in self._others]
        self._rates = rates_at(
            [(roles[i], _real(weights[i])) for i in self._others], weights[0].device
        )
        self._matrices: dict[torch.Size, list[int]] = defaultdict(list)
        for index, role in enumerate(roles):
            if role.orthogonal:
                self._matrices[weights[index].shape].append(index)
        self._momenta = [
            torch.zeros(len(group), shape[0], shape[1:].numel(), device=weights[0].device)
            for shape, group in self._matrices.items()
        ]

    @property
    def memory(self) -> list[Tensor]:
        return [*self._v, *self._momenta, self._rates]

    @torch.no_grad()
    def __call__(self, g: list[Tensor], learning_rate: float, pace: Tensor, filled: Tensor) -> None:
        """`pace` is the share of the full step to take. `filled` is from `filled_after`."""
        for (shape, group), momentum in zip(self._matrices.items(), self._momenta, strict=True):
            stacked = torch.stack([g[index].flatten(1) for index in group]).float()
            torch.add(stacked, momentum, alpha=_MOMENTUM, out=momentum)
            steps = orthogonalized(stacked.add_(momentum, alpha=_MOMENTUM), self._precision) * pace
            # Steps in random directions then hold a matrix near its initial size.
            # One that this peer's data does not use is left as it is.
            shares_kept = 1 - pace * learning_rate**2 * momentum.flatten(1).any(1)
            for index, step, kept in zip(group, steps, shares_kept, strict=True):
                weight, role = self._weights[index], self._roles[index]
                if role.decays:
                    weight.mul_(kept)
                weight.sub_(step.view(shape), alpha=learning_rate * role.rate)
        if self._others:
            self._update_others(g, learning_rate * pace, filled)

    def _update_others(self, g: list[Tensor], step: Tensor, filled: Tensor) -> None:
        g = [_real(g[index]) for index in self._others]
        root = mean_squares(self._v, g, _SQUARES_DECAY, filled)
        torch._foreach_sqrt_(root)
        torch._foreach_add_(root, 1e-8)
        weights = [_real(self._weights[index]) for index in self._others]
        steps = torch._foreach_mul(g, (self._rates * step).unbind())
        torch._foreach_addcdiv_(weights, steps, root, value=-1)


def filled_after(updates: int) -> float:
    return 1 - _SQUARES_DECAY**updates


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
