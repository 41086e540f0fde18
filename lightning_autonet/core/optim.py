"""Optimizers and learning-rate schedules, chosen by name."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from lightning_autonet.core.errors import InputError, require_at_least, require_between

OptimizerName = Literal["adamw", "sgd", "momentum", "nesterov"]
ScheduleName = Literal["cosine", "restarts", "constant"]
FIRST_RESTART_EPOCHS = 10


@dataclass(frozen=True)
class Recipe:
    optimizer: OptimizerName
    lr: float
    weight_decay: float
    schedule: ScheduleName = "cosine"
    lr_warmup: float = 0.0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        for name, allowed in (("optimizer", get_args(OptimizerName)), ("schedule", get_args(ScheduleName))):
            if getattr(self, name) not in allowed:
                raise InputError(f"Unknown {name} {getattr(self, name)!r}. Choose from {', '.join(allowed)}.")
        require_at_least(0, lr=self.lr, weight_decay=self.weight_decay, min_lr=self.min_lr)
        require_between(0, 0.9, lr_warmup=self.lr_warmup)

    def build(
        self, parameters: Iterable[nn.Parameter], total_steps: float, steps_per_epoch: float
    ) -> tuple[torch.optim.Optimizer, LambdaLR]:
        """The optimizer, and a scheduler to step after every batch."""
        optimizer: torch.optim.Optimizer
        if self.optimizer == "adamw":
            optimizer = torch.optim.AdamW(parameters, self.lr, weight_decay=self.weight_decay, foreach=True)
        else:
            optimizer = torch.optim.SGD(
                parameters,
                self.lr,
                momentum=0 if self.optimizer == "sgd" else 0.9,
                nesterov=self.optimizer == "nesterov",
                weight_decay=self.weight_decay,
                foreach=True,
            )
        return optimizer, LambdaLR(optimizer, lambda step: self.factor(step, total_steps, steps_per_epoch))

    def factor(self, step: int, total_steps: float, steps_per_epoch: float) -> float:
        """The share of ``lr`` in force at ``step``. A run of unknown length stays at the full rate."""
        warmup_steps = int(self.lr_warmup * total_steps) if math.isfinite(total_steps) else 0
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "restarts":  # periods of 10, 20, 40, ... epochs
            periods = step / steps_per_epoch / FIRST_RESTART_EPOCHS + 1
            progress = periods / 2 ** math.floor(math.log2(periods)) - 1
        else:
            progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
        floor = self.min_lr / self.lr if self.lr else 0.0
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
