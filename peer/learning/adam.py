"""Adam as the paper writes it, with v a sum; or as its authors do, with moving averages."""

from torch import Tensor

from peer.settings import Settings

AVERAGE_DECAY = 0.999


def first_moment(m: Tensor, g: Tensor, settings: Settings) -> Tensor:
    return g.lerp(m, settings.momentum)


def second_moment(v: Tensor, g: Tensor, settings: Settings) -> Tensor:
    return v.addcmul(g, g) if settings.second_moment == "sum" else (g * g).lerp(v, AVERAGE_DECAY)


def root(v: Tensor, count: int, settings: Settings) -> Tensor:
    """√(v + δ), where v has taken in `count` gradients."""
    if settings.second_moment == "average" and count:
        v = v / (1 - AVERAGE_DECAY**count)
    return (v + settings.damping).sqrt()


def unbiased(m: Tensor, count: int, settings: Settings) -> Tensor:
    return m if settings.second_moment == "sum" else m / (1 - settings.momentum**count)
