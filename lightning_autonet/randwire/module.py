"""RandWire as a LightningModule, and the callback that wires it."""

from dataclasses import asdict, replace
from typing import Any

import networkx as nx
from lightning import Callback, LightningModule, Trainer

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.optim import OptimizerName, Recipe, ScheduleName
from lightning_autonet.core.spec import DataSpec, ImageSize
from lightning_autonet.core.supervised import SupervisedModule
from lightning_autonet.core.tasks import Classification
from lightning_autonet.randwire.graphs import Graph, WattsStrogatz, Wiring, draw_graphs
from lightning_autonet.randwire.network import Layout, Operation, RandWireNetwork, Regime


class RandWireGenerator(Callback):
    """Gives an untrained ``RandWire`` its graphs. A trained or loaded one keeps those it has.

    Args:
        wiring: The random graph model, or a networkx graph to use for every stage.
        seed: Decides the graphs, whatever the run's seed is.
    """

    def __init__(self, wiring: Wiring | nx.Graph | None = None, seed: int = 0) -> None:
        self.wiring = WattsStrogatz(k=4, p=0.75) if wiring is None else wiring
        self.seed = seed

    def graphs(self, layout: Layout) -> list[Graph]:
        return draw_graphs(self.wiring, self.seed, layout.node_counts())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, RandWire):
            raise InputError(f"RandWireGenerator wires a RandWire, not {type(pl_module).__name__}. Remove it.")
        graphs = self.graphs(pl_module.layout)
        if not pl_module.trained and graphs != pl_module.graphs:
            pl_module.graphs = graphs
            pl_module.build()


class RandWire(SupervisedModule):
    """An image classifier whose stages are random graphs (Xie et al. 2019).

    Args:
        num_classes: Number of classes. By default from the data.
        regime: The paper's "small" or "regular", or "compact" for small images. "auto" takes "compact" below
            128 pixels and otherwise "small".
        channels: Width C of the first stage.
        nodes: Nodes N in each stage.
        operation: What every node does to its 3×3 neighbourhood.
        target_macs: Multiply-adds per image to aim for; it chooses ``channels``.
        dropout: Dropout before the classifier.
        edge_drop: Probability that a stage loses one edge for a training batch.
        label_smoothing: Share of each target that is spread over all classes.
        optimizer: "momentum" is the paper's SGD; "adamw" needs less tuning.
        lr: Peak learning rate.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        compile: Run the network through torch.compile.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.
    """

    kind = "RandWire"
    network: RandWireNetwork

    def __init__(
        self,
        num_classes: int | None = None,
        *,
        regime: Regime = "auto",
        channels: int = 78,
        nodes: int = 32,
        operation: Operation = "separable",
        target_macs: float | None = None,
        dropout: float = 0.0,
        edge_drop: float = 0.0,
        label_smoothing: float = 0.1,
        optimizer: OptimizerName = "adamw",
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.05,
        compile: bool = False,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
    ) -> None:
        recipe = Recipe(optimizer, lr, weight_decay, schedule, lr_warmup)
        super().__init__(recipe, num_classes, in_channels, image_size, compile=compile)
        self.save_hyperparameters()
        self.task = Classification(label_smoothing)
        self.layout = Layout(regime, channels, nodes, operation, dropout, edge_drop, target_macs)
        default = RandWireGenerator()
        # Stages too small for the default wiring wait for a generator, or for a checkpoint.
        self.graphs = default.graphs(self.layout) if min(self.layout.node_counts()) > 4 else []
        if self.graphs:
            self.build()

    def build_network(self, spec: DataSpec) -> RandWireNetwork:
        return self.layout.build(self.graphs or RandWireGenerator().graphs(self.layout), spec)

    def structure(self) -> dict[str, Any]:
        layers = {name: getattr(self.layout, name) for name in ("regime", "nodes", "operation")}
        channels = self.network.channels if hasattr(self, "network") else self.layout.channels
        return {"graphs": [asdict(graph) for graph in self.graphs], "layout": layers | {"channels": channels}}

    def restore_structure(self, structure: dict[str, Any]) -> None:
        self.graphs = [Graph(**graph) for graph in structure["graphs"]]
        self.layout = replace(self.layout, target_macs=None, **structure["layout"])
