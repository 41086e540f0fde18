"""Making and saving figures and drawings of graphs, without pyplot's global state or any display."""

import io
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import networkx as nx

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PALETTE = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fb9a99", "#ffff99")
PLAIN = "#eeeeee"
ROW_INCHES = 0.55
FORMATS = (".svg", ".png", ".pdf")


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw late or never

    return Figure(figsize=(width, height), layout="constrained")


def literal(text: str) -> str:
    """Escape a label, so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def save_figure(figure: "Figure", path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format of {path}. End its name with one of {', '.join(FORMATS)}.")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)


def as_svg(figure: "Figure") -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg")
    return svg.getvalue()


def _layout(graph: nx.DiGraph) -> dict[Any, tuple[float, int]]:
    """Place each node one row below its lowest input, and as near to its inputs' columns as its row allows."""
    places: dict[Any, tuple[float, int]] = {}
    for row, nodes in enumerate(nx.topological_generations(graph)):
        ordered = sorted(nodes, key=lambda node: fmean([places[source][0] for source in graph.pred[node]] or [0]))
        places |= {node: (column - (len(nodes) - 1) / 2, -row) for column, node in enumerate(ordered)}
    return places


def draw_graphs(graphs: dict[str, nx.DiGraph], column_inches: float = 0.95) -> "Figure":
    """Draw graphs side by side, by title. Nodes may have a ``label`` and a ``color``, and edges a ``width``."""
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
        # A long edge curves, to pass the rows in between.
        bend = 0 if y0 - y1 == 1 else side * min(0.45, 1.6 / (y0 - y1) ** 0.6) * (1 if x0 == x1 else 0.4)
        arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "color": "#666666", "linewidth": width}
        ends = {"patchA": boxes[source], "patchB": boxes[target], "mutation_scale": 8}
        axes.annotate("", (x1, y1), (x0, y0), arrowprops=arrow | ends, zorder=1)
