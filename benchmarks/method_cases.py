"""The runs behind docs/method.md. Each is `rwpeer simulate` on a ring of 20, at the defaults."""

from pathlib import Path
from typing import Any, NamedTuple

from peer.catalog import PAPERS

_TUNED = "peer.learning.tuned"
_SKEWED = "dirichlet:0.1"


class Case(NamedTuple):
    table: str
    name: str
    settings: dict[str, Any]
    seeds: int = 3
    # The product has no switch for its parts, so an ablation replaces them by name.
    patches: tuple[tuple[str, Any], ...] = ()


def _task(name: str) -> str:
    return str(Path(__file__).parent / "tasks" / f"{name}.py")


def _cifar10(name: str, seeds: int = 3, **settings: Any) -> Case:
    return Case("cifar10", name, {"task": "cifar10"} | settings, seeds)


def _ablation(name: str, *patches: tuple[str, Any], **settings: Any) -> Case:
    table = "ablation-skewed" if "partition" in settings else "ablation"
    small = {"task": _task("resnet8"), "batch_size": 64, "updates": 2000}
    return Case(table, name, small | settings, 2, patches)


def _beside_the_papers(table: str, name: str, seeds: int, **settings: Any) -> list[Case]:
    return [
        Case(table, name, settings, seeds),
        Case(table, f"{name}, {PAPERS}", settings | {"algorithm": PAPERS}, seeds),
    ]


_SHORT = {"batch_size": 32, "updates": 600}
_NO_PACE = (f"{_TUNED}.algorithm._relative_norm", lambda norm, usual: norm.new_ones(()))

CASES = [
    _cifar10("4,000 updates"),
    _cifar10("600 updates", updates=600),
    _cifar10("no codec", codec="none"),
    _cifar10("Dirichlet 0.1", partition=_SKEWED),
    _cifar10("Dirichlet 0.5", partition="dirichlet:0.5"),
    _cifar10("Dirichlet 0.1, expander", topology="expander", partition=_SKEWED),
    _cifar10(PAPERS, algorithm=PAPERS),
    _cifar10("20,000 updates", 2, updates=20_000),
    _cifar10("20,000 updates, no SAM", 1, updates=20_000, rho=0),
    _cifar10("600 updates, float32", updates=600, precision="float32"),
    _ablation("defaults"),
    _ablation("no orthogonalization", (f"{_TUNED}.base_update._NEWTON_SCHULZ_STEPS", 0)),
    _ablation("no momentum", (f"{_TUNED}.base_update._MOMENTUM", 0.0)),
    _ablation("no schedule", (f"{_TUNED}.algorithm.schedule", lambda done, updates: 0.5)),
    _ablation("no pace", _NO_PACE),
    _ablation("no SAM", rho=0),
    _ablation("ascent on the whole batch", (f"{_TUNED}.algorithm._ASCENT_SHARE", 1)),
    _ablation("K = 5", local_steps=5),
    _ablation("K = 50", local_steps=50),
    _ablation("no codec", codec="none"),
    _ablation("coarseness 0.75", coarseness=0.75),
    _ablation("coarseness 3", coarseness=3),
    _ablation("markov walk", walk="markov"),
    _ablation("markov walk, no codec", walk="markov", codec="none"),
    _ablation("self-repellent walk", walk="self-repellent"),
    _ablation(PAPERS, algorithm=PAPERS),
    _ablation("defaults", partition=_SKEWED),
    *(
        _ablation(name, (f"{_TUNED}.{target}", replacement), partition=_SKEWED)
        for name, target, replacement in (
            ("no label offsets", "skew._UNDERSHOOT", 10),
            ("no distillation", "skew._DISTILLATION_WEIGHT", 0),
            (
                "no BatchNorm rewriting",
                "batch_norms.BatchNorms.adopt_local_statistics",
                lambda self: None,
            ),
            ("none of the three", "skew.is_skewed", lambda *_: False),
        )
    ),
    _ablation("no pace", _NO_PACE, partition=_SKEWED),
    _ablation("K = 50", local_steps=50, partition=_SKEWED),
    _ablation("visits of equal length", shares=",".join("1" * 20), partition=_SKEWED),
    _ablation("markov walk", walk="markov", partition=_SKEWED),
    _ablation("self-repellent walk", walk="self-repellent", partition=_SKEWED),
    _ablation(PAPERS, algorithm=PAPERS, partition=_SKEWED),
    *_beside_the_papers("held-out", "CIFAR-100", 1, task="cifar100", updates=2000),
    *_beside_the_papers("held-out", "50 peers", 1, task="cifar10", peers=50, updates=2000),
    *_beside_the_papers("held-out", "Fashion-MNIST", 3, task="fashion-mnist"),
    *_beside_the_papers("held-out", "rare classes", 3, task=_task("rare_classes"), updates=1000),
    *_beside_the_papers("held-out", "regression", 3, task=_task("regression"), **_SHORT),
    *_beside_the_papers("held-out", "LSTM", 3, task=_task("lstm"), **_SHORT),
    *_beside_the_papers("held-out", "transformer", 3, task=_task("transformer"), **_SHORT),
]
