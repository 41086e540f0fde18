"""RandWire as a LightningModule, and the callback that wires it."""

from dataclasses import asdict, replace
from typing import Any

import networkx as nx
from lightning import Callback, LightningModule, Trainer

from lightning_autonet.core import private, sizing
from lightning_autonet.core.checkpoints import keep_arguments
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.optim import OptimizerConfig, OptimizerName, ScheduleName
from lightning_autonet.core.preprocessing import ImageSize, Preprocessing
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.supervised import SupervisedModule
from lightning_autonet.core.tasks import Classification, ClassWeight
from lightning_autonet.randwire.graphs import Graph, WattsStrogatz, Wiring, draw_graphs
from lightning_autonet.randwire.network import Operation, RandWireConfig, RandWireNetwork, Regime


class RandWireGenerator(Callback):
    """A callback that draws the graphs of an untrained ``RandWire``. A trained or loaded one keeps those it has.

    Args:
        wiring: The random graph model, or a networkx graph to use for every stage.
        seed: Decides the graphs, whatever the run's seed is.

    Example:
        >>> model, generator = RandWire(channels=8, nodes=8), RandWireGenerator(BarabasiAlbert(m=2), seed=1)
        >>> Trainer(max_epochs=1, callbacks=[generator]).fit(model, ImageDataModule("digits"))
        >>> [len(graph.edges) for graph in model.graphs]  # one graph for each stage
        [12, 12, 12]
    """

    def __init__(self, wiring: Wiring | nx.Graph | None = None, seed: int = 0) -> None:
        self.wiring = WattsStrogatz(k=4, p=0.75) if wiring is None else wiring
        self.seed = seed

    def graphs(self, config: RandWireConfig) -> list[Graph]:
        return draw_graphs(self.wiring, self.seed, config.node_counts())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, RandWire):
            raise InputError(f"RandWireGenerator wires a RandWire, not {type(pl_module).__name__}. Remove it.")


class RandWire(SupervisedModule):
    """An image classifier whose stages are random graphs (Xie et al. 2019).

    The graphs come from a ``RandWireGenerator`` among the Trainer's callbacks, or else from that class's defaults.

    Args:
        num_classes: Number of classes. By default from the data.
        regime: The paper's "small" or "regular", or "compact" for small images. "auto" takes "compact" below
            128 pixels and otherwise "small".
        channels: Width C of the first stage.
        nodes: Nodes N in each stage.
        operation: What every node does to its 3×3 neighbourhood.
        target_macs: Multiply-adds per image to aim for; it chooses ``channels``.
        head_relu: Rectify the last layer's 1,280 features before they are pooled. The paper does not, which leaves
            that layer and the classifier one linear map.
        dropout: Dropout before the classifier.
        edge_drop: Probability that a stage loses one edge for a training batch.
        label_smoothing: Share of each target that is spread over all classes.
        class_weight: "balanced", which weighs all classes alike in the loss however common they are, or a number
            for each class, in order or by name.
        optimizer: "momentum" is the paper's SGD; "adamw" needs less tuning.
        lr: Peak learning rate.
        weight_decay: Weight decay, as the optimizer defines it.
        schedule: How the learning rate falls.
        lr_warmup: Share of training over which the learning rate rises to its peak.
        compile: Run the network through torch.compile.
        cuda_graphs: Otherwise, on one CUDA device, record its kernels and replay them.
        in_channels: Channels of an image. By default from the data.
        image_size: Image side, or (height, width), that the network is laid out for. By default from the data.
        class_names: With your own loaders, the name of each class, in the order of the labels.
        preprocessing: With your own loaders, what they do to an image, so that new files can be treated alike.

    Example:
        >>> model = RandWire(channels=16, nodes=8)
        >>> Trainer(max_epochs=1).fit(model, ImageDataModule("digits"))
        >>> model.eval()(torch.rand(1, 1, 8, 8)).shape
        torch.Size([1, 10])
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
        head_relu: bool = False,
        dropout: float = 0.0,
        edge_drop: float = 0.0,
        label_smoothing: float = 0.1,
        class_weight: ClassWeight = None,
        optimizer: OptimizerName = "adamw",
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        schedule: ScheduleName = "cosine",
        lr_warmup: float = 0.05,
        compile: bool = False,
        cuda_graphs: bool = False,
        in_channels: int | None = None,
        image_size: ImageSize | None = None,
        class_names: list[str] | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        super().__init__(
            OptimizerConfig(optimizer, lr, weight_decay, schedule, lr_warmup),
            sizing.Stated(num_classes, in_channels, image_size, class_names, preprocessing),
            Classification(label_smoothing, class_weight=class_weight),
            compile,
            cuda_graphs,
        )
        self.save_hyperparameters()
        keep_arguments(self)
        self.network_config = RandWireConfig(
            regime, channels, nodes, operation, dropout, edge_drop, target_macs, head_relu
        )
        self.graphs: list[Graph] = []  # from a generator or a checkpoint, or else the default ones

    def build_network(self, spec: DataSpec) -> RandWireNetwork:
        self.graphs = self.graphs or RandWireGenerator().graphs(self.network_config)
        return self.network_config.build(self.graphs, spec)

    def fit_to_data(self) -> None:
        """Also take the generator's graphs. Its own hook would be too late if an earlier callback wants the network."""
        generators = [c for c in self.trainer.callbacks if isinstance(c, RandWireGenerator)]  # type: ignore[attr-defined]
        graphs = generators[-1].graphs(self.network_config) if generators else self.graphs
        if not self.trained and graphs != self.graphs:
            if sizing.is_built(self) and not private.is_untouched(self.network):
                raise InputError(
                    "The network was frozen, hooked or changed before RandWireGenerator could wire it. First set "
                    "model.graphs = generator.graphs(model.network_config)."
                )
            self.graphs = graphs
            if sizing.is_built(self):
                sizing.rebuild_in_place(self)
        super().fit_to_data()

    def get_config(self) -> dict[str, Any]:
        layers = {name: getattr(self.network_config, name) for name in ("regime", "nodes", "operation")}
        layers |= {"head_relu": True} if self.network_config.head_relu else {}  # format 1 has no such entry
        channels = (self.network if sizing.is_built(self) else self.network_config).channels
        structure = {"graphs": [asdict(graph) for graph in self.graphs], "layout": layers | {"channels": channels}}
        return super().get_config() | {"structure": structure}

    def set_config(self, config: dict[str, Any]) -> None:
        super().set_config(config)
        self.graphs = [Graph(**graph) for graph in config["structure"]["graphs"]]
        layout = {"head_relu": False} | config["structure"]["layout"]
        self.network_config = replace(self.network_config, target_macs=None, **layout)
