"""A walk algorithm of your own: Lion (Chen et al., 2023), with a momentum that stays on its peer.

rwpeer simulate --algorithm examples/lion.py --options blend=0.5
"""

STAYS = ("m",)
OPTIONS = {"blend": 0.9}


def update(s):
    g = s.gradient()
    s.w -= s.settings.learning_rate * g.lerp(s.m, s.options.blend).sign()
    s.m = g.lerp(s.m, s.settings.momentum)
