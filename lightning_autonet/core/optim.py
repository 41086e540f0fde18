"""Optimizers and learning-rate schedules, chosen by name."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, get_args

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim.lr_scheduler import LambdaLR

from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.muon import Muon
from lightning_autonet.core.progress import planned_steps, time_share

if TYPE_CHECKING:
    from lightning_autonet.core.module import AutonetModule

OptimizerName = Literal["adamw", "muon", "sgd", "momentum", "nesterov"]
ScheduleName = Literal["cosine", "restarts", "constant"]
FIRST_RESTART_EPOCHS = 10
STEPS_OF_A_TIMED_RUN = 1000  # nominal steps of a run whose only limit is max_time


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: OptimizerName = "adamw"
    lr: float = 3e-3
    weight_decay: float = 0.05
    schedule: ScheduleName = "cosine"
    lr_warmup: float = 0.0
    min_lr: float = 0.0
    first_cycle: float = 0.0  # if set, the schedule runs once within this first share of training, and then again

    def __post_init__(self) -> None:
        for name, allowed in (("optimizer", get_args(OptimizerName)), ("schedule", get_args(ScheduleName))):
            if getattr(self, name) not in allowed:
                raise InputError(f"Unknown {name} {getattr(self, name)!r}. Choose from {', '.join(allowed)}.")
        require_at_least(0, lr=self.lr, weight_decay=self.weight_decay, min_lr=self.min_lr)
        require_between(0, 0.9, lr_warmup=self.lr_warmup)

    def build(self, network: torch.nn.Module) -> torch.optim.Optimizer:
        parameters = list(network.parameters())
        if self.optimizer == "muon":
            return Muon(network, self.lr, self.weight_decay)
        if self.optimizer == "adamw":
            optimizer = torch.optim.AdamW(parameters, self.lr, weight_decay=self.weight_decay, foreach=True)
            # Fused from the start, it would offer to unscale gradients, and Lightning would then refuse to clip them.
            if all(parameter.is_cpu and parameter.is_floating_point() for parameter in parameters):
                optimizer.param_groups[0].update(foreach=False, fused=True)
            return optimizer
        momentum, nesterov = 0 if self.optimizer == "sgd" else 0.9, self.optimizer == "nesterov"
        return torch.optim.SGD(
            parameters, self.lr, momentum, weight_decay=self.weight_decay, nesterov=nesterov, foreach=True
        )

    def configure(self, module: "AutonetModule") -> OptimizerLRScheduler:
        """The optimizer of the module's network, and a scheduler to step after every batch."""
        trainer = module.trainer
        if not any(parameter.requires_grad for parameter in module.network.parameters()):
            raise InputError("Every weight is frozen, so there is nothing to train. Unfreeze some, or only test.")
        tuned = module.hparams.get("lr")  # where Lightning's Tuner leaves its choice; None leaves it to the module
        config = self if tuned is None else replace(self, lr=tuned)
        optimizer = config.build(module.network)
        total, per_epoch = planned_steps(trainer), trainer.num_training_batches / trainer.accumulate_grad_batches
        module.progress.time_share = None if time_share(trainer) is None else 0.0
        # torch's cosine schedules keep their length in their state, so they can follow neither the clock nor a run
        # that is resumed with more epochs.
        scheduler = LambdaLR(optimizer, lambda step: config.factor(step, total, per_epoch, module.progress.time_share))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def factor(self, step: float, total_steps: float, steps_per_epoch: float, time_share: float | None = None) -> float:
        """The share of ``lr`` in force at ``step``. A run of unknown length stays at the full rate."""
        epochs = step / steps_per_epoch
        if time_share is not None and math.isinf(total_steps):
            step, total_steps = time_share * STEPS_OF_A_TIMED_RUN, STEPS_OF_A_TIMED_RUN
        elif time_share is not None:
            step = max(step, time_share * total_steps)
        if self.first_cycle and math.isfinite(total_steps):
            first = self.first_cycle * total_steps
            step, total_steps = (step, first) if step < first else (step - first, total_steps - first)
        warmup_steps = int(self.lr_warmup * total_steps) if math.isfinite(total_steps) else 0
        if step < warmup_steps:
            return min(1.0, (step + 1) / warmup_steps)
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "restarts":  # periods of 10, 20, 40, ... epochs
            periods = epochs / FIRST_RESTART_EPOCHS + 1
            progress = periods / 2 ** math.floor(math.log2(periods)) - 1
        else:
            progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
        floor = self.min_lr / self.lr if self.lr else 0.0
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
