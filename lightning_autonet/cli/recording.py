"""What a Trainer writes into the run folder: checkpoints and metrics."""

import csv
import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_autonet.cli.folder import RunFolder
from lightning_autonet.core.files import read_text, replacing, write_text

SECONDS_BETWEEN_SAVES = 300
BATCHES_BETWEEN_LOOKS = 20  # at the clock, on which all ranks have to agree


class Checkpoints(Callback):
    """Keeps last.ckpt fresh and best.ckpt at the best validation score. Neither is ever half written."""

    def __init__(self, folder: RunFolder, monitor: str, mode: str) -> None:
        self.folder, self.monitor = folder, monitor
        self.sign = 1 if mode == "max" else -1
        self.best_score: float | None = None
        self.saved_at = time.monotonic()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = trainer.strategy.broadcast(self.folder)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (batch_idx + 1) % BATCHES_BETWEEN_LOOKS == 0 and not trainer.is_last_batch:
            due = time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES
            if trainer.strategy.reduce_boolean_decision(due, all=False):
                self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or self.monitor not in trainer.callback_metrics:
            return
        score = float(trainer.callback_metrics[self.monitor])
        if self.best_score is None or self.sign * score >= self.sign * self.best_score:  # a tie goes to more training
            self.best_score = score
            _save(trainer, self.folder.best)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_score is None:
            _save(trainer, self.folder.best)
        self._save_last(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and trainer.state.fn == "fit":  # Lightning raises it between batches
            self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        _save(trainer, self.folder.last)
        self.saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A checkpoint that was moved out of its run leaves that run's best behind.
        self.best_score = state_dict["best_score"] if self.folder.best.exists() else None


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
        """config.yaml has them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if row.keys() <= set(self.columns):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns).writerow(row)
        else:
            rows = [*read_metrics(self.path), row]
            self.columns = write_csv(self.path, rows)


def write_csv(path: Path, rows: list[dict[str, Any]]) -> list[str]:
    """Returns the columns."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())
    return columns


def read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = read_text(path).splitlines() if path.exists() else []
    return [{name: value for name, value in row.items() if value} for row in csv.DictReader(lines)]
