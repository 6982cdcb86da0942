"""Algorithm 1 of the paper."""

from peer.learning.walking.step import Step


def update(s: Step) -> None:
    s.w -= s.settings.learning_rate * s.gradient()
