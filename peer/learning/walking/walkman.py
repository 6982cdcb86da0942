"""Mao et al. (2020), with one gradient step in place of each peer's proximal problem."""

from peer.learning.walking.step import Step

STAYS = ("y", "z")


def update(s: Step) -> None:
    beta = 1 / s.settings.learning_rate
    old_y = s.initial_w if s.own_updates == 1 else s.y
    y = s.w + (s.z - s.gradient(old_y)) / beta
    z = s.z + beta * (s.w - y)
    s.w += ((y - z / beta) - (old_y - s.z / beta)) / s.peers
    s.y, s.z = y, z
