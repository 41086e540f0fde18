"""Training one fixed network."""

from typing import Any

from torch import Tensor

from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.tasks import Task


class SupervisedModule(AutonetModule):
    task: Task

    def forward(self, *inputs: Tensor | None) -> Any:
        return self.network(*inputs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = self.task.loss(self, batch)
        self.log_loss(loss)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Class probabilities for images; the likeliest next tokens for text."""
        return self.task.predict(self, batch)

    def _evaluate(self, split: str, batch: Any) -> None:
        for name, values in self.task.scores(self, batch, split).items():
            self.tally(f"{split}/{name}", values)
