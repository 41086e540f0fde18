"""The paper's damage study: what a trained network loses with each node or edge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from lightning_autonet.core.cost import evaluating
from lightning_autonet.randwire.network import OUTPUT, Edge, RandWireNetwork


@dataclass(frozen=True)
class Damage:
    stage: int
    kind: str  # "node" or "edge"
    source: int
    target: int | None  # None for a node
    degree: int  # a node's successors, or the inputs of an edge's target
    accuracy_lost: float


def measure_damage(network: RandWireNetwork, batches: Iterable[Sequence[Tensor]]) -> tuple[float, list[Damage]]:
    """The intact accuracy over ``(images, labels)`` batches, and what each removal loses, with no retraining."""
    stages = network.stages
    removals: list[tuple[int, str, int, int | None, int, set[Edge]]] = []
    for index, stage in enumerate(stages):
        for node in range(stage.graph.nodes):
            outgoing = {edge for edge in stage.graph.edges if edge[0] == node}
            removals.append((index, "node", node, None, len(outgoing), outgoing | {(node, OUTPUT)}))
        removals += [(index, "edge", u, v, len(stage.inputs[v]), {(u, v)}) for u, v in stage.graph.edges]

    device = network.normalize.mean.device
    correct, seen = torch.zeros(1 + len(removals), dtype=torch.long, device=device), 0
    with evaluating(network):
        for images, labels, *_ in batches:
            labels, seen = labels.to(device), seen + len(labels)
            stage_inputs = [network.body.stem(network.normalize(images.to(device)))]
            for stage in stages:
                stage_inputs.append(stage(stage_inputs[-1]))
            correct[0] += (network.head(stage_inputs[-1]).argmax(1) == labels).sum()
            for row, (index, *_, cut) in enumerate(removals, start=1):
                x = stages[index](stage_inputs[index], cut)  # the stages before it are intact
                for stage in stages[index + 1 :]:
                    x = stage(x)
                correct[row] += (network.head(x).argmax(1) == labels).sum()
    intact, *damaged = correct.tolist()
    rows = [Damage(*removal[:5], (intact - count) / seen) for removal, count in zip(removals, damaged, strict=True)]
    return intact / seen, rows


def mean_by_degree(removals: Sequence[Damage]) -> dict[str, dict[int, float]]:
    """For nodes and for edges, the mean accuracy lost at each degree."""
    lost: dict[str, dict[int, list[float]]] = {"node": {}, "edge": {}}
    for removal in sorted(removals, key=lambda removal: removal.degree):
        lost[removal.kind].setdefault(removal.degree, []).append(removal.accuracy_lost)
    return {kind: {degree: fmean(values) for degree, values in by_degree.items()} for kind, by_degree in lost.items()}
