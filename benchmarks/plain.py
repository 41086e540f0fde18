"""The equations written the obvious way, with stock layers: the tests' oracles, and the baselines that have no peer."""

from collections.abc import Callable
from typing import Any

import networkx as nx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_autonet.enas.spaces.recurrent import ACTIVATIONS


def batch_norm(bn: Any, x: Tensor) -> Tensor:
    uses_batch = bn.training or bn.running_mean is None
    mean, variance = (None, None) if uses_batch else (bn.running_mean, bn.running_var)
    return F.batch_norm(x, mean, variance, bn.weight, bn.bias, uses_batch)


def conv_bn(layer: Any, x: Tensor, stride: int = 1) -> Tensor:
    weight = layer.conv.weight
    return batch_norm(layer.bn, F.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2))


def separable(layers: Any, x: Tensor, stride: int = 1) -> Tensor:
    weight = layers[0].weight
    return conv_bn(layers[1], F.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2, groups=len(weight)))


def pool(name: str, x: Tensor, stride: int = 1) -> Tensor:
    return F.max_pool2d(x, 3, stride, 1) if name == "max_pool" else F.avg_pool2d(x, 3, stride, 1, False, False)


def _weighted_sum(inputs: list[Tensor], weights: Tensor) -> Tensor:
    """Stacking the inputs would copy them, and lose their memory layout."""
    terms = [x * weight for x, weight in zip(inputs, weights, strict=True)]
    return sum(terms[1:], terms[0])


def randwire_stage(
    stage: Any, x: Tensor, operation: str, without_node: int | None = None, without_edge: tuple[int, int] | None = None
) -> Tensor:
    graph, outputs = nx.DiGraph(stage.graph.edges), list[Tensor]()
    graph.add_nodes_from(range(stage.graph.nodes))
    for number, node in enumerate(stage.nodes):
        sources = sorted(graph.pred[number])
        inputs = [outputs[u] * 0 if u == without_node or (u, number) == without_edge else outputs[u] for u in sources]
        total = _weighted_sum(inputs, node.edge_logits.sigmoid()) if len(inputs) > 1 else [*inputs, x][0]
        y, stride = total.relu(), 1 if sources else 2
        if operation.endswith("pool"):
            outputs.append(conv_bn(node.transform[1], pool(operation, y, stride)))
        else:
            outputs.append((conv_bn if operation == "conv" else separable)(node.transform, y, stride))
    sinks = [outputs[node] for node in graph if not graph.succ[node] and node != without_node]
    return sum(sinks[1:], sinks[0]) / len(sinks) if sinks else torch.zeros_like(outputs[-1])


def randwire(network: Any, images: Tensor, operation: str = "separable", damaged: int = -1, **removal: Any) -> Tensor:
    """The small regime, with the weights of ``network``."""
    x = conv_bn(network.body.stem[1][1], conv_bn(network.body.stem[0], images, 2).relu(), 2)
    for index, stage in enumerate(network.stages):
        x = randwire_stage(stage, x, operation, **(removal if index == damaged else {}))
    return network.classifier(conv_bn(network.widen[1], x.relu()).mean((2, 3)))


def macro(network: Any, images: Tensor, choices: dict[str, Any]) -> Tensor:
    """One child of the shared macro network, with the weights of ``network``."""
    outputs = [conv_bn(network.stem[0], images)]
    for index, layer in enumerate(network.layers):
        name = choices[f"layer{index}.op"]
        first, _, spatial = layer.operations[name]
        x = conv_bn(first, outputs[-1]).relu()
        x = (pool(name, x) if "pool" in name else (separable if "separable" in name else conv_bn)(spatial, x)).relu()
        for skip in choices.get(f"layer{index}.skips", ()):
            x = x + outputs[skip]
        outputs.append(batch_norm(layer.merge, x) if index else x)
        if f"{index}_0" in network.reductions:
            later = range(index + 1, len(network.layers))
            for j in {index + 1}.union(*(choices[f"layer{i}.skips"] for i in later)) & set(range(len(outputs))):
                outputs[j] = _reduce(network.reductions[f"{index}_{j}"], outputs[j])  # only those that are still read
    return network.classifier(network.dropout(outputs[-1].mean((2, 3))))


def _reduce(layer: Any, x: Tensor) -> Tensor:
    halves = F.conv2d(x[..., ::2, ::2], layer.even.weight), F.conv2d(x[..., 1::2, 1::2], layer.odd.weight)
    return batch_norm(layer.bn, torch.cat(halves, 1))


class Recurrent(nn.Module):
    """The shared recurrent network, without dropout, starting from the weights of ``network``."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.space, self.embedding = network.space, nn.Parameter(network.embedding.detach().clone())
        weights = dict(network.cell.weights)
        weights["0_-1"] = torch.cat([network.cell.input_weight, weights["0_-1"]])
        self.candidate, self.gate = (
            nn.ParameterDict(
                {edge: weight.detach().chunk(2, 1)[half].T.contiguous() for edge, weight in weights.items()}
            )
            for half in (0, 1)
        )

    def forward(self, tokens: Tensor, choices: dict[str, Any]) -> Tensor:
        cell = self.space.cell(choices)
        state, outputs = self.embedding.new_zeros(len(tokens), self.space.hidden_size), []
        for x in F.embedding(tokens, self.embedding).unbind(1):
            nodes: list[Tensor] = []
            for node, (source, name) in enumerate(cell):
                before = nodes[source] if node else state
                read = before if node else torch.cat([x, state], 1)
                activation: Callable[[Tensor], Tensor] = ACTIVATIONS[name]
                gate = F.linear(read, self.gate[f"{node}_{source}"]).sigmoid()
                nodes.append(
                    gate * activation(F.linear(read, self.candidate[f"{node}_{source}"])) + (1 - gate) * before
                )
            state = torch.stack([h for node, h in enumerate(nodes) if all(node != s for s, _ in cell)]).mean(0)
            outputs.append(state)
        return F.linear(torch.stack(outputs, 1), self.embedding)
