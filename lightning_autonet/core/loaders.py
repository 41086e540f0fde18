"""What can be learnt from a user's own loaders and data sets, without taking anything from them."""

import multiprocessing
import os
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import Trainer
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_autonet.core import private
from lightning_autonet.core.batches import images_in
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec

if TYPE_CHECKING:
    from lightning_autonet.core.sizing import Stated


class _Peeked:
    """A stream whose first batch has been looked at. It may not be able to start again, so that batch is put back."""

    def __init__(self, loader: DataLoader, again: Callable[[], Any]) -> None:
        rest = iter(loader)
        self.first, self.again = list(islice(rest, 1)), again
        self.started: Iterator[Any] | None = chain(self.first, rest)
        self.length = len(loader) if hasattr(loader.dataset, "__len__") else None

    def __iter__(self) -> Iterator[Any]:
        started, self.started = self.started, None
        yield from self.again() if started is None else started

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The stream has no length.")
        return self.length


def describe_own_loader(trainer: Trainer, known: DataSpec, stated: "Stated") -> DataSpec:
    """Fill in ``known`` from the user's training loader: sizes from its first batch, and classes from its data set."""
    loader = private.training_loader(trainer)
    if datamodule := getattr(getattr(loader, "sampler", None), "datamodule", None):  # one of our loaders, on its own
        return datamodule.spec
    spec = replace(known, num_classes=stated.num_classes or known.num_classes)
    if isinstance(loader, DataLoader) and not known.text:
        spec = _with_classes(spec, loader.dataset, stated.num_classes)
    if known.text or (stated.in_channels and stated.image_size) or not isinstance(loader, DataLoader | _Peeked):
        return spec
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
        loader = private.wrap_training_loader(trainer, lambda again, own=loader: _Peeked(own, again))  # type: ignore[misc]
    with seeded("first batch"):  # shuffling draws from the global stream
        first = loader.first if isinstance(loader, _Peeked) else list(islice(loader, 1))
    if not first or (images := images_in(first[0])) is None:
        return spec
    channels, height, width = images.shape[-3:]
    return replace(spec, in_channels=channels, image_size=(height, width))


def usable_workers(dataset: object, workers: int) -> int:
    """Return ``workers``, or 0 if they would be spawned (as on macOS and Windows) and the data cannot be pickled."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    try:
        if workers and method != "fork":
            with Path(os.devnull).open("wb") as nowhere:
                pickle.dump(dataset, nowhere)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        warnings.warn(
            f"The images are read without workers, since the data cannot be sent to them: {error}. For speed, "
            "replace lambdas and local functions with functions of a module.",
            stacklevel=1,
        )
        return 0
    return workers


def _with_classes(spec: DataSpec, dataset: Any, stated_count: int | None) -> DataSpec:
    indices: list[int] | None = None
    while isinstance(dataset, Subset):
        indices = [int(dataset.indices[index]) for index in indices or range(len(dataset))]
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None):
        return spec
    names = tuple(map(str, getattr(dataset, "classes", ())))
    if len(set(names)) == len(names) > 1 and stated_count in (None, len(names)):
        spec = replace(spec, num_classes=len(names), names=names)
    if (targets := getattr(dataset, "targets", None)) is not None and spec.num_classes:
        counts = Counter(
            str(int(t) if hasattr(t, "item") else t)
            for t in (targets if indices is None else map(targets.__getitem__, indices))
        )
        spec = replace(spec, class_counts=tuple(counts[str(label)] for label in range(spec.num_classes)))
    return spec
