"""Triastcyn et al. (2022)."""

from peer.learning import adam
from peer.learning.walking.step import Step

TRAVELS = ("v",)


def update(s: Step) -> None:
    g = s.gradient()
    s.v = adam.second_moment(s.v, g, s.settings)
    s.w -= s.settings.learning_rate * g / adam.root(s.v, s.updates, s.settings)
