"""Averaging the weights of the last part of training, as in averaged SGD."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn


class LateWeightAveraging(WeightAveraging):
    """Lightning's weight averaging, batch statistics included, switched off until ``start`` of the training is done.

    Before its first update, the parent class would validate and save its average, which is still the initial weights.
    """

    def __init__(self, start: float) -> None:
        super().__init__(use_buffers=True, multi_avg_fn=_running_mean)
        self.start, self.has_started = start, False

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return self.has_started and step_idx is not None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *step: Any) -> None:  # type: ignore[override]
        has_stepped = (step[2] + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        self.has_started |= has_stepped and pl_module.progress.share > self.start
        super().on_train_batch_end(trainer, pl_module, *step)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.has_started:
            super().on_validation_epoch_start(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.has_started:
            super().on_validation_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.has_started:
            super().on_train_end(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.has_started:
            super().on_save_checkpoint(trainer, pl_module, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.has_started = trainer.state.fn == "fit" and "averaging_state" in checkpoint
        if self.has_started:
            super().on_load_checkpoint(trainer, pl_module, checkpoint)


def _running_mean(means: list[Tensor], latest: list[Tensor], count: Tensor) -> None:
    """Update the means in place. torch's own fails on CUDA for integers, such as a BatchNorm's count of batches."""
    share = 1 / (int(count) + 1)
    for mean, value in zip(means, latest, strict=True):
        if mean.is_floating_point():
            mean.lerp_(value.type_as(mean), share)
        else:
            mean.copy_(value)


def upgrade_average(checkpoint: dict[str, Any], average: dict[str, Any], network: nn.Module) -> None:
    """Rewrite a format 1 checkpoint's averaged weights in the form that Lightning's callback loads.

    Format 1 kept either the training weights or their mean in the state dict, and the other set in a list.
    """
    held = checkpoint["state_dict"]
    other = held | {
        f"network.{name}": w for (name, _), w in zip(network.named_parameters(), average["other"], strict=True)
    }
    mean, current = (held, other) if average["network_holds_average"] else (other, held)
    count = torch.tensor(average["count"])
    checkpoint.update(state_dict=mean, current_model_state=current, averaging_state={"n_averaged": count})
