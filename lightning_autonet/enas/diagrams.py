"""Pictures of architectures, most of them as a few directed graphs."""

from fractions import Fraction
from typing import TYPE_CHECKING

import networkx as nx

from lightning_autonet.core.drawing import PALETTE, draw_graphs, new_figure
from lightning_autonet.enas.decisions import Choices
from lightning_autonet.enas.spaces import (
    MacroSpace,
    MicroSpace,
    PretrainedSpace,
    RecurrentSpace,
    SearchSpace,
    macro,
    micro,
    recurrent,
)
from lightning_autonet.enas.spaces.pretrained import SKIP

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_choices(space: SearchSpace, choices: Choices) -> "Figure":
    if isinstance(space, MicroSpace):
        return draw_graphs({f"{name} cell": _micro_cell(space.cell(choices, name)) for name in micro.CELLS})
    if isinstance(space, MacroSpace):
        return draw_graphs({"layers and skip connections": _macro_chain(space.chain(choices))}, column_inches=2.5)
    if isinstance(space, RecurrentSpace):
        return draw_graphs({"recurrent cell": _recurrent_cell(space.cell(choices))})
    if isinstance(space, PretrainedSpace):
        return _kept_widths(space.backbone, choices)
    listing = nx.DiGraph()
    nx.add_path(listing, [f"{name}: {value}" for name, value in choices.items()])
    return draw_graphs({type(space).__name__: listing}, column_inches=2.5)


def _kept_widths(backbone: str, choices: Choices) -> "Figure":
    parts = {name: str(option) for name, option in choices.items() if name != "image_size"}
    figure = new_figure(max(6, 0.5 * len(parts)), 3)
    axes, side = figure.subplots(), choices["image_size"]
    axes.bar(list(parts), 1, color="#eeeeee")
    shares = [0 if option == SKIP else float(Fraction(option)) for option in parts.values()]
    axes.bar_label(axes.bar(list(parts), shares, color=PALETTE[0]), list(parts.values()), fontsize=8)
    axes.set(title=f"{backbone} at {side} × {side} pixels", ylabel="share of channels kept", ylim=(0, 1.12))
    axes.tick_params("x", labelrotation=90)
    return figure


def _micro_cell(cell: micro.Cell) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_nodes_from([(0, {"label": "cell k − 2"}), (1, {"label": "cell k − 1"})])
    for node, branches in enumerate(cell, start=2):
        for side, (source, name) in enumerate(branches):
            graph.add_node((node, side), label=name, color=PALETTE[micro.OPERATIONS.index(name)])
            nx.add_path(graph, [source, (node, side), node])
        graph.nodes[node]["label"] = "+"
    graph.add_edges_from((node, "concatenate") for node in micro.loose_ends(cell))
    return graph


def _macro_chain(chain: list[macro.Layer]) -> nx.DiGraph:
    graph = nx.DiGraph()
    graph.add_node(0, label="stem")
    for node, (name, skips) in enumerate(chain, start=1):
        graph.add_node(node, label=name, color=PALETTE[macro.OPERATIONS.index(name)])
        graph.add_edge(node - 1, node)
        graph.add_edges_from(((skip, node) for skip in skips), width=0.5)
    graph.add_edge(len(chain), "classifier")
    return graph


def _recurrent_cell(cell: recurrent.Cell) -> nx.DiGraph:
    graph = nx.DiGraph([("x[t]", 0), ("h[t − 1]", 0)])
    for node, (source, name) in enumerate(cell):
        graph.add_node(node, label=f"{node}: {name}", color=PALETTE[list(recurrent.ACTIVATIONS).index(name)])
        graph.add_edges_from([(source, node)] if node else [])
    graph.add_edges_from((leaf, "mean: h[t]") for leaf in recurrent.leaves(cell))
    return graph
