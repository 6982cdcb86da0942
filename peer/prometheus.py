"""A peer's status as Prometheus metrics. docs/watching.md lists them."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from peer.addresses import host_and_port
from peer.history import History
from peer.protocol.status import State, Status

_ANSWER_S = 10


class _Figures(Collector):
    def __init__(self, status: Callable[[], Status], history: History) -> None:
        self._status, self._history, self._loop = status, history, asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        async def read() -> list[Metric]:  # the protocol's state belongs to the event loop
            return list(_metrics(self._status(), self._history))

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(_ANSWER_S)


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"rwpeer_{name}", about, float(value))


def _gauges(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"rwpeer_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family


def _metrics(status: Status, history: History) -> Iterator[Metric]:
    me = status["peer"]
    states = {state: state == status["state"] for state in get_args(State)}
    yield _gauges("state", "1 for the state that this peer sees.", "state", states)
    yield _gauge("run", "The run's number.", status["run"])
    yield _gauge("updates", "In the newest model within reach.", status["updates"])
    yield _gauge("planned_updates", "The run's length.", status["total_updates"])
    members = dict.fromkeys(status["up"], 1) | dict.fromkeys(status["down"], 0)
    yield _gauges("member_up", "1 for a member within reach.", "member", members)
    yield _gauge("holding", "1 while the model is at this peer.", status["holder"] == me)
    yield _gauge("training", "1 during a visit.", status["training"])
    yield _gauge("trouble", "1 while status names a trouble here.", me in status["troubles"])
    counters = {
        "visits": status["visits"].get(me, 0),
        "hops": status["hops"],
        "sent_bytes": status["bytes_sent"],
        "reroutes": status["reroutes"],
        "takeovers": status["takeovers"],
    }
    for name, count in counters.items():
        yield CounterMetricFamily(f"rwpeer_{name}", "In this peer's copy of the model.", count)
    if (loss := history.latest.get("visit", {}).get("train_loss")) is not None:
        yield _gauge("train_loss", "The mean over this peer's last visit.", loss)
    tested = {
        name: mean for name, mean in status["metrics"]["overall"].items() if name != "samples"
    }
    yield _gauges("test", "The final model's means over all hosts' tests.", "metric", tested)


def serve_metrics(address: str, status: Callable[[], Status], history: History) -> None:
    registry = CollectorRegistry()
    registry.register(_Figures(status, history))
    ProcessCollector(registry=registry)
    host, port = host_and_port(address)
    start_http_server(port, host, registry)
