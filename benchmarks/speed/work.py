"""What one side of a speed row is."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from lightning import LightningModule, Trainer
from torch.utils.data import TensorDataset

from benchmarks.common import DEVICE, ON_GPU

QUIET: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
PASSES_OVER_DATA = 10 if ON_GPU else 1  # a GPU ends one pass sooner than a Trainer starts
SETTINGS: dict[str, Any] = QUIET | {"limit_val_batches": 0, "devices": 1, "accelerator": DEVICE.type}


class Work(NamedTuple):
    run: Callable[[], object]
    macs: int = 0  # multiply-adds in one pass over the data, with a backward pass counted as two forward ones
    what: str = ""
    scale: float = 1.0  # what the time is multiplied by, where a run is a part of the row's work


Side = Callable[[bool], Work]  # of whether the size is the large one


def trainer(**settings: Any) -> Trainer:
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    settings.setdefault("max_epochs", PASSES_OVER_DATA)
    return Trainer(**SETTINGS | settings)


def fit(model: LightningModule, *data: Any) -> None:
    fitting = trainer()
    fitting.fit(model, *data)
    for optimizer in fitting.optimizers:  # or else each turn's state would pile up until garbage is next collected
        optimizer.state.clear()


def passes(loader: Iterable[Any]) -> Iterator[Any]:
    """As many batches as ``fit`` takes."""
    return chain.from_iterable(repeat(loader, PASSES_OVER_DATA))


def noise(count: int, classes: int, channels: int, side: int) -> TensorDataset:
    """Speed does not depend on what the images show."""
    return TensorDataset(torch.rand(count, channels, side, side), torch.arange(count) % classes)
