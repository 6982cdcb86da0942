"""Runs a visit of an algorithm that is one short file."""

from functools import cached_property
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from peer.errors import UserError, suggest
from peer.learning.algorithm import LocalState, Site
from peer.learning.vectors import Vectors
from peer.learning.walking.luggage import Exact, LogQuantized
from peer.learning.walking.step import Step
from peer.protocol.events import Visit
from peer.settings import Settings
from peer.tasks.task import Batch

_OWN_UPDATES = "own_updates"


class Scripted:
    def __init__(self, module: ModuleType, model: nn.Module, settings: Settings) -> None:
        self._module, self._model, self._settings = module, model, settings
        if not callable(getattr(module, "update", None)):
            raise UserError(f"{module.__file__} has to define a function update(s).")
        travels, self._stays = _names(module, "TRAVELS"), _names(module, "STAYS")
        if both := set(travels) & set(self._stays):
            raise UserError(f"{module.__file__}: '{min(both)}' cannot both travel and stay.")
        if not isinstance(known := getattr(module, "OPTIONS", {}), dict):
            raise UserError(f"{module.__file__}: OPTIONS has to be a dict of names and defaults.")
        if unknown := sorted(settings.options.keys() - known.keys()):
            hint = suggest(unknown[0], known)
            raise UserError(f"{module.__file__} has no '{unknown[0]}' in its OPTIONS.{hint}")
        if settings.moment_bits and "v" not in travels:
            raise UserError(f"`moment_bits` needs a 'v' in the TRAVELS of {module.__file__}.")
        self._options = SimpleNamespace(**known | settings.options)
        weights = Vectors(model).weights
        self._initial_w = weights.read()
        self._luggage = {
            name: LogQuantized(weights, bits)
            if (bits := settings.moment_bits) and name == "v"
            else Exact(self._initial_w)
            for name in travels
        }
        self.travelling = {name: each.content for name, each in self._luggage.items()}

    @cached_property
    def _vectors(self) -> Vectors:
        return Vectors(self._model)

    def initial_state(self, site: Site) -> LocalState:
        vectors = {n: torch.zeros_like(self._initial_w, device=site.device) for n in self._stays}
        return {_OWN_UPDATES: torch.zeros((), dtype=torch.int64)} | vectors

    def train(
        self, site: Site, state: LocalState, visit: Visit, chance: np.random.Generator
    ) -> float:
        weights = self._vectors.weights
        w = weights.read()
        step = Step(
            w=w,
            initial_w=self._initial_w.to(w, copy=True),
            parts=weights.parts,
            updates=visit.copy.journey.stamp.updates,
            own_updates=int(state[_OWN_UPDATES]),
            peers=self._settings.peers or len(visit.copy.journey.visits),
            settings=self._settings,
            options=self._options,
            **{name: each.unpack().to(w) for name, each in self._luggage.items()},
            **{name: state[name].clone() for name in self._stays},
        )
        for loaded in site.load([site.random_positions(chance) for _ in range(visit.steps)]):
            step.updates += 1
            step.own_updates += 1
            self._update(step, site, loaded(site.batch_size))
        weights.write(step.w)
        state[_OWN_UPDATES] += visit.steps
        for name in self._stays:
            state[name].copy_(getattr(step, name))
        for name, each in self._luggage.items():
            each.pack(getattr(step, name).to(w.dtype), chance)
        return 0.0

    def _update(self, step: Step, site: Site, batch: Batch) -> None:
        """The loss and BatchNorm's statistics are those at w, wherever the gradients are taken."""
        losses: list[Tensor] = []
        rho, count = self._settings.rho, 0

        def gradient(at: Tensor | None = None) -> Tensor:
            nonlocal count
            count += 1
            marks = at is None and not losses
            loss, g = self._vectors.gradient(site, batch, step.w if at is None else at, rho, marks)
            losses.extend([loss] * marks)
            return g

        step.gradient = gradient
        if self._module.update(step) is not None:
            raise self._mistake("`update` has to change s.w, and return nothing")
        self._check(step)
        if not losses:
            self._vectors.weights.write(step.w)
            with torch.no_grad():
                losses.append(site.loss(batch))
        site.report(losses[0], count * (2 if rho else 1))

    def _check(self, step: Step) -> None:
        vectors = ("w", *self._luggage, *self._stays)
        if strays := vars(step).keys() - {*vectors, *Step.__annotations__}:
            raise self._mistake(f"s.{min(strays)} would be lost: name it in TRAVELS or STAYS")
        for name in vectors:
            vector = getattr(step, name)
            if not isinstance(vector, Tensor) or vector.shape != self._initial_w.shape:
                raise self._mistake(f"s.{name} has to stay a tensor like s.initial_w")

    def _mistake(self, cause: str) -> UserError:
        return UserError(f"{Path(str(self._module.__file__)).name}: {cause}")


def _names(module: ModuleType, key: str) -> tuple[str, ...]:
    names = getattr(module, key, ())
    names = tuple(names) if isinstance(names, list | tuple | set) else (names,)
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or name in Step.__annotations__:
            raise UserError(f"{module.__file__}: {name!r} in {key} cannot be a vector's name.")
    return tuple(sorted(set(names)))
