"""Validation batches by number, for rewards and derivation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import generator
from lightning_autonet.core.sizing import data_request
from lightning_autonet.data.batches import BatchedDataModule, Batches


def held_out_batches(loader: Any) -> Batches:
    """Turn a validation loader, or the first of several, into batches that can be fetched by number."""
    if isinstance(loader, list | tuple) and loader and isinstance(loader[0], DataLoader):
        loader = loader[0]
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, Batches):
        return loader.dataset
    if isinstance(loader, DataLoader) and loader.batch_size and not isinstance(loader.dataset, IterableDataset):
        # Validation data is usually sorted by class, and batch statistics of a single class would mislead.
        indices = torch.tensor(sorted(loader.sampler), dtype=torch.long)
        shuffled = indices[torch.randperm(len(indices), generator=generator("held out"))]
        parts = shuffled.tensor_split(len(loader)) if len(loader) else ()
        batches = Batches(partial(_collated, loader.dataset, loader.collate_fn, parts), len(parts))
    else:
        kept = list(loader or [])
        batches = Batches(kept.__getitem__, len(kept))
    if not len(batches):
        raise InputError(
            "ENAS takes its rewards from validation data, but there is none. Give it a validation split; "
            "if its groups are too few for one, set group_by to none."
        )
    return batches


def loaders_in(module: AutonetModule, training: Any, validation: Any, data: Any) -> tuple[Batches, Any]:
    """Return the held-out batches and the training loader from ``fit``'s arguments, after a search under ddp_spawn."""
    data = training if isinstance(training, LightningDataModule) else data
    if data is None and training is not None:
        return held_out_batches(validation), training
    if isinstance(data, BatchedDataModule):
        data.prepare_for(*data_request(module, "fit"))
    elif data is not None:
        data.setup("fit")
    source = module if data is None else data
    return held_out_batches(source.val_dataloader()), source.train_dataloader()


def _collated(dataset: Any, collate: Callable[[list], Any], parts: Sequence[torch.Tensor], number: int) -> Any:
    return collate([dataset[index] for index in parts[number].tolist()])
