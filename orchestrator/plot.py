"""A picture of a graph beside its transition matrix."""

from pathlib import Path

import networkx as nx

from orchestrator.topology import transition_matrix
from peer.errors import UserError
from peer.protocol.graph import Graph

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


def plot_graph(graph: Graph, kind: str, second_eigenvalue: float, path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"Cannot draw into {path}: use one of {', '.join(_SUFFIXES)}.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--plot needs matplotlib: in the checkout, pip install '.[plot]'") from None
    shape = nx.from_dict_of_lists(
        dict(enumerate(graph.successors)), nx.DiGraph if graph.directed else nx.Graph
    )
    labelled = len(graph) <= _MAX_LABELLED
    labels = [name.removeprefix("peer-") for name in graph.names]
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    figure.suptitle(f"{kind}, {len(graph)} peers: λ = {second_eigenvalue:.4f}", parse_math=False)
    left, right = figure.subplots(1, 2)
    nx.draw_networkx(
        shape,
        positions(graph, kind),
        ax=left,
        arrows=graph.directed and labelled,
        labels=dict(enumerate(labels)),
        with_labels=labelled,
        node_size=340 if labelled else 3000 / len(graph),
        node_color="#a9cdeb",
        edge_color="#7a7a7a",
        width=1 if labelled else 0.3,
        font_size=9,
    )
    left.set(aspect="equal")
    left.set_axis_off()
    image = right.imshow(transition_matrix(graph), cmap="Blues", vmin=0)
    right.set(xlabel="to", ylabel="from")
    if labelled:
        right.set_xticks(
            range(len(graph)), labels, fontsize=7, rotation=90 * (max(map(len, labels)) > 2)
        )
        right.set_yticks(range(len(graph)), labels, fontsize=7)
    figure.colorbar(image, label="probability of the hop", shrink=0.85)
    figure.savefig(path, dpi=120)
