"""Every reach into Lightning's private attributes, in one place to check when Lightning changes."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy


def allow_unused_parameters(trainer: Trainer) -> None:
    """Let DDP accept steps that leave parameters out, unless the user has said otherwise."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)


def logged_hyperparameters(module: LightningModule) -> Any:
    """The copy of ``hparams`` that loggers are shown."""
    return module._hparams_initial


def training_loader(trainer: Trainer) -> Any:
    """The loader that ``fit`` was given, before the Trainer has wrapped it; None if there is none."""
    source = trainer.fit_loop._data_source
    return source.dataloader() if source.is_defined() else None


def validation_loader(trainer: Trainer) -> Any:
    """The same for validation, whether or not the Trainer is going to validate."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def batches_trained(trainer: Trainer) -> int:
    """Training batches finished on this rank. Unlike ``global_step``, it does not count each optimizer's steps."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
