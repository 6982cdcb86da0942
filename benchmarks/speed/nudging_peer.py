"""`rwpeer serve` with a visit that only adds noise, so that all the time goes into hops."""

import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from peer.catalog import TUNED
from peer.learning.algorithm import LocalState, Site, trainable
from peer.protocol.events import Visit
from peer.serve import serve
from peer.settings import Settings

PAUSE_FILE = "pause"  # while the peer's folder has one, a visit takes a second
_NOISE_VALUES = 2**16


class Nudge:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._model = model
        self.travelling: dict[str, torch.Tensor] = {}
        self._noise = 1e-3 * torch.randn(_NOISE_VALUES)
        self._is_needed = settings.codec != "none"

    def initial_state(self, site: Site) -> LocalState:
        return {"updates": torch.zeros((), dtype=torch.int64)}

    @torch.no_grad()
    def train(
        self, site: Site, state: LocalState, visit: Visit, chance: np.random.Generator
    ) -> float:
        for weight in trainable(self._model) if self._is_needed else []:
            values = weight.as_strided([weight.numel()], [1])
            for part in torch.split(values, _NOISE_VALUES):
                part.add_(self._noise[: len(part)])
        if Path(sys.argv[1], PAUSE_FILE).exists():
            time.sleep(1)
        site.report(torch.zeros(()), 0)
        return 0.0


if __name__ == "__main__":
    with patch.dict("peer.learning.trainer._ALGORITHMS", {TUNED: Nudge}):
        serve(Path(sys.argv[1]))
