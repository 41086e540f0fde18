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
    """A subclass needs only a ``kind`` and ``build_network``. By default it classifies images."""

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
