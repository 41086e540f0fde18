"""The DataModule for image classification."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.preprocessing import ImageSize
from lightning_autonet.core.seeding import generator, seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.split_record import SplitRecord
from lightning_autonet.data.batches import SPLITS, Batches, rank_and_world_size
from lightning_autonet.data.collection import ImageCollection
from lightning_autonet.data.image_base import ImageDataModuleBase, Rows
from lightning_autonet.data.labelled_images import LabelledImages, scaled
from lightning_autonet.data.pictures import workers_for
from lightning_autonet.data.sources.listing import Listing
from lightning_autonet.data.sources.source import FramingChoice, ImageSource, SourceName
from lightning_autonet.data.splits.by_image import SplitSettings, split_by_image
from lightning_autonet.data.splits.identity import Identities
from lightning_autonet.data.transfer import batch_of
from lightning_autonet.data.transforms.augmentation import Augmentation

MOST_PASSES_IN_AN_EPOCH = 4
# A class gets a note if it has under FEW validation images, and the commonest has HEAVY_IMBALANCE times as many.
FEW, HEAVY_IMBALANCE = 3, 5


class ImageDataModule(ImageDataModuleBase):
    """Labelled images for classification, from a folder, a known data set or your own Dataset.

    Batches are ``(images, labels)``, with pixels in [0, 1]; the model normalises them. Any split that the source lacks
    is drawn from its training images, and copies of one picture stay in one split.

    Args:
        dataset: "folder" for the class folders in ``root``, the name of a known set, or a Dataset of (image, label).
        root: The folder to read. Downloads go here too, or to ./data if it is not given.
        labels: A CSV table of the images in ``root`` and their labels, with optional split and group columns.
        group_by: Images of one group stay in one split: "folder" for a class's subfolders, a column of ``labels``,
            or "none". "auto" takes the subfolders, or a column such as "group", "patient_id" or "subject".
        val_dataset: Validation data to go with a Dataset; otherwise it is split off.
        test_dataset: Test data to go with a Dataset; otherwise it is split off.
        batch_size: Images per batch, on each device.
        min_epoch_images: An epoch of a smaller training set goes through it up to four times, so that a number of
            epochs that suits a large set also trains a small one well.
        image_size: Side, or (height, width), that images are brought to. By default their median size, at most
            224 × 224 pixels.
        framing: How a picture of another shape gets that size: "crop", "pad" or "squeeze". "auto" keeps all of it.
        channels: 1 for grey or 3 for colour. By default 1 if every image is grey.
        augment: Random changes to training images.
        train_transform: Your own transform of each training image, from a PIL image to one or to a tensor.
        eval_transform: The same for evaluation, and for training if there is no ``train_transform``.
        resized_crop: Train on random crops of the full-size images and evaluate on the centre, as for ImageNet.
        val_fraction: Share of each class held out for validation, if the source has no such split.
        test_fraction: Share of each class held out for testing, if the source has no such split.
        train_fraction: Share of each class's remaining images to train on, for quick studies.
        split_seed: Decides the splits, which do not depend on the run's seed.
        max_memory_gb: Sets up to this size are decoded once and kept in memory; larger ones are streamed.
        num_workers: Processes that decode a streamed set. By default one per core, up to eight.
        keep_on_device: Keep training images that are in memory on the training device, and augment them there.

    Example:
        >>> data = ImageDataModule(root="photos", image_size=32, batch_size=8)
        >>> data.spec.names
        ('cat', 'dog')
        >>> images, labels = next(iter(data.train_dataloader()))
        >>> images.shape
        torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self,
        dataset: SourceName | Dataset = "folder",
        root: str | Path | None = None,
        *,
        labels: str | Path | None = None,
        group_by: str | None = "auto",
        val_dataset: Dataset | None = None,
        test_dataset: Dataset | None = None,
        batch_size: int = 64,
        min_epoch_images: int = 0,
        image_size: ImageSize | None = None,
        framing: FramingChoice = "auto",
        channels: int | None = None,
        augment: Augmentation = Augmentation(),
        train_transform: Callable | None = None,
        eval_transform: Callable | None = None,
        resized_crop: bool = False,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        train_fraction: float = 1.0,
        split_seed: int = 0,
        max_memory_gb: float = 2.0,
        num_workers: int | None = None,
        keep_on_device: bool = False,
    ) -> None:
        source = ImageSource(
            dataset=dataset,
            root=root,
            labels=labels,
            group_by=group_by,
            val_dataset=val_dataset,
            test_dataset=test_dataset,
            image_size=image_size,
            channels=channels,
            framing=framing,
            train_transform=train_transform,
            eval_transform=eval_transform,
            max_memory_gb=max_memory_gb,
            resized_crop=resized_crop,
        )
        super().__init__(source, augment, val_fraction, test_fraction, split_seed, num_workers, keep_on_device)
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, min_epoch_images=min_epoch_images)
        require_between(0, 1, train_fraction=train_fraction)
        self.batch_size, self.min_epoch_images, self.train_fraction = batch_size, min_epoch_images, train_fraction
        self.units = np.empty(0, int)  # a number for each image, shared by its copies and its group

    @property
    def num_classes(self) -> int:
        return self.spec.num_classes

    def survey(self) -> DataSpec:
        """Estimate the image size and each class's training images quickly, from file names and a few headers."""
        listing = self.source.list()
        images = LabelledImages.of(torch.empty(0), listing.labels, self.classes_for(listing, None))
        settings = SplitSettings(self.fractions, self.train_fraction, self.split_seed)
        split = split_by_image(listing, images.labels.numpy(), settings, Identities.all_new(len(listing)), True, None)
        counts = images.subset(torch.from_numpy(split.rows["train"])).counts().tolist()
        reader = ImageCollection(self.source, listing, None, fine_tuning=False).preprocessor
        return DataSpec(len(counts), reader.channels, reader.size, class_counts=tuple(counts))

    def load(self, model: DataSpec | None, stage: str) -> DataSpec:
        spec, training = super().load(model, stage), self.splits["train"]
        counts = tuple(training.counts().tolist())
        if stage in ("fit", "finetune") and 0 in counts and model is None:
            raise InputError(
                f"Class {training.names[counts.index(0)]!r} has no training images left, since each has a copy in "
                "val or test. Add other images of it."
            )
        return replace(spec, num_classes=len(training.names), names=training.names, class_counts=counts)

    def classes_for(self, listing: Listing, model: DataSpec | None) -> tuple[str, ...]:
        if model is not None:
            return _classes_of_model(listing, model)
        trained = {name for name, split in zip(listing.labels, listing.splits, strict=True) if split == "train"}
        if untrained := [name for name in listing.names if name not in trained]:
            raise InputError(
                f"The {listing.splits[listing.labels.index(untrained[0])]} split has classes with no training images: "
                f"{first_few(untrained)}. Add training images, correct the names, or remove those classes."
            )
        if len(trained) < 2:
            raise InputError(f"Classification needs two classes or more, but the data has {listing.names}.")
        return listing.names

    def divide(
        self, images: LabelledImages, known: Identities, record: SplitRecord | None, new_to: str | None
    ) -> tuple[Rows, list[str]]:
        settings = SplitSettings(self.fractions, self.train_fraction, self.split_seed)
        groups_were_kept = record is None or record.grouped
        split = split_by_image(self.listing, images.labels.numpy(), settings, known, groups_were_kept, new_to)
        self.units = split.units
        return split.rows, split.notes

    def make_splits(self, evaluated: LabelledImages, training: LabelledImages) -> None:
        for split in SPLITS:
            images = (training if split == "train" else evaluated).subset(torch.from_numpy(self.rows[split]))
            # ENAS scores with batch statistics, which batches of a single class would distort.
            self.splits[split] = images.shuffled(self.split_seed)

    def record(self, images: np.ndarray, earlier: SplitRecord | None) -> SplitRecord:
        return SplitRecord.of(images, grouped=any(self.listing.groups) if earlier is None else earlier.grouped)

    def remarks(self) -> list[str]:
        listing, remarks = self.listing, []
        groups = {split: {listing.groups[row] for row in self.rows[split].tolist()} - {None} for split in SPLITS}
        if count := len(set.union(*groups.values())):
            shared = len(groups["train"] & groups["test"])
            kept = f"{shared:,} of them in both train and test" if shared else "each kept in one split"
            remarks.append(f"groups: {counted(count, 'group')}, such as subjects or sites, {kept} (see group_by)")
        pairs = {(group, name) for group, name in zip(listing.groups, listing.labels, strict=True) if group}
        if count and not (self.source.labels or listing.origins) and len(pairs) == count * len(listing.names):
            remarks.append(
                f"note: every class has the subfolders {first_few(sorted({group for group, _ in pairs}))}. If those "
                "are the real classes, put them at the top, or under train and test"
            )
        for split in filter(self.fractions.get, [self.evaluated] if self.evaluated else ("val", "test")):
            present = {listing.labels[row] for row in self.rows[split].tolist()}
            if absent := [name for name in listing.names if name not in present]:
                cause = "too few images, or too few groups for group_by" if count else "too few different images"
                given = split in listing.splits or self.evaluated
                remarks.append(f"note: {split} has none of {first_few(absent)}" + ("" if given else f" ({cause})"))
        counts = Counter(() if self.evaluated else (listing.labels[row] for row in self.rows["val"].tolist()))
        if rare := [name for name, n in counts.items() if n < FEW and n * HEAVY_IMBALANCE <= max(counts.values())]:
            remarks.append(
                f"note: val has fewer than {FEW} images of {first_few(rare)}, so the choice of the best checkpoint "
                "is partly luck. Add images, or raise val_fraction"
            )
        return remarks

    def train_dataloader(self) -> DataLoader:
        mean, images = torch.tensor(self.spec.mean), self.splits["train"]
        if self.keep_on_device and self.trainer:
            images = images.to(self.trainer.strategy.root_device)
        size = min(self.batch_size, len(images))
        is_raw = self.feeds_cuda and not images.in_memory
        make = partial(_training_batch, images, size, self.augment, mean, self.order_seed, is_raw)
        one_pass = len(images) // size
        count = max(one_pass, min(self.min_epoch_images // size, MOST_PASSES_IN_AN_EPOCH * one_pass))
        return self.training_loader(Batches(make, count), workers_for(images.in_memory, self.num_workers), is_raw)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("test")

    predict_dataloader = test_dataloader

    def _loader(self, split: str) -> DataLoader | list[DataLoader]:
        self.ensure_loaded()
        images = self.splits[split]
        if not len(images):
            return []
        count = min(len(images), max(math.ceil(len(images) / self.batch_size), rank_and_world_size()[1]))
        is_raw = self.feeds_cuda and not images.in_memory
        batches = Batches(partial(_evaluation_batch, images, count, is_raw), count)
        return self.evaluation_loader(batches, workers_for(images.in_memory, self.num_workers), is_raw)


def _classes_of_model(listing: Listing, model: DataSpec) -> tuple[str, ...]:
    """Return the model's classes, after checking that the data has no others. It may lack some of them."""
    numbers = tuple(map(str, range(model.num_classes)))
    if not model.names and not set(listing.names) <= set(numbers):
        if listing.read is not None and len(listing.names) == model.num_classes:
            return listing.names  # a Dataset numbers its own classes
        raise InputError(
            "The model was trained on your own loaders, and does not know which of its outputs is which class. "
            "State them in order, as class_names=[...] when you make or load it, or as --model.class_names."
        )
    if unknown := [name for name in listing.names if name not in (model.names or numbers)]:
        raise InputError(
            f"The model has {model.num_classes} classes and the data {len(listing.names)}, and it does not know "
            f"{first_few(unknown)}. Remove or rename those, or fine-tune it with init_from."
        )
    return model.names or numbers


@lru_cache(maxsize=2)
def _order(length: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(length, generator=generator(seed, "order", epoch))


def _training_batch(
    images: LabelledImages, size: int, augment: Augmentation, mean: Tensor, seed: int, is_raw: bool, number: int
) -> Any:
    epoch, place = divmod(number, len(images) // size)
    indices = _order(len(images), seed, epoch)[place * size : (place + 1) * size]
    with seeded(seed, "reading", number):  # the set may crop at random
        pixels = images.stored(indices)
    return batch_of(is_raw, partial(_augmented, augment, mean, seed, number), pixels, images.labels[indices])


def _augmented(
    augment: Augmentation, mean: Tensor, seed: int, number: int, pixels: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    with seeded(seed, "batch", number):
        return augment(scaled(pixels), mean), labels


def _evaluation_batch(images: LabelledImages, count: int, is_raw: bool, number: int) -> Any:
    """Make batch ``number`` of ``count``. Their sizes differ by one at most, so none is too small to normalise by."""
    indices = torch.arange(number * len(images) // count, (number + 1) * len(images) // count)
    return batch_of(is_raw, _as_floats, images.stored(indices), images.labels[indices])


def _as_floats(pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return scaled(pixels), labels
