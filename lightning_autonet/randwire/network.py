"""The RandWire network: stages of randomly wired nodes between a stem and a classifier."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from lightning_autonet.core.cost import count_macs
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.layers import ConvBN, add_up, classifier, depthwise, pool, relu_conv_bn, stem
from lightning_autonet.core.preprocessing import ImageSize, as_pair
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.randwire.graphs import MAX_NODES, Graph, WattsStrogatz, WiringLike, draw_graphs

Regime = Literal["auto", "small", "regular", "compact"]
Operation = Literal["separable", "conv", "max_pool", "avg_pool"]
Edge = tuple[int, int]
OUTPUT = -1  # the target of a sink's edge to its stage's output
HEAD_CHANNELS = 1280
MAX_CHANNELS = 2048


class Node(nn.Module):
    """A weighted sum of the inputs, then ReLU, a 3×3 operation and batch normalisation."""

    def __init__(self, in_degree: int, in_channels: int, channels: int, stride: int, operation: Operation) -> None:
        super().__init__()
        # The sigmoid keeps edge weights positive. A single edge needs none: normalisation would undo it.
        self.edge_logits = nn.Parameter(torch.zeros(in_degree)) if in_degree > 1 else None
        self.transform: nn.Module
        if operation == "conv":
            self.transform = ConvBN(in_channels, channels, 3, stride)
        else:
            spatial = depthwise(in_channels, 3, stride) if operation == "separable" else pool(operation, stride)
            self.transform = nn.Sequential(spatial, ConvBN(in_channels, channels))

    def forward(self, inputs: Sequence[Tensor], kept: Tensor | None) -> Tensor:
        """``kept`` is false for each edge that carries zeros."""
        if self.edge_logits is None:
            return self.transform(inputs[0].relu() if kept is None else inputs[0].relu() * kept)
        weights = (self.edge_logits.sigmoid() if kept is None else self.edge_logits.sigmoid() * kept).unbind()
        total = inputs[0] * weights[0]
        for edge in range(1, len(inputs)):
            total = total.addcmul_(inputs[edge], weights[edge])
        return self.transform(total.relu_())


class Stage(nn.Module):
    """One graph. Its sources read the stage's input, and its output is the mean of its sinks."""

    def __init__(
        self, graph: Graph, in_channels: int, channels: int, stride: int, operation: Operation, edge_drop: float
    ) -> None:
        super().__init__()
        self.graph, self.edge_drop = graph, edge_drop
        self.inputs, self.sinks = graph.predecessors(), graph.sinks()
        self.last_reader = dict(graph.edges)  # edges are sorted, so each node's last target wins
        self.in_edges = [(source, target) for target, sources in enumerate(self.inputs) for source in sources]
        self.nodes = nn.ModuleList(
            Node(len(inputs), channels, channels, 1, operation)
            if inputs
            else Node(0, in_channels, channels, stride, operation)
            for inputs in self.inputs
        )

    def forward(self, x: Tensor, cut: Collection[Edge] = (), known: Mapping[int, Tensor] | None = None) -> Tensor:
        """Edges in ``cut`` carry zeros; a sink cut from ``OUTPUT`` is left out of the mean. ``known`` has the outputs
        of nodes that need not run."""
        x = x.relu()  # once for all sources
        outputs: dict[int, Tensor] = {}
        for target, (node, sources, kept) in enumerate(zip(self.nodes, self.inputs, self._kept(cut), strict=True)):
            inputs = [
                outputs.pop(source) if self.last_reader[source] == target else outputs[source] for source in sources
            ]
            if known and target in known:
                outputs[target] = known[target]
            else:
                outputs[target] = node(inputs, kept) if sources else node.transform(x)  # type: ignore[operator]
        ends = [outputs[sink] for sink in self.sinks if (sink, OUTPUT) not in cut] or [outputs[self.sinks[0]] * 0]
        return add_up(*ends) / len(ends)

    def _kept(self, cut: Collection[Edge]) -> Sequence[Tensor | None]:
        """Return each node's mask of working edges, or None. Edge drop is drawn on the device, to avoid a wait."""
        degrees = [len(sources) for sources in self.inputs]
        droppable = [degree for degree in degrees if degree > 1]
        if not cut and not (self.training and self.edge_drop and droppable):
            return [None] * len(degrees)
        device = next(self.parameters()).device
        if cut:
            return torch.tensor([edge not in cut for edge in self.in_edges], device=device).split(degrees)
        chosen = torch.randint(sum(droppable), (1,), device=device)
        spared = torch.rand((), device=device) >= self.edge_drop
        masks = iter((spared | (torch.arange(sum(droppable), device=device) != chosen)).split(droppable))
        return [next(masks) if degree > 1 else None for degree in degrees]

    def edge_weights(self) -> dict[Edge, float]:
        weights: dict[Edge, float] = {}
        for target, (node, sources) in enumerate(zip(self.nodes, self.inputs, strict=True)):
            learned = node.edge_logits.sigmoid().tolist() if isinstance(node.edge_logits, Tensor) else [1.0]
            weights |= {(source, target): learned[place] for place, source in enumerate(sources)}
        return weights


@dataclass(frozen=True)
class RandWireConfig:
    """Everything about a network but its graphs and its data."""

    regime: Regime = "auto"
    channels: int = 78
    nodes: int = 32
    operation: Operation = "separable"
    dropout: float = 0.0
    edge_drop: float = 0.0
    target_macs: float | None = None
    head_relu: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("regime", get_args(Regime)), ("operation", get_args(Operation))):
            if getattr(self, name) not in allowed:
                raise InputError(f"Unknown {name} {getattr(self, name)!r}. Choose from {', '.join(allowed)}.")
        require_between(2, MAX_CHANNELS, channels=self.channels)
        require_between(2, MAX_NODES, nodes=self.nodes)
        require_between(0, 1, dropout=self.dropout, edge_drop=self.edge_drop)
        require_at_least(1, target_macs=self.target_macs)

    def node_counts(self) -> list[int]:
        return [self.nodes // 2] * (self.regime == "regular") + [self.nodes] * 3

    def build(self, graphs: Sequence[Graph], spec: DataSpec) -> "RandWireNetwork":
        """The network, at the width that comes nearest to ``target_macs`` if that is set."""
        if self.target_macs is None:
            return RandWireNetwork(self, graphs, spec)
        target = self.target_macs

        def macs(channels: int) -> int:
            with torch.device("meta"):
                return count_macs(RandWireNetwork(replace(self, channels=channels), graphs, spec), spec.example())

        above = bisect_left(range(MAX_CHANNELS + 1), target, lo=2, key=macs)
        if not 2 < above <= MAX_CHANNELS:
            raise InputError(f"target_macs must lie between {macs(2):,} and {macs(MAX_CHANNELS):,} for this network.")
        nearest = min(above - 1, above, key=lambda channels: abs(macs(channels) - target))
        return RandWireNetwork(replace(self, channels=nearest), graphs, spec)


class Body(nn.Module):
    """The stem and the stages. It returns each stage's features by name, as torchvision's FPN takes them."""

    def __init__(self, config: RandWireConfig, graphs: Sequence[Graph], spec: DataSpec) -> None:
        super().__init__()
        width, regime = config.channels, config.regime
        if regime == "auto":
            regime = "small" if min(spec.image_size) >= 128 else "compact"
        strides = [2] * len(graphs)
        if regime == "compact":  # halve only as often as leaves about 4 × 4 pixels, and as late as possible
            halvings = spec.halvings_to(4)
            strides = [2 if halvings >= later else 1 for later in (3, 2, 1)]
            stem_halvings, stem_width = max(0, halvings - 3), width
            self.stem = stem(spec.in_channels, width, stem_halvings)
        else:
            stem_halvings, stem_width = 1, width // 2
            self.stem = nn.Sequential(ConvBN(spec.in_channels, stem_width, 3, 2))
            if regime == "small":
                self.stem.append(relu_conv_bn(stem_width, width, 3, 2, inplace=True))
                stem_halvings, stem_width = 2, width

        self.channels = [width * 2**index for index in range(len(graphs))]
        self.strides = [2 ** (stem_halvings + strides[: index + 1].count(2)) for index in range(len(graphs))]
        widths = [stem_width, *self.channels]
        self.stages = nn.ModuleList(
            Stage(graph, widths[index], widths[index + 1], strides[index], config.operation, config.edge_drop)
            for index, graph in enumerate(graphs)
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = OrderedDict()
        x = self.stem(images)
        for index, stage in enumerate(self.stages):
            features[str(index)] = x = stage(x)
        return features


class RandWireNetwork(nn.Module):
    """Images [batch, channels, height, width] to logits, or to pooled features if there are no classes."""

    def __init__(self, config: RandWireConfig, graphs: Sequence[Graph], spec: DataSpec) -> None:
        super().__init__()
        self.channels = config.channels
        self.normalize = Normalize(spec)
        self.body = Body(config, graphs, spec)
        self.widen = relu_conv_bn(self.body.channels[-1], HEAD_CHANNELS)
        if config.head_relu:
            self.widen.append(nn.ReLU(inplace=True))
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = classifier(HEAD_CHANNELS, spec.num_classes)

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in self.body.stages if isinstance(stage, Stage)]

    def forward(self, images: Tensor) -> Tensor:
        *_, last = self.body(self.normalize(images)).values()
        return self.head(last)

    def head(self, features: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.widen(features).mean((2, 3))))


def build_randwire(
    wiring: WiringLike = WattsStrogatz(k=4, p=0.75),
    seed: int = 0,
    *,
    regime: Regime = "small",
    channels: int = 78,
    nodes: int = 32,
    operation: Operation = "separable",
    dropout: float = 0.0,
    edge_drop: float = 0.0,
    target_macs: float | None = None,
    num_classes: int = 1000,
    in_channels: int = 3,
    image_size: ImageSize | None = None,
) -> RandWireNetwork:
    """Build a RandWire network as a plain ``nn.Module`` with fresh weights, for use without Lightning.

    The arguments are those of ``RandWire`` and ``RandWireGenerator``, and the defaults give the paper's small network.

    ``num_classes=0`` gives pooled features. ``image_size`` is by default 224, or 32 in the compact regime.

    Example:
        >>> network = build_randwire(ErdosRenyi(p=0.3), regime="compact", channels=16, nodes=8, num_classes=10)
        >>> network(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 10])
    """
    config = RandWireConfig(regime, channels, nodes, operation, dropout, edge_drop, target_macs)
    spec = DataSpec(num_classes, in_channels, as_pair(image_size or (32 if regime == "compact" else 224)))
    return config.build(draw_graphs(wiring, seed, config.node_counts()), spec)
