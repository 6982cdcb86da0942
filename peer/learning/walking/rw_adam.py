"""Algorithm 2 of the paper (Sun et al., 2022)."""

from peer.learning import adam
from peer.learning.walking.step import Step

TRAVELS = ("m", "v")


def update(s: Step) -> None:
    g, settings = s.gradient(), s.settings
    s.m, s.v = adam.first_moment(s.m, g, settings), adam.second_moment(s.v, g, settings)
    direction = adam.unbiased(s.m, s.updates, settings) / adam.root(s.v, s.updates, settings)
    s.w -= settings.learning_rate * direction
