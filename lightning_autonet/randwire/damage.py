"""The paper's damage study: what a trained network loses with each node or edge."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from lightning_autonet.core.cost import evaluating
from lightning_autonet.randwire.graphs import Graph
from lightning_autonet.randwire.network import OUTPUT, Edge, RandWireNetwork, Stage


@dataclass(frozen=True)
class Damage:
    stage: int
    kind: str  # "node" or "edge"
    source: int
    target: int | None  # None for a node
    degree: int  # a node's successors, or the inputs of an edge's target
    accuracy_lost: float = 0.0


def measure_damage(network: RandWireNetwork, batches: Iterable[Sequence[Tensor]]) -> tuple[float, list[Damage]]:
    """The intact accuracy over ``(images, labels)`` batches, and what each removal loses, with no retraining."""
    stages, device = network.stages, network.normalize.mean.device
    removals = [_removals(index, stage) for index, stage in enumerate(stages)]
    correct, seen = torch.zeros(1 + sum(map(len, removals)), dtype=torch.long, device=device), 0
    with evaluating(network):
        for images, labels, *_ in batches:
            x, guesses = network.body.stem(network.normalize(images.to(device))), []
            for index, stage in enumerate(stages):
                intact_output, of_nodes = _with_node_outputs(stage, x)
                for cut in removals[index].values():
                    damaged = stage(x, cut, known={node: of_nodes[node] for node in _untouched(stage.graph, cut)})
                    for later in stages[index + 1 :]:
                        damaged = later(damaged)
                    guesses.append(network.head(damaged).argmax(1))
                x = intact_output
            correct += (torch.stack([network.head(x).argmax(1), *guesses]) == labels.to(device)).sum(1)
            seen += len(labels)
    intact, *counts = correct.tolist()
    lost = [(intact - count) / seen for count in counts]
    return intact / seen, [replace(row, accuracy_lost=loss) for row, loss in zip(chain(*removals), lost, strict=True)]


def _removals(index: int, stage: Stage) -> dict[Damage, set[Edge]]:
    """Each node and edge, with the edges that its removal cuts."""
    removals = {}
    for node in range(stage.graph.nodes):
        outgoing = {edge for edge in stage.graph.edges if edge[0] == node}
        removals[Damage(index, "node", node, None, len(outgoing))] = outgoing | {(node, OUTPUT)}
    return removals | {Damage(index, "edge", u, v, len(stage.inputs[v])): {(u, v)} for u, v in stage.graph.edges}


def _with_node_outputs(stage: Stage, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for node in stage.nodes:
            hook = node.get_submodule("transform").register_forward_hook(lambda _, __, output: outputs.append(output))
            hooks.enter_context(hook)
        return stage(x), outputs


def _untouched(graph: Graph, cut: set[Edge]) -> set[int]:
    """The nodes that no cut edge leads to."""
    touched = {target for _, target in cut}
    for source, target in graph.edges:  # sorted, so a node is reached before it is left
        if source in touched:
            touched.add(target)
    return set(range(graph.nodes)) - touched


def mean_by_degree(removals: Sequence[Damage]) -> dict[str, dict[int, float]]:
    """For nodes and for edges, the mean accuracy lost at each degree."""
    lost: dict[str, dict[int, list[float]]] = {"node": {}, "edge": {}}
    for removal in sorted(removals, key=lambda removal: removal.degree):
        lost[removal.kind].setdefault(removal.degree, []).append(removal.accuracy_lost)
    return {kind: {degree: fmean(values) for degree, values in by_degree.items()} for kind, by_degree in lost.items()}
