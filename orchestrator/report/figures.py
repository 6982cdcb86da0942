"""Draws the curves of a comparison, and its graphs with their visits."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from orchestrator.plot import draw_graph
from orchestrator.report.curves import AXES, curves_of
from orchestrator.report.series import Series
from orchestrator.report.tables import PERCENTAGES, keys_of_tests, title_of
from orchestrator.topology import build_graph
from peer.protocol.graph import Graph
from peer.settings import Settings

Style = dict[str, Any]
STYLE: dict[Any, Any] = {"text.parse_math": False, "font.size": 9, "pdf.fonttype": 42}
_WIDTH_INCHES, _LEGEND_CHARS = 13, 190
_LOGARITHMIC = ("models_sent", "bytes_sent", "seconds")
_GRAPHS_IN_A_ROW, _MAX_GRAPHS = 4, 8


def styles(labels: Sequence[str]) -> dict[str, Style]:
    """So that a method looks the same in every figure."""
    looks = itertools.product(("-", "--", ":", "-."), map(colormaps["tab10"], range(10)))
    return {
        label: {"linestyle": dashes, "color": colour}
        for label, (dashes, colour) in zip(dict.fromkeys(labels), itertools.cycle(looks))
    }


def curves_figure(lines: Mapping[str, Series], looks: Mapping[str, Style]) -> Figure:
    tests = sorted(keys_of_tests([*lines.values()]), key="test_loss".__ne__)
    wanted = ["train_loss", *tests[:1], "train_accuracy", *tests[1:]]
    curves = {label: curves_of(series, wanted) for label, series in lines.items()}
    keys = [
        key for key in wanted if key == wanted[0] or any(key in each for each in curves.values())
    ]
    across = max(1, _LEGEND_CHARS // (max(map(len, lines)) + 10))
    height_inches = 2.5 * len(keys) + 0.2 * math.ceil(len(lines) / across) + 0.3
    figure = Figure(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")
    rows = figure.subplots(len(keys), len(AXES), sharex="col", sharey="row", squeeze=False)
    for label, by_key in curves.items():
        for key, curve in by_key.items():
            y = curve.y * (100 if key in PERCENTAGES else 1)
            for axes, x in zip(rows[keys.index(key)], curve.x.values(), strict=True):
                _plot(axes, x[x > 0], y[:, x > 0], looks[label])
    for key, row in zip(keys, rows, strict=True):
        row[0].set_ylabel(title_of(key))
        low, high = row[0].dataLim.intervaly
        if key.endswith("loss") and 0 < 10 * low < high:
            row[0].set_yscale("log")
            _plain_ticks(row[0].yaxis, ticker.StrMethodFormatter("{x:g}"), high / low)
    for axes, (axis, name) in zip(rows[-1], AXES.items(), strict=True):
        axes.set_xlabel(name)
        low, high = rows[0][list(AXES).index(axis)].dataLim.intervalx
        numbers = ticker.EngFormatter("B") if axis == "bytes_sent" else ticker.EngFormatter(sep="")
        if axis in _LOGARITHMIC and 0 < 100 * low < high:
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
        axes.xaxis.set_major_formatter("{x:g}" if axis == "seconds" else numbers)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    for axes in rows.flat:
        axes.grid(alpha=0.3)
    handles = [Line2D([], [], **looks[label]) for label in lines]
    figure.legend(handles, list(lines), loc="outside upper center", ncols=across, frameon=False)
    return figure


def _plot(axes: Axes, x: np.ndarray, y: np.ndarray, look: Style) -> None:
    axes.plot(x, y.mean(0), marker="o" if len(x) == 1 else "", linewidth=1.3, **look)
    if len(y) > 1:
        axes.fill_between(x, y.min(0), y.max(0), color=look["color"], alpha=0.18, linewidth=0)


def _plain_ticks(axis: Any, numbers: ticker.Formatter, span: float) -> None:
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 1000 else (1,)))
    axis.set_major_formatter(numbers)
    axis.set_minor_locator(ticker.NullLocator())


def visits_figure(lines: Mapping[str, Series]) -> Figure | None:
    """Of each walk's first seed. Methods that took the same walk share a picture."""
    walks: dict[str, tuple[list[str], dict[str, Any]]] = {}
    for label, series in lines.items():
        if "rounds" not in (result := series.runs[0].result):
            walks.setdefault(f"{series.graph}{result['visits']}", ([], result))[0].append(label)
    if not (shown := list(walks.values())[:_MAX_GRAPHS]):
        return None
    down = math.ceil(len(shown) / _GRAPHS_IN_A_ROW)
    across = min(len(shown), _GRAPHS_IN_A_ROW)
    figure = Figure(figsize=(_WIDTH_INCHES * across / _GRAPHS_IN_A_ROW, 3.5 * down))
    figure.set_layout_engine("constrained")
    for place, (labels, result) in enumerate(shown, 1):
        axes, visits = figure.add_subplot(down, across, place), list(result["visits"].values())
        shades = ScalarMappable(Normalize(0, max(visits)), "Wistia")
        kind = PurePath(result["settings"]["topology"]).name
        draw_graph(axes, _graph_of(result), kind, 0.75, node_color=shades.to_rgba(np.array(visits)))
        others = f", and {len(labels) - 1} more" * (len(labels) > 1)
        axes.set_title(textwrap.fill(labels[0] + others, 44), fontsize=8)
        ticks = ticker.MaxNLocator(5, integer=True)
        figure.colorbar(shades, ax=axes, label="Visits", shrink=0.6, ticks=ticks)
    return figure


def _graph_of(result: dict[str, Any]) -> Graph:
    names, settings = tuple(result["visits"]), result["settings"]
    if "edges" not in result:
        return build_graph(Settings(**{key: settings[key] for key in ("topology", "seed")}), names)
    number, joined = {name: n for n, name in enumerate(names)}, [set[int]() for _ in names]
    for ends in result["edges"]:
        for one, other in itertools.permutations((number[e] for e in ends if e in number), 2):
            joined[one].add(other)
    return Graph(names, tuple(map(frozenset, joined)), None)
