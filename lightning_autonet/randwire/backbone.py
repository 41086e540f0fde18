"""RandWire as the backbone of a Matching Network."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from torch import nn

from lightning_autonet.core.backbone import Backbone
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.randwire.graphs import Graph, WattsStrogatz, Wiring, draw_graphs
from lightning_autonet.randwire.network import Operation, RandWireConfig, Regime


@dataclass(frozen=True)
class RandWireBackbone(Backbone):
    """A RandWire network as the feature extractor of a ``MatchingNetwork``, which gets its pooled features.

    Args:
        wiring: The random graph model. By default WattsStrogatz(k=4, p=0.75).
        seed: Decides the graphs.
        regime: "small", "regular", "compact" or "auto", as for RandWire.
        channels: Width C of the first stage.
        nodes: Nodes N in each stage.
        operation: What every node does to its 3×3 neighbourhood.
        graphs: Each stage's nodes and edges, in place of drawn ones.

    Example:
        >>> model = MatchingNetwork(RandWireBackbone(ErdosRenyi(p=0.3), channels=16))
        >>> model(torch.rand(2, 3, 32, 32), torch.tensor([0, 1]), torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 2])
    """

    wiring: Wiring | None = None
    seed: int = 0
    regime: Regime = "auto"
    channels: int = 32
    nodes: int = 8
    operation: Operation = "separable"
    graphs: list[dict[str, Any]] | None = None

    def _config(self) -> RandWireConfig:
        return RandWireConfig(self.regime, self.channels, self.nodes, self.operation)

    def _graphs(self) -> list[Graph]:
        if self.graphs is not None:
            return [Graph(**graph) for graph in self.graphs]
        return draw_graphs(self.wiring or WattsStrogatz(), self.seed, self._config().node_counts())

    def build(self, spec: DataSpec) -> nn.Module:
        return self._config().build(self._graphs(), spec)

    def self_contained(self) -> Self:
        return replace(self, wiring=None, graphs=[asdict(graph) for graph in self._graphs()])
