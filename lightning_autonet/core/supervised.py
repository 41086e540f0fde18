"""Training one network on labelled images, or on running text."""

from typing import Any

from torch import Tensor

from lightning_autonet.core.metrics import loader_postfix
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.optim import OptimizerConfig
from lightning_autonet.core.progress import log_loss, step_randomness
from lightning_autonet.core.sizing import Stated
from lightning_autonet.core.tasks import Classification, Network, Outputs, Task


class SupervisedModule(AutonetModule):
    """The base for a classifier of your own, which supplies the steps, the loss and the scores.

    A subclass sets ``kind``, its name in checkpoints, and writes ``build_network``, which returns a network from images
    to logits. It then works with ``run``, ``compare``, ``classify``, ``export`` and the report.

    Start the network with ``Normalize(spec)``, since images arrive with pixels in [0, 1]. Name its last layer
    ``classifier``, so that fine-tuning can replace it. If the constructor has arguments, call ``save_hyperparameters``
    in it. Any torchmetrics metric that you put in ``metrics`` is logged beside the built-in scores.

    Example:
        >>> from collections import OrderedDict
        >>> class Linear(SupervisedModule):
        ...     kind = "Linear"
        ...
        ...     def build_network(self, spec):
        ...         head = nn.Linear(spec.example().numel(), spec.num_classes)
        ...         return nn.Sequential(OrderedDict(normalize=Normalize(spec), flat=nn.Flatten(), classifier=head))
        >>> model = Linear()
        >>> Trainer(max_epochs=1).fit(model, ImageDataModule("digits"))
        >>> model.network.classifier
        Linear(in_features=64, out_features=10, bias=True)
    """

    def __init__(
        self,
        optimizer: OptimizerConfig = OptimizerConfig(),
        stated: Stated = Stated(),
        task: Task | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__(optimizer, stated)
        self.task, self.compiles = task or Classification(), compile
        self.cuda_graphs.enabled = cuda_graphs and not compile
        self.monitor = (f"val/{self.task.monitored}", self.task.mode)

    def forward(self, *inputs: Tensor | None, **options: Any) -> Any:
        return self.network(*inputs, **options)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.task.prepare(self.spec, self.device)
        if self.compiles:
            self.network.compile()  # in place, so that the names in a checkpoint stay the same

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with step_randomness(self), self.cuda_graphs.replaying(self.device, self.network):
            loss = self.task.loss(self, batch)
        log_loss(self, loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.evaluate(self, batch, "val/", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Outputs:
        return self.evaluate(self, batch, "test/", dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Class probabilities for images; the likeliest next tokens for text."""
        with self.cuda_graphs.replaying(self.device, self.network):
            return self.task.predict(self, batch)

    def evaluate(self, network: Network, batch: Any, prefix: str, dataloader_idx: int) -> Outputs:
        with self.cuda_graphs.replaying(self.device, self.network):
            outputs = self.task.outputs(network, batch, prefix)
        self.evaluation.update(
            lambda: self.task.metrics(self.spec, in_full=prefix == "test/") | dict(self.metrics.items()),
            *(prefix, loader_postfix(dataloader_idx), outputs["logits"], outputs["labels"]),
        )
        return outputs
