"""How far training has come, in batches or in time, and what every training step shares: seeding and logging."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning import Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor

from lightning_autonet.core import private
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import seeded

if TYPE_CHECKING:
    from lightning_autonet.core.module import AutonetModule

BATCHES_BETWEEN_NAN_CHECKS = 50  # looking at a value waits for the device


@dataclass
class Progress:
    batches: int = 0  # finished on this rank
    total_batches: float = math.inf
    time_share: float | None = None  # of max_time; in whole hundredths, so that a generous limit changes nothing

    def update(self, trainer: Trainer) -> None:
        self.batches = private.batches_trained(trainer)
        self.total_batches = planned_steps(trainer) * trainer.accumulate_grad_batches
        self.time_share = trainer.strategy.broadcast(time_share(trainer)) if timer_of(trainer) else None

    @property
    def share(self) -> float:
        """The share of training done after the current batch: by batches or by time, whichever is further along."""
        return min(1.0, max((self.batches + 1) / self.total_batches, self.time_share or 0))


def planned_steps(trainer: Trainer) -> float:
    """Optimizer steps in the whole run; infinite where that is not known."""
    total = trainer.estimated_stepping_batches
    return total if total > 0 else math.inf


def timer_of(trainer: Trainer) -> Timer | None:
    return next((c for c in trainer.callbacks if isinstance(c, Timer) and c.time_remaining() is not None), None)  # type: ignore[attr-defined]


def time_share(trainer: Trainer) -> float | None:
    if (timer := timer_of(trainer)) is None:
        return None
    elapsed = timer.time_elapsed()
    return min(1.0, math.floor(100 * elapsed / max(1e-9, elapsed + (timer.time_remaining() or 0))) / 100)


def step_randomness(module: "AutonetModule") -> AbstractContextManager[None]:
    """Seed a training step from the run's seed, the batch's number and the rank, so that dropout resumes exactly."""
    return seeded(module.run_seed, module.progress.batches, module.global_rank, device=module.device)


def log_loss(module: "AutonetModule", loss: Tensor, stop_on_nan: bool = True) -> None:
    """Log the training loss, and stop a run that has diverged."""
    module.log("train/loss", loss, prog_bar=True, batch_size=1)
    trainer, batches = module.trainer, module.progress.batches
    is_due = batches % BATCHES_BETWEEN_NAN_CHECKS == 0 or trainer.is_last_batch
    is_checked = stop_on_nan and is_due and not private.is_finding_lr(trainer)
    if is_checked and trainer.strategy.reduce_boolean_decision(not loss.isfinite(), all=False):
        raise InputError(f"The loss is NaN or infinite at batch {batches}. Lower lr, and check the data.")
