"""Reading a user's own torch Dataset of (image, label) pairs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import seeded
from lightning_autonet.data.sources.decoding import Picture, as_picture
from lightning_autonet.data.sources.listing import Listing

PROBES = 32


def read_item(key: tuple[Dataset, int]) -> Picture:
    """A PIL image, or a tensor [C, H, W] of bytes or floats. Arrays may have their channels last."""
    dataset, index = key
    image = dataset[index][0]
    if isinstance(image, Image.Image):
        return as_picture(image, f"number {index}")
    pixels = torch.tensor(image) if isinstance(image, np.ndarray) else image
    if not isinstance(pixels, torch.Tensor) or pixels.ndim not in (2, 3):
        raise InputError(f"Item {index} of the dataset does not start with an image. Return (image, label).")
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.shape[2] <= 4 < pixels.shape[0]:
        pixels = pixels.permute(2, 0, 1)
    return pixels if pixels.dtype == torch.uint8 else pixels.detach().float()


def list_datasets(datasets: Mapping[str, Dataset]) -> Listing:
    """List each split's Dataset. The classes keep the order of the training set's labels, not that of their names."""
    items = {split: _list_items(dataset) for split, dataset in datasets.items()}
    names = [_name(label) for listed in items.values() for label in sorted({label for _, label in listed})]
    return Listing.of(
        {split: [(key, _name(label)) for key, label in listed] for split, listed in items.items()},
        names=tuple(dict.fromkeys(names)),
        read=read_item,
        origins={split: f"{split}_dataset" for split in items if split != "train"},
    )


def _name(label: Any) -> str:
    return label[1] if isinstance(label, tuple) else str(label)


def _list_items(dataset: Any) -> list[tuple[tuple[Dataset, int], Any]]:
    """Each item's key and label. Labels come from ``targets`` where it is right, which spares decoding every image."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError("The dataset is empty or has no length. Give a map-style Dataset of (image, label) pairs.")
    targets = getattr(dataset, "targets", None)
    if (
        targets is None
        or len(targets) != len(dataset)
        or getattr(dataset, "target_transform", None)
        or any(_plain(targets[index]) != _plain(dataset[index][1]) for index in _probes(len(dataset)))
    ):
        targets = [dataset[index][1] for index in range(len(dataset))]
    labels = [_plain(target) for target in targets]
    # Separate ImageFolders number their classes separately, so only the names can be matched between them.
    classes = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    if classes is not None and len(set(classes)) == len(classes) and set(labels) <= set(range(len(classes))):
        labels = [(label, str(classes[label])) for label in labels]
    return [((dataset, index), label) for index, label in enumerate(labels)]


def is_random(dataset: Any) -> bool:
    """Whether reading an item twice gives two images, as with a random transform, which decoding once would freeze."""
    with seeded("probe"):
        return any(
            not np.array_equal(np.asarray(read_item((dataset, index))), np.asarray(read_item((dataset, index))))
            for index in _probes(len(dataset))
        )


def _probes(length: int) -> list[int]:
    return [probe * length // PROBES for probe in range(PROBES)]


def _plain(label: Any) -> Any:
    return label.item() if hasattr(label, "item") else label
