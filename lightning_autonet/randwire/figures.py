"""Pictures of a RandWire's stages, and of its damage study."""

from typing import TYPE_CHECKING

import networkx as nx

from lightning_autonet.core.drawing import PALETTE, draw_graphs, new_figure
from lightning_autonet.randwire.damage import Damage, mean_by_degree
from lightning_autonet.randwire.network import RandWireNetwork, Stage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEGREE_MEANS = {"node": "successors of the node", "edge": "inputs of the edge's target"}


def draw_wiring(network: RandWireNetwork) -> "Figure":
    stages = {f"stage {number}": _stage(stage) for number, stage in enumerate(network.stages, start=1)}
    figure = draw_graphs(stages, column_inches=0.5)
    figure.supxlabel("Thicker edges have larger learned weights. Green nodes are sources, orange ones sinks.", size=9)
    return figure


def _stage(stage: Stage) -> nx.DiGraph:
    graph = nx.DiGraph()
    for node, inputs in enumerate(stage.inputs):
        graph.add_node(node, color=PALETTE[1 if not inputs else 2 if node in stage.sinks else 0])
        graph.add_edges_from([] if inputs else [("in", node)], width=0.5)
    for (source, target), weight in stage.edge_weights().items():  # a node's only input has no learned weight
        graph.add_edge(source, target, width=2.5 * weight if len(stage.inputs[target]) > 1 else 0.5)
    graph.add_edges_from(((sink, "out") for sink in stage.sinks), width=0.5)
    return graph


def plot_damage(removals: list[Damage]) -> "Figure":
    figure = new_figure(8, 3)
    for axes, (kind, means) in zip(figure.subplots(1, 2, sharey=True), mean_by_degree(removals).items(), strict=True):
        own = [removal for removal in removals if removal.kind == kind]
        axes.scatter([r.degree for r in own], [100 * r.accuracy_lost for r in own], color="#999999", s=12)
        axes.plot(list(means), [100 * lost for lost in means.values()], marker="D", label="mean")
        axes.set(
            title=f"one {kind} removed", xlabel=DEGREE_MEANS[kind], xticks=list(means), ylabel="accuracy lost (points)"
        )
        axes.legend(fontsize=8)
    return figure
