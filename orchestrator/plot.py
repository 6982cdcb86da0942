"""A picture of a graph beside its transition matrix."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import networkx as nx

from orchestrator.topology import transition_matrix
from peer.errors import UserError, needing_extra
from peer.protocol.graph import Graph

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELLED = 40
_SUFFIXES = (".png", ".svg", ".pdf")


def positions(graph: Graph, kind: str) -> dict[int, list[float]]:
    """Of the members, from −1 to 1."""
    shape = nx.from_dict_of_lists({peer: graph.neighbours[peer] for peer in sorted(graph.members)})
    on_circle = kind in ("ring", "exponential", "chord", "complete") or not 3 < len(shape) <= 300
    places = nx.circular_layout(shape) if on_circle else nx.kamada_kawai_layout(shape)
    return {
        peer: [round(float(axis), 4) for axis in places[peer]] for peer in sorted(graph.members)
    }


def draw_graph(axes: Axes, graph: Graph, kind: str, scale: float = 1, **style: Any) -> None:
    shape = nx.from_dict_of_lists(
        dict(enumerate(graph.successors)), nx.DiGraph if graph.directed else nx.Graph
    )
    labelled = len(graph) <= _MAX_LABELLED
    nx.draw_networkx(
        shape,
        positions(graph, kind),
        ax=axes,
        arrows=graph.directed and labelled,
        labels=dict(enumerate(_labels(graph))),
        with_labels=labelled,
        node_size=scale**2 * (340 if labelled else 3000 / len(graph)),
        edge_color="#7a7a7a",
        width=scale * (1 if labelled else 0.3),
        font_size=9 * scale,
        **style,
    )
    axes.set(aspect="equal")
    axes.set_axis_off()


def _labels(graph: Graph) -> list[str]:
    return [name.removeprefix("peer-") for name in graph.names]


def plot_graph(graph: Graph, kind: str, second_eigenvalue: float, path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"Cannot draw into {path}: use one of {', '.join(_SUFFIXES)}.")
    with needing_extra("plot", "--plot"):
        from matplotlib.figure import Figure
    labelled, labels = len(graph) <= _MAX_LABELLED, _labels(graph)
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    figure.suptitle(f"{kind}, {len(graph)} peers: λ = {second_eigenvalue:.4f}", parse_math=False)
    left, right = figure.subplots(1, 2)
    draw_graph(left, graph, kind, node_color="#a9cdeb")
    image = right.imshow(transition_matrix(graph), cmap="Blues", vmin=0)
    right.set(xlabel="to", ylabel="from")
    if labelled:
        right.set_xticks(
            range(len(graph)), labels, fontsize=7, rotation=90 * (max(map(len, labels)) > 2)
        )
        right.set_yticks(range(len(graph)), labels, fontsize=7)
    figure.colorbar(image, label="probability of the hop", shrink=0.85)
    figure.savefig(path, dpi=120)
