"""One module of each kind, at about its preset's size and with no dropout, and noise to train it on."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import TensorDataset

import lightning_autonet as autonet
from lightning_autonet.core.module import AutonetModule

AUGMENT = autonet.Augmentation(shift=0.1, flip=True)
CELL = autonet.RecurrentSpace(7, 200, 0.0, 0.0, 0.0, 0.0)
SEARCH: dict[str, Any] = {"uniform_warmup": 0, "controller_updates": 1, "controller_every": 5}
SEARCH["controller"] = autonet.ControllerSettings(lr=0, bias_lr=0)  # so that every device draws the same children
Job = tuple[AutonetModule, LightningDataModule]


def _noise(count: int, classes: int, channels: int, side: int) -> TensorDataset:
    pixels = torch.randint(256, (count, channels, side, side), dtype=torch.uint8)
    return TensorDataset(pixels, torch.arange(count) % classes)


def _images(side: int, batch: int, **settings: Any) -> autonet.ImageDataModule:
    images = _noise(12 * batch, 4, 3, side)
    return autonet.ImageDataModule(images, batch_size=batch, augment=AUGMENT, test_fraction=0, **settings)


def _episodes(side: int, batch: int, **settings: Any) -> autonet.EpisodicDataModule:
    images, shift = _noise(1000, 50, 1, side), autonet.Augmentation(shift=0.1)
    splits: dict[str, Any] = {"val_fraction": 0, "test_fraction": 0}
    return autonet.EpisodicDataModule(images, n_way=batch, n_query=5, augment=shift, **splits, **settings)


def _text(window: int, batch: int) -> autonet.TextDataModule:
    words = torch.randint(1000, (2500, 10)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "text.txt")).write_text("\n".join(" ".join(f"w{n}" for n in line) for line in words))
        data = autonet.TextDataModule(root=file, batch_size=batch, window=window)
        data.setup()
    return data


def _cell(**settings: Any) -> autonet.ENASRetrain:
    return autonet.ENASRetrain("enas-ptb", build_with=CELL.settings() | {"nodes": 12}, **settings)


def _cells(**settings: Any) -> autonet.ENASRetrain:
    sizes = {"layers": 3, "channels": 16, "dropout": 0.0, "drop_path": 0.0, "auxiliary": False}
    return autonet.ENASRetrain("enas-micro", build_with=sizes, **settings)


def _search(space: autonet.SearchSpace) -> Callable[..., AutonetModule]:
    return lambda **settings: autonet.ENASSearch(space, **SEARCH, **settings)


# Each module's maker, its data's maker, the side of an image or a window's length, and the batch or the ways.
JOBS: dict[str, tuple[Callable[..., AutonetModule], Callable[..., LightningDataModule], int, int]] = {
    "randwire": (lambda **settings: autonet.RandWire(channels=32, nodes=12, **settings), _images, 32, 64),
    "randwire-224": (lambda **settings: autonet.RandWire(regime="small", **settings), _images, 224, 64),
    "micro-retrain": (_cells, _images, 32, 64),
    "text-retrain": (_cell, _text, 35, 32),
    "matching": (lambda **settings: autonet.MatchingNetwork(full_context=True, **settings), _episodes, 28, 20),
    "micro-search": (_search(autonet.MicroSpace(2, 12, 3, dropout=0.0, drop_path=0.0)), _images, 32, 64),
    "macro-search": (_search(autonet.MacroSpace(6, 24, 0.0)), _images, 32, 64),
    "text-search": (_search(CELL), _text, 35, 32),
    "pretrained-search": (_search(autonet.PretrainedSpace(pretrained=False, max_size=64)), _images, 64, 32),
}


def make_job(name: str, batch: int | None = None, data: dict[str, Any] | None = None, **settings: Any) -> Job:
    """The same weights and batches every time."""
    torch.manual_seed(0)
    make_module, make_data, side, usual_batch = JOBS[name]
    return make_module(**settings), make_data(side, batch or usual_batch, **data or {})
