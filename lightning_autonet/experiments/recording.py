"""What a Trainer leaves behind: checkpoints, metrics, and a line for each epoch."""

import csv
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_autonet.core.console import counted, say
from lightning_autonet.core.files import csv_lines, read_text, replacing, write_records, writing
from lightning_autonet.experiments.folder import RunFolder

SECONDS_BETWEEN_SAVES = 300
BATCHES_BETWEEN_LOOKS = 20  # at the clock, on which all ranks have to agree


class Checkpoints(Checkpoint):
    """Keeps last.ckpt fresh and best.ckpt at the best validation score. Neither is ever half written."""

    def __init__(self, folder: RunFolder, monitor: str, mode: str) -> None:
        self.folder, self.monitor = folder, monitor
        self.sign = 1 if mode == "max" else -1
        self.best_metrics: dict[str, float] = {}  # the monitored score, and the plain accuracy that came with it
        self.saved_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = trainer.strategy.broadcast(self.folder)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        between_looks = math.lcm(BATCHES_BETWEEN_LOOKS, trainer.accumulate_grad_batches)  # no gradient is saved
        if (batch_idx + 1) % between_looks == 0 and not trainer.is_last_batch:
            due = time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES
            if trainer.strategy.reduce_boolean_decision(due, all=False):
                self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or self.monitor not in trainer.callback_metrics:
            return
        score = float(trainer.callback_metrics[self.monitor])
        best = self.best_metrics.get(self.monitor)
        if best is None or math.isnan(best) or self.sign * score >= self.sign * best:  # a tie goes to more training
            names = dict.fromkeys((_unbalanced(self.monitor), self.monitor))
            self.best_metrics = {n: float(trainer.callback_metrics[n]) for n in names if n in trainer.callback_metrics}
            _save(trainer, self.folder.best)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.best_metrics:
            _save(trainer, self.folder.best)
        self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and trainer.received_sigterm:  # which is between steps
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        _save(trainer, self.folder.last)
        self.saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best_metrics": self.best_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.folder.best.exists():  # a checkpoint that was moved out of its run leaves that run's best behind
            return
        if "best_score" in state_dict:  # format 1 chose by plain accuracy, and its runs go on doing so
            self.monitor, score = _unbalanced(self.monitor), state_dict["best_score"]
            self.best_metrics = {} if score is None else {self.monitor: score}
        else:
            self.monitor, self.best_metrics = state_dict["monitor"], state_dict["best_metrics"]


def _unbalanced(metric: str) -> str:
    return metric.replace("balanced_", "")


def _save(trainer: Trainer, path: Path) -> None:
    if trainer.is_global_zero:
        with replacing(path) as partial:
            trainer.save_checkpoint(partial, weights_only=False)
    else:
        trainer.save_checkpoint(path, weights_only=False)  # takes part, but writes nothing
    trainer.strategy.barrier()


class MetricsFile(Logger):
    """metrics.csv. Lightning's CSVLogger would erase the file when a run is resumed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: list[str] = []

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml has them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if row.keys() <= set(self.columns):
            with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
                file.writelines(csv_lines([[row.get(name) for name in self.columns]]))
        else:
            lines = read_text(self.path).splitlines(keepends=True) if self.path.exists() else []
            self.columns = write_records(self.path, [*csv.DictReader(lines), row])


def wants_lines() -> bool:
    """Whether the output goes to a file or a notebook, where a progress bar would leave thousands of copies."""
    return not sys.stdout.isatty()


class EpochLines(Callback):
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started, self.validated = time.monotonic(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)  # a run may resume within an epoch

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.validated = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = ["train/loss", *(pl_module.monitor[:1] if self.validated else ())]  # type: ignore[index]
        values = [f"{n} {float(trainer.callback_metrics[n]):.4g}" for n in names if n in trainer.callback_metrics]
        planned = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
        say(
            f"Epoch {trainer.current_epoch + 1}{planned}: {', '.join(values)} ({time.monotonic() - self.started:.0f} s)"
        )


def describe_device(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    name = f"cpu, {counted(torch.get_num_threads(), 'thread')}" if device.type == "cpu" else device.type
    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else name
    count = trainer.num_devices * trainer.num_nodes
    return f"device: {name}{f', {count} processes' if count > 1 else ''}, precision {trainer.precision}"
