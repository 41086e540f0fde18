"""Turns any source of labelled images into image sets of one size, by split."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.spec import MAX_SIDE, ImageSize, as_pair
from lightning_autonet.data import datasets, embedded, folders, published
from lightning_autonet.data.decode import (
    CENTRE_CROP_SHARE,
    Picture,
    Pictures,
    check_header,
    infer_framing,
    open_image,
    size_of,
)
from lightning_autonet.data.imageset import ImageSet

SourceName = Literal["folder", "digits", "glyphs", "cifar10", "omniglot", "mini-imagenet"]
DOWNLOAD_FOLDER = Path("data")
SIZE_SAMPLE = 32


@dataclass(frozen=True)
class ImageSource:
    dataset: str | Dataset
    root: str | Path | None
    val_dataset: Dataset | None
    test_dataset: Dataset | None
    image_size: ImageSize | None
    channels: int | None
    max_memory_gb: float
    resized_crop: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, channels=self.channels)
        for side in () if self.image_size is None else as_pair(self.image_size):
            require_between(1, MAX_SIDE, image_size=side)
        if isinstance(self.dataset, str) and (self.val_dataset is not None or self.test_dataset is not None):
            raise InputError(f"val_dataset and test_dataset go with a Dataset, not with {self.dataset!r}.")
        if self.root is not None and self.dataset in ("digits", "glyphs"):
            raise InputError(f"{self.dataset} is built in and has no root. To read {self.root}, use a folder preset.")

    def load(self) -> dict[str, ImageSet]:
        """The splits that the source has, ``train`` always among them. Each has the classes that occur in it."""
        read, items = self._list()
        training = items["train"]
        sample = [read(key) for key, _ in training[:: math.ceil(len(training) / SIZE_SAMPLE)]]
        framing = infer_framing(sample, self.image_size, self.channels)
        if self.resized_crop:
            framing = replace(framing, share=CENTRE_CROP_SHARE)
        bytes_each = framing(sample[0]).nbytes
        too_large = sum(map(len, items.values())) * bytes_each > self.max_memory_gb * 2**30
        changing = self.resized_crop or (not isinstance(self.dataset, str) and datasets.is_random(self.dataset))
        stream = too_large or changing
        from_files = read is open_image
        parallel = read in (open_image, published.read_drawing)  # a user's Dataset may not allow it

        pixels: dict[str, Pictures | Tensor] = {}
        for split, listed in items.items():
            pictures = Pictures(framing.open if from_files else read, [key for key, _ in listed], framing)
            pixels[split] = pictures if stream else pictures.decoded(parallel, size_of(sample[0]))
            if stream and from_files:
                for file in pictures.keys:
                    check_header(file)
        decoded = {split: p for split, p in pixels.items() if isinstance(p, Tensor)}
        if self.channels is None and framing.channels == 3 and decoded and all(map(_is_grey, decoded.values())):
            pixels = {split: p[:, :1].contiguous() for split, p in decoded.items()}
        return {split: _labelled(pixels[split], [label for _, label in listed]) for split, listed in items.items()}

    def _list(self) -> tuple[Callable[[Any], Picture], Mapping[str, list[tuple[Any, Any]]]]:
        """A function from key to picture, and each split's (key, label) pairs. A label may be (number, name)."""
        if not isinstance(self.dataset, str):
            given = {"train": self.dataset, "val": self.val_dataset, "test": self.test_dataset}
            return datasets.read_item, {split: datasets.list_items(d) for split, d in given.items() if d is not None}
        root = Path(self.root or DOWNLOAD_FOLDER).expanduser()
        match self.dataset:
            case "digits" | "glyphs":
                images, classes = embedded.digits() if self.dataset == "digits" else embedded.glyphs()
                return torch.as_tensor, {"train": list(zip(images, classes, strict=True))}
            case "omniglot":
                return published.read_drawing, {"train": published.omniglot(root)}
            case "cifar10" if not (root / "train").is_dir():
                return torch.as_tensor, published.cifar10(root)
            case "folder" | "mini-imagenet" if self.root is None:
                raise InputError("No folder of images was given. Set root, on the command line as --data.root DIR.")
            case "mini-imagenet":
                return open_image, published.mini_imagenet(root)
            case "folder" | "cifar10":
                return open_image, folders.list_splits(root)
        raise InputError(f"Unknown dataset {self.dataset!r}. For a folder of your own, pass it as root.")


def _is_grey(pixels: Tensor) -> bool:
    return all(bool((part == part[:, :1]).all()) for part in pixels.split(256))


def _labelled(pixels: Pictures | Tensor, labels: list[Any]) -> ImageSet:
    name_of = {label: label[1] if isinstance(label, tuple) else str(label) for label in sorted(set(labels))}
    return ImageSet.of(pixels, [name_of[label] for label in labels], list(name_of.values()))
