"""The base update of Algorithm 3: v += g²; w −= η g/√(v + δ). v stays with its peer."""

import torch
from torch import Tensor

from peer.settings import Settings

LocalState = dict[str, Tensor]
_AVERAGE_DECAY = 0.999  # Adam's


def initial_state(weights: list[Tensor]) -> LocalState:
    return {"updates": torch.zeros((), dtype=torch.int64)} | {
        f"v{index}": torch.zeros_like(
            weight, dtype=torch.promote_types(weight.dtype, torch.float32)
        )
        for index, weight in enumerate(weights)
    }


@torch.no_grad()
def update(weights: list[Tensor], g: list[Tensor], state: LocalState, settings: Settings) -> None:
    updates, *v = state.values()
    updates += 1
    if settings.second_moment == "sum":
        torch._foreach_addcmul_(v, g, g)
        root = torch._foreach_add(v, settings.damping)
    else:
        torch._foreach_mul_(v, _AVERAGE_DECAY)
        torch._foreach_addcmul_(v, g, g, value=1 - _AVERAGE_DECAY)
        root = torch._foreach_div(v, 1 - _AVERAGE_DECAY ** int(updates))
        torch._foreach_add_(root, settings.damping)
    torch._foreach_sqrt_(root)
    torch._foreach_addcdiv_(weights, g, root, value=-settings.learning_rate)
