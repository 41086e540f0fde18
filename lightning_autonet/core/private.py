"""Reaches into the private attributes of Lightning and torch, in one place to check when they change.

The only others are in ``kernels.is_unobserved``, which networks call without importing Lightning.
"""

import copy
import inspect
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.tuner.lr_finder import _LRCallback
from torch import Tensor, nn


def allow_unused_parameters(trainer: Trainer) -> None:
    """Let DDP accept steps that leave parameters out, unless the user has said otherwise."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)


def from_main_process(trainer: Trainer, value: Any) -> Any:
    """Broadcast a value before the Trainer has run. Under DDP, this starts and connects the other processes."""
    strategy = trainer.strategy
    if not isinstance(strategy, DDPStrategy) or strategy._start_method != "popen":  # the others will be copies
        return value
    if strategy.launcher is not None:
        strategy.launcher.launch(lambda: None)
    strategy.setup_environment()
    return strategy.broadcast(value)


def first_to_arrive(key: str, text: str) -> str:
    """Return the text of whichever process offered one first under ``key``. Unlike a broadcast, it never waits."""
    if not (dist.is_available() and dist.is_initialized()):
        return text
    return dist.distributed_c10d._get_default_store().compare_set(key, "", text).decode()


class _WithoutHandlers(_SignalConnector):
    def register_signal_handlers(self) -> None:
        self.received_sigterm = False


def keep_from_handling_signals(trainer: Trainer) -> None:
    trainer._signal_connector = _WithoutHandlers(trainer)


def set_received_sigterm(trainer: Trainer, received: bool) -> None:
    """Set the flag that makes the Trainer raise SIGTERMException after its current batch."""
    trainer._signal_connector.received_sigterm = received


def cluster_environment(trainer: Trainer) -> Any:
    return trainer._accelerator_connector.cluster_environment


def end_ranks(launcher: Any, seconds: float) -> None:
    """Wait this long for the processes that a launcher started to end, and kill those that have not.

    They are first taken off the launcher's list, or else its observer would answer their death by killing this process.
    """
    ranks = [process for process in launcher.procs if isinstance(process, subprocess.Popen)]
    deadline = time.monotonic() + seconds
    for process in ranks:
        launcher.procs.remove(process)
    for process in ranks:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


def data_of_distant_fit(module: LightningModule) -> list[Any] | None:
    """Return the training loaders, validation loaders and DataModule of a ``fit`` that trained in other processes.

    Under ddp_spawn and ddp_fork no hook runs in the first process. While the trained weights are being loaded back into
    it, the data can be found only in the stack frame of ``Trainer.fit``. At any other time this returns None.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not inspect.unwrap(Trainer.fit).__code__:
        frame = frame.f_back
    if frame is None or frame.f_locals["model"] is not module or frame.f_locals["self"] is module._trainer:
        return None
    return [frame.f_locals[name] for name in ("train_dataloaders", "val_dataloaders", "datamodule")]


def is_finding_lr(trainer: Trainer) -> bool:
    return any(isinstance(callback, _LRCallback) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def note_as_untouched(network: nn.Module) -> None:
    network.built_as = _marks(network)  # type: ignore[assignment]


def is_untouched(network: nn.Module) -> bool:
    """Whether, since it was built, nobody has frozen, hooked, replaced or written to any part of it."""
    return getattr(network, "built_as", None) == _marks(network)


def _marks(network: nn.Module) -> tuple[int, ...]:
    layers, weights = list(network.modules()), list(network.parameters())
    hooks = sum(
        len(layer._forward_hooks) + len(layer._forward_pre_hooks) + len(layer._backward_hooks) for layer in layers
    )
    writes = sum(0 if weight.is_inference() else weight._version for weight in weights)
    return len(layers), hooks, writes, sum(weight.numel() for weight in weights if weight.requires_grad)


def own_tensors(layers: list[nn.Module]) -> list[Tensor]:
    """List the layers' parameters and buffers, in a fifth of the time that the public iterators take."""
    kept = (tensor for layer in layers for tensor in (*layer._parameters.values(), *layer._buffers.values()))
    return [tensor for tensor in kept if tensor is not None]


def logged_hyperparameters(module: LightningModule) -> Any:
    """The copy of ``hparams`` that loggers are shown."""
    return module._hparams_initial


def training_loader(trainer: Trainer) -> Any:
    """The loader that ``fit`` was given, before the Trainer has wrapped it; None if there is none."""
    source = trainer.fit_loop._data_source
    return source.dataloader() if source.is_defined() else None


def wrap_training_loader(trainer: Trainer, wrap: Callable[[Callable[[], Any]], Any]) -> Any:
    """Replace the training loader with ``wrap(get_loader)``, where ``get_loader()`` gives the original one."""
    source = trainer.fit_loop._data_source
    source.instance = wrap(copy.copy(source).dataloader)
    return source.instance


def validation_loader(trainer: Trainer) -> Any:
    """The validation loader that ``fit`` was given, even if the Trainer will not validate; None if there is none."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    return source.dataloader() if source.is_defined() else None


def batches_trained(trainer: Trainer) -> int:
    """Training batches finished on this rank. Unlike ``global_step``, it does not count each optimizer's steps."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
