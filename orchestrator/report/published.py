"""Table 2 of the paper on Localized SAM: test accuracy in %, of ResNet-20 on CIFAR-10."""

from orchestrator.report.series import Series

_GRAPHS = (
    *(f"{kind} of {peers}" for kind in ("ring", "expander") for peers in (10, 20, 50)),
    *("exponential of 20", "chord of 20"),
)
_ROWS = {
    "rw-sgd": (82.3, 81.7, 81.4, 83.2, 82.5, 81.9, 82.8, 82.7),
    "rw-adam": (85.2, 85.0, 84.6, 88.8, 88.1, 87.4, 88.3, 88.0),
    "walkman": (81.6, 78.2, 78.9, 85.7, 85.3, 84.8, 85.6, 85.7),
    "rw-adam-no-momentum": (85.1, 84.8, 85.2, 88.2, 87.7, 87.2, 88.1, 88.0),
    "gossip": (85.6, 85.3, 84.9, 88.5, 88.2, 87.8, 88.5, 88.4),
    "fedavg": (85.4, 85.5, 85.0, 88.3, 88.6, 87.6, 88.5, 88.3),
    "localized-sam": (85.8, 86.0, 85.4, 89.0, 88.6, 88.0, 88.7, 88.5),
}


def in_table_2(series: Series) -> float | None:
    """For that algorithm and graph, whatever the ResNet's depth and the run's length."""
    traits = series.traits
    is_the_papers = (traits["task"], traits["partition"]) == ("cifar10", "uniform")
    is_the_papers &= series.is_default("local_steps") and series.is_default("rho")
    if not is_the_papers or traits["algorithm"] not in _ROWS or series.graph not in _GRAPHS:
        return None
    return _ROWS[traits["algorithm"]][_GRAPHS.index(series.graph)]
