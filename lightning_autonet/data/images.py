"""The DataModule for image classification."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.seeding import generator, seeded
from lightning_autonet.core.spec import DataSpec, ImageSize
from lightning_autonet.data.augment import Augmentation
from lightning_autonet.data.batches import BatchedDataModule, Batches, rank_and_world_size
from lightning_autonet.data.decode import CENTRE_CROP_SHARE, DECODERS, Pictures
from lightning_autonet.data.imageset import ImageSet
from lightning_autonet.data.sources import ImageSource, SourceName


class ImageDataModule(BatchedDataModule):
    """Labelled images, in batches of ``(images, labels)`` with pixels in [0, 1]; the model normalises them.

    Args:
        dataset: "folder" for the class folders in ``root``, the name of a known set, or a Dataset of (image, label).
        root: The folder to read. Downloads go here too, or to ./data if it is not given.
        val_dataset: Validation data to go with a Dataset; otherwise it is split off.
        test_dataset: Test data to go with a Dataset; otherwise it is split off.
        batch_size: Images per batch, on each device.
        image_size: Side, or (height, width), that images are scaled and cropped to. By default their median size,
            at most 224 × 224 pixels.
        channels: 1 for grey or 3 for colour. By default 1 if every image is grey.
        augment: Random changes to training images.
        resized_crop: Train on random crops of the full-size images and evaluate on the centre, as for ImageNet.
        val_fraction: Share of each class held out for validation, if the source has no such split.
        test_fraction: Share of each class held out for testing, if the source has no such split.
        train_fraction: Share of each class's remaining images to train on, for quick studies.
        split_seed: Decides the splits, which do not depend on the run's seed.
        max_memory_gb: Sets up to this size are decoded once and kept in memory; larger ones are streamed.
        num_workers: Processes that decode a streamed set. By default one per core, up to eight.
        keep_on_device: Keep training images that are in memory on the training device, and augment them there.
    """

    def __init__(
        self,
        dataset: SourceName | Dataset = "folder",
        root: str | Path | None = None,
        *,
        val_dataset: Dataset | None = None,
        test_dataset: Dataset | None = None,
        batch_size: int = 64,
        image_size: ImageSize | None = None,
        channels: int | None = None,
        augment: Augmentation = Augmentation(),
        resized_crop: bool = False,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        train_fraction: float = 1.0,
        split_seed: int = 0,
        max_memory_gb: float = 2.0,
        num_workers: int | None = None,
        keep_on_device: bool = False,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, num_workers=num_workers)
        require_between(0, 0.9, val_fraction=val_fraction, test_fraction=test_fraction)
        require_between(0, 1, train_fraction=train_fraction)
        self.source = ImageSource(
            dataset, root, val_dataset, test_dataset, image_size, channels, max_memory_gb, resized_crop
        )
        self.batch_size = batch_size
        self.augment = augment
        self.fractions = {"test": test_fraction, "val": val_fraction}
        self.train_fraction = train_fraction
        self.split_seed = split_seed
        self.num_workers = num_workers
        self.keep_on_device = keep_on_device
        self.splits: dict[str, ImageSet] = {}

    @property
    def num_classes(self) -> int:
        return self.spec.num_classes

    def load(self) -> DataSpec:
        splits = self.source.load()
        names = splits["train"].names
        if len(names) < 2:
            raise InputError(f"Classification needs two classes or more, but the data has only {names[0]!r}.")
        for split, images in splits.items():
            if unknown := sorted(set(images.names) - set(names)):
                raise InputError(
                    f"The {split} split has classes with no training images: {', '.join(unknown[:5])}. "
                    "Add training images, correct the names, or remove those classes."
                )
        for split, fraction in self.fractions.items():
            if split not in splits:
                splits["train"], splits[split] = splits["train"].split(fraction, self.split_seed)
        splits["train"] = splits["train"].split(1 - self.train_fraction, self.split_seed)[0]
        if isinstance(pictures := splits["train"].pixels, Pictures) and self.source.resized_crop:
            splits["train"] = replace(splits["train"], pixels=pictures.randomly_cropped())
        # ENAS scores with batch statistics, which batches of a single class would distort.
        self.splits = {split: images.with_classes(names).shuffled(self.split_seed) for split, images in splits.items()}
        share = CENTRE_CROP_SHARE if self.source.resized_crop else 1.0
        return replace(splits["train"].describe(), num_classes=len(names), names=names, shown_share=share)

    def train_dataloader(self) -> DataLoader:
        mean, images = torch.tensor(self.spec.mean), self.splits["train"]
        if self.keep_on_device and self.trainer:
            images = images.to(self.trainer.strategy.root_device)
        size = min(self.batch_size, len(images))
        make = partial(_training_batch, images, size, self.augment, mean, self.order_seed)
        return self.training_loader(Batches(make, len(images) // size), workers_for(images.in_memory, self.num_workers))

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("test")

    predict_dataloader = test_dataloader

    def _loader(self, split: str) -> DataLoader | list[DataLoader]:
        self.setup()
        images = self.splits[split]
        if not len(images):
            return []
        count = min(len(images), max(math.ceil(len(images) / self.batch_size), rank_and_world_size()[1]))
        batches = Batches(partial(_evaluation_batch, images, count), count)
        return self.evaluation_loader(batches, workers_for(images.in_memory, self.num_workers))


def workers_for(in_memory: bool, asked: int | None) -> int:
    """A set in memory is quicker to slice than to pass between processes."""
    if in_memory:
        return 0
    return DECODERS if asked is None else asked


@lru_cache(maxsize=2)
def _order(length: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(length, generator=generator(seed, "order", epoch))


def _training_batch(
    images: ImageSet, size: int, augment: Augmentation, mean: Tensor, seed: int, number: int
) -> tuple[Tensor, Tensor]:
    epoch, place = divmod(number, len(images) // size)
    indices = _order(len(images), seed, epoch)[place * size : (place + 1) * size]
    with seeded(seed, "batch", number):
        return augment(images.examples(indices), mean), images.labels[indices]


def _evaluation_batch(images: ImageSet, count: int, number: int) -> tuple[Tensor, Tensor]:
    """Batches differ in size by one at most, so none is too small for batch statistics."""
    indices = torch.arange(number * len(images) // count, (number + 1) * len(images) // count)
    return images.examples(indices), images.labels[indices]
