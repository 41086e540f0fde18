"""Pictures of architectures. Each becomes a few directed graphs, which one routine lays out and draws."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

import networkx as nx

from lightning_autonet.core.module import AutonetModule
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.enas.spaces import MacroSpace, MicroSpace, RecurrentSpace, macro, micro, recurrent
from lightning_autonet.randwire.module import RandWire
from lightning_autonet.randwire.network import Stage
from lightning_autonet.report.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PALETTE = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fb9a99", "#ffff99")
PLAIN = "#eeeeee"
ROW_INCHES = 0.55


def draw_module(module: AutonetModule) -> "Figure | None":
    """None for a module that has no wiring to show."""
    if isinstance(module, RandWire):
        stages = {f"stage {number}": _stage(stage) for number, stage in enumerate(module.network.stages, start=1)}
        figure = _draw(stages, column_inches=0.5)
        figure.supxlabel(
            "Thicker edges have larger learned weights. Green nodes are sources, orange ones sinks.", size=9
        )
        return figure
    if isinstance(module, ENASSearch):
        return draw_architecture(module.architecture_of(module.likeliest()))
    return draw_architecture(module.architecture) if isinstance(module, ENASRetrain) else None


def draw_architecture(architecture: Architecture) -> "Figure":
    space, choices = architecture.space, architecture.choices
    if isinstance(space, MicroSpace):
        return _draw({f"{name} cell": _micro_cell(space.cell(choices, name)) for name in micro.CELLS})
    if isinstance(space, MacroSpace):
        return _draw({"layers and skip connections": _macro_chain(space.chain(choices))}, column_inches=2.5)
    if isinstance(space, RecurrentSpace):
        return _draw({"recurrent cell": _recurrent_cell(space.cell(choices))})
    listing = nx.DiGraph()
    nx.add_path(listing, [f"{name}: {value}" for name, value in choices.items()])
    return _draw({type(space).__name__: listing}, column_inches=2.5)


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


def _stage(stage: Stage) -> nx.DiGraph:
    graph = nx.DiGraph()
    for node, inputs in enumerate(stage.inputs):
        graph.add_node(node, color=PALETTE[1 if not inputs else 2 if node in stage.sinks else 0])
        graph.add_edges_from([] if inputs else [("in", node)], width=0.5)
    graph.add_edges_from((*edge, {"width": 2.5 * weight}) for edge, weight in stage.edge_weights().items())
    graph.add_edges_from(((sink, "out") for sink in stage.sinks), width=0.5)
    return graph


def _layout(graph: nx.DiGraph) -> dict[Any, tuple[float, int]]:
    """Each node one row below its lowest input, and as near to its inputs' columns as its row allows."""
    places: dict[Any, tuple[float, int]] = {}
    for row, nodes in enumerate(nx.topological_generations(graph)):
        ordered = sorted(nodes, key=lambda node: fmean([places[source][0] for source in graph.pred[node]] or [0]))
        places |= {node: (column - (len(nodes) - 1) / 2, -row) for column, node in enumerate(ordered)}
    return places


def _draw(graphs: dict[str, nx.DiGraph], column_inches: float = 0.95) -> "Figure":
    layouts = [_layout(graph) for graph in graphs.values()]
    widths = [2 * max(x for x, _ in places.values()) + 2 for places in layouts]
    rows = max(1 - y for places in layouts for _, y in places.values())
    figure = new_figure(column_inches * sum(widths), ROW_INCHES * rows + 0.6)
    panels = figure.subplots(1, len(graphs), squeeze=False, width_ratios=widths)[0]
    for axes, (title, graph), places, width in zip(panels, graphs.items(), layouts, widths, strict=True):
        axes.set(title=literal(title), xlim=(-width / 2, width / 2), ylim=(0.5 - rows, 0.5))
        axes.set_axis_off()
        _draw_graph(axes, graph, places)
    return figure


def _draw_graph(axes: "Axes", graph: nx.DiGraph, places: dict[Any, tuple[float, int]]) -> None:
    boxes = {}
    for node, look in graph.nodes.items():
        box = {"boxstyle": "round,pad=0.35", "facecolor": look.get("color", PLAIN), "edgecolor": "#555555"}
        label = literal(str(look.get("label", node)))
        boxes[node] = axes.text(*places[node], label, ha="center", va="center", size=8, bbox=box).get_bbox_patch()
    for number, (source, target, width) in enumerate(graph.edges(data="width", default=1.0)):
        (x0, y0), (x1, y1) = places[source], places[target]
        side = (-1) ** number if x0 + x1 == 0 else 1 if x0 + x1 < 0 else -1
        bend = (
            0 if y0 - y1 == 1 else side * min(0.45, 1.6 / (y0 - y1) ** 0.6) * (1 if x0 == x1 else 0.4)
        )  # round the rows between
        arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "color": "#666666", "linewidth": width}
        ends = {"patchA": boxes[source], "patchB": boxes[target], "mutation_scale": 8}
        axes.annotate("", (x1, y1), (x0, y0), arrowprops=arrow | ends, zorder=1)
