"""The settings that say where labelled images are, and how they are to be read."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import torch
from torch.utils.data import Dataset

from lightning_autonet.core.console import first_few
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.preprocessing import ImageSize, as_pair
from lightning_autonet.data.sources import datasets, embedded, published
from lightning_autonet.data.sources.downloads import DOWNLOAD_FOLDER
from lightning_autonet.data.sources.folders import list_folder
from lightning_autonet.data.sources.format1 import list_as_format_1
from lightning_autonet.data.sources.listing import Listing
from lightning_autonet.data.sources.tables import list_table, refuse_if_a_table_disagrees, tables_in
from lightning_autonet.data.sources.tree import read_tree
from lightning_autonet.data.transforms.preprocessor import Transform

SourceName = Literal["folder", "digits", "glyphs", "cifar10", "omniglot", "mini-imagenet"]
FramingChoice = Literal["auto", "crop", "pad", "squeeze"]


@dataclass(frozen=True, kw_only=True)
class ImageSource:
    """Where the images are and how to read them. ``ImageDataModule`` documents the fields."""

    dataset: str | Dataset
    root: str | Path | None
    labels: str | Path | None
    group_by: str | None
    val_dataset: Dataset | None
    test_dataset: Dataset | None
    image_size: ImageSize | None
    channels: int | None
    framing: FramingChoice
    train_transform: Transform | None
    eval_transform: Transform | None
    max_memory_gb: float
    resized_crop: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, channels=self.channels)
        if self.image_size is not None:
            as_pair(self.image_size)
        if self.framing not in get_args(FramingChoice):
            raise InputError(f"Unknown framing {self.framing!r}. Choose from {', '.join(get_args(FramingChoice))}.")
        if self.resized_crop and (self.framing in ("pad", "squeeze") or self.train_transform or self.eval_transform):
            raise InputError("resized_crop does its own framing. Leave out framing and the transforms, or it.")
        if isinstance(self.dataset, str) and (self.val_dataset is not None or self.test_dataset is not None):
            raise InputError(f"val_dataset and test_dataset go with a Dataset, not with {self.dataset!r}.")
        if self.root is not None and self.dataset in ("digits", "glyphs"):
            raise InputError(f"{self.dataset} is built in and has no root. To read {self.root}, use a folder preset.")
        if self.labels is not None and self.dataset != "folder":
            raise InputError("A table of labels goes with a folder of images. Use a folder preset.")
        if self.labels is None and self.group_by not in (None, "none", "auto", "folder"):
            raise InputError(f"group_by {self.group_by!r} is not auto, folder or none. For a column, give labels too.")

    @property
    def path(self) -> Path:
        return Path(self.root or (Path(self.labels).parent if self.labels else DOWNLOAD_FOLDER)).expanduser().absolute()

    @property
    def name(self) -> str:
        if not isinstance(self.dataset, str):
            return type(self.dataset).__name__
        return str(self.path) if self.dataset == "folder" else self.dataset

    def list(self, known_classes: Collection[str] = (), format_1: bool = False) -> Listing:
        """List the images, without decoding them. ``known_classes`` are those of a model that is to be evaluated."""
        if not isinstance(self.dataset, str):
            given = {"train": self.dataset, "val": self.val_dataset, "test": self.test_dataset}
            return datasets.list_datasets({split: part for split, part in given.items() if part is not None})
        if self.dataset in ("folder", "mini-imagenet") and self.root is None and self.labels is None:
            raise InputError("No folder of images was given. Set root, on the command line as --data.root DIR.")
        if self.dataset == "folder":
            return list_as_format_1(self.path) if format_1 else self._list_folder(known_classes)
        listing = self._list_published()
        origins = dict.fromkeys(set(listing.splits) - {"train"}, "as published")
        return replace(listing, published=True, origins=origins, groups=[None] * len(listing))

    def _list_folder(self, known_classes: Collection[str]) -> Listing:
        root, group_by = read_tree(self.path), None if self.group_by == "none" else self.group_by
        if self.labels is not None:
            return list_table(Path(self.labels).expanduser(), root, group_by)
        try:
            listing = list_folder(root, known_classes)
            if len(listing.names) < 2 and not known_classes:
                raise InputError(f"Classification needs two classes or more, but {root.path} has {listing.names}.")
        except InputError as error:
            if tables := tables_in(root):
                hint = f"If {first_few(tables)} has the labels, add --data.labels {tables[0]}"
                raise InputError(f"{error} {hint}") from error
            raise
        refuse_if_a_table_disagrees(root, listing)
        return listing if group_by else replace(listing, groups=[None] * len(listing))

    def _list_published(self) -> Listing:
        match self.dataset:
            case "digits" | "glyphs":
                images, classes = embedded.digits() if self.dataset == "digits" else embedded.glyphs()
                return Listing.of({"train": zip(images, classes, strict=True)}, read=torch.as_tensor)
            case "omniglot":
                drawings = Listing.of({"train": published.omniglot(self.path)}, read=published.read_drawing)
                return replace(drawings, class_splits={name: published.vinyals_split(name) for name in drawings.names})
            case "cifar10" if (self.path / "train").is_dir():
                return list_folder(read_tree(self.path))
            case "cifar10":
                return Listing.of(published.cifar10(self.path), read=torch.as_tensor)
            case "mini-imagenet":
                return Listing.of(published.mini_imagenet(self.path))
        raise InputError(f"Unknown dataset {self.dataset!r}. For a folder of your own, pass it as root.")
