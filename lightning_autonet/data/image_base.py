"""What the two image DataModules share: from a source to split pixels, saying what was found on the way."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_autonet.core.console import counted, first_few, say
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.preprocessing import within
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.split_record import FINGERPRINT, ROLE_OF_SPLIT, UNKNOWN, SplitRecord, UnrecordedSplit
from lightning_autonet.data.batches import SPLITS, BatchedDataModule
from lightning_autonet.data.collection import ImageCollection
from lightning_autonet.data.labelled_images import LabelledImages
from lightning_autonet.data.pictures import Pictures
from lightning_autonet.data.scans import Scans
from lightning_autonet.data.sources.decoding import read_bytes
from lightning_autonet.data.sources.listing import Listing
from lightning_autonet.data.sources.source import ImageSource
from lightning_autonet.data.splits.copies import digest_of
from lightning_autonet.data.splits.identity import Identities, recorded
from lightning_autonet.data.transforms.augmentation import Augmentation
from lightning_autonet.data.transforms.preprocessor import Preprocessor

Rows = dict[str, np.ndarray]  # each split's places in the listing
EVALUATED = {"validate": "val", "test": "test"}
CLASSES_NAMED = 20


class ImageDataModuleBase(BatchedDataModule):
    """A subclass says how a listing is divided, and makes the splits from the pixels."""

    def __init__(
        self,
        source: ImageSource,
        augment: Augmentation,
        val_fraction: float,
        test_fraction: float,
        split_seed: int,
        num_workers: int | None,
        keep_on_device: bool,
    ) -> None:
        super().__init__()
        require_at_least(0, num_workers=num_workers)
        require_between(0, 0.9, val_fraction=val_fraction, test_fraction=test_fraction)
        self.source, self.augment = source, augment
        self.fractions, self.split_seed = {"test": test_fraction, "val": val_fraction}, split_seed
        self.num_workers, self.keep_on_device = num_workers, keep_on_device
        self.splits: dict[str, Any] = {}
        self.listing = Listing.of({})
        self.rows: Rows = {}
        self.evaluated: str | None = None  # the one split that matters, if the data was read to score a model
        self.notes: list[str] = []  # what was left out, and why
        self.scans: Scans | None = None  # set by a job whose stages would otherwise decode the images again
        self._sizes: tuple[tuple[int, int], ...] = ()  # the images' own size, and the one that they were read at
        # The input_side at the last reading, if a trained model set the size. The images' own size is then unknown.
        self._side_of_model: int | None = None
        self._said: set[str] = set()

    def has_wanted_size(self) -> bool:
        if self._side_of_model not in (None, self.input_side):
            return False
        return not self._sizes or within(self._sizes[0], self.input_side) == self._sizes[1]

    def _say(self, *lines: str) -> None:
        """Print only the lines that are new, since a job's stages may each read the data again."""
        say(*(line for line in lines if line not in self._said))
        self._said.update(lines)

    def classes_for(self, listing: Listing, model: DataSpec | None) -> tuple[str, ...]:
        """Return the class names in the order of their labels. ``model`` is given if they must be that model's."""
        return listing.names

    def divide(
        self, images: LabelledImages, known: Identities, record: SplitRecord | None, new_to: str | None
    ) -> tuple[Rows, list[str]]:
        """Return each split's rows, and notes on what was left out.

        ``record`` is a trained model's split. If ``new_to`` names a split, all that the model has not seen goes there.
        """
        raise NotImplementedError

    def make_splits(self, evaluated: LabelledImages, training: LabelledImages) -> None:
        raise NotImplementedError

    def record(self, images: np.ndarray, earlier: SplitRecord | None) -> SplitRecord:
        raise NotImplementedError

    def training_images(self, everything: LabelledImages) -> LabelledImages:
        return everything.subset(torch.from_numpy(self.rows["train"]))

    def load(self, model: DataSpec | None, stage: str) -> DataSpec:
        split = model.split if model else None
        if model is not None and isinstance(split, UnrecordedSplit):
            return self._load_unrecorded(model, stage)
        assert not isinstance(split, UnrecordedSplit)
        if model is not None and split is None and stage in EVALUATED:
            say("note: the model has no record of its training images, so none can be kept out of this split")
        if model and split and split.from_format_1 and stage != "finetune" and self._is_unchanged(model, split):
            return self._load(model, stage, None, format_1=True)
        return self._load(model, stage, split)

    def _load_unrecorded(self, model: DataSpec, stage: str) -> DataSpec:
        if spec := self.load_as_format_1(model, "test" if stage == "finetune" else stage):
            return self.load(replace(model, split=spec.split), stage) if stage == "finetune" else spec
        changed = "The checkpoint has format 1, which lists no images, and this is not the very data that it trained on"
        if stage not in EVALUATED:
            warnings.warn(f"{changed}. Any that it did train on may now be in the test.", stacklevel=1)
            return self._load(model, stage, None)
        if EVALUATED[stage] not in self.source.list(model.names).splits:
            raise InputError(
                f"{changed}, so they cannot be kept out of its test. Restore that data, or give a folder with new "
                f"images as {EVALUATED[stage]}/CLASS/image.png."
            )
        return self._load(model, stage, SplitRecord.of(np.empty(0, FINGERPRINT)))

    def load_as_format_1(self, model: DataSpec, stage: str) -> DataSpec | None:
        """Draw again the split of a format 1 checkpoint, which lists no images. Return None if this is not its data.

        The data counts as the model's own if the training images have the mean that the checkpoint stores.
        """
        assert isinstance(model.split, UnrecordedSplit)
        assert model.preprocessing is not None
        try:
            unread = self._divide_as_format_1(model)
            preprocessor = Preprocessor(model.preprocessing, model.in_channels, None, self.source.resized_crop)
            pictures = Pictures(self.listing.keys, preprocessor, self.listing.read)
            mean = model.split.mean and self.training_images(replace(unread, pixels=pictures)).describe().mean
        except InputError:
            return None
        if not np.allclose(mean, model.split.mean, rtol=0, atol=2e-5):
            return None
        if not mean:
            say("note: this fine-tuned checkpoint of format 1 lists no images. Its split holds only if none changed.")
        return self._load(model, stage, None, format_1=True)

    def _divide_as_format_1(self, model: DataSpec) -> LabelledImages:
        self.listing = self.source.list(format_1=True)
        unread = LabelledImages.of(torch.empty(0), self.listing.labels, self.classes_for(self.listing, model))
        self.rows, _ = self.divide(unread, Identities.all_new(len(self.listing)), None, None)
        return unread

    def _is_unchanged(self, model: DataSpec, record: SplitRecord) -> bool:
        """Whether dividing as format 1 did gives every file the role on record."""
        try:
            self._divide_as_format_1(model)
        except InputError:
            return False
        return self.listing.read is None and set(record.images[["digest", "role"]].tolist()) == {
            (digest_of(read_bytes(self.listing.keys[row])), ROLE_OF_SPLIT[split])
            for split, rows in self.rows.items()
            for row in rows.tolist()
        }

    def _load(self, model: DataSpec | None, stage: str, record: SplitRecord | None, format_1: bool = False) -> DataSpec:
        kept = None if stage == "finetune" else model  # the model whose classes and preprocessing the data must have
        self.evaluated = EVALUATED.get(stage)
        new_to = self.evaluated if record else None
        if not format_1:
            self.listing = self.source.list(model.names if model and stage in EVALUATED else ())
        listing = self.listing
        everything = LabelledImages.of(torch.empty(0), listing.labels, self.classes_for(listing, kept))
        collection = ImageCollection(self.source, listing, model, stage == "finetune", self.input_side)
        self._sizes = collection.own_size, within(collection.own_size, self.input_side)
        self._side_of_model = self.input_side if model and stage != "finetune" else None
        plan = None
        if record is None:  # report, or refuse, what the file names alone decide before the slow decoding
            self.rows, _ = self.divide(everything, Identities.all_new(len(listing)), None, None)
            plan = self._describe_split(None)
        self._say(self._describe_classes(), *filter(None, [plan]), collection.describe(), *_left_out(listing.notes))

        fingerprints = collection.scan(self.scans)
        known = Identities.all_new(len(listing)) if format_1 else Identities.of(fingerprints, record, listing.published)
        self.rows, notes = self.divide(everything, known, record, new_to)
        self.notes = [*listing.notes, *notes]
        final = self._describe_split(known if record else None)
        self._say(
            *_describe_copies(listing, known), *_left_out(notes), *([final] if final != plan else []), *self.remarks()
        )
        if new_to == "test" and not len(self.rows.get("test", ())):
            raise InputError(
                f"Nothing in {self.source.name} is left to test on. Give images that the model has not seen, "
                "and for few-shot episodes two or more new classes."
            )

        pixels = collection.pixels(torch.from_numpy(self.rows["train"]))
        evaluated, training = (replace(everything, pixels=own) for own in pixels)
        self.make_splits(evaluated, training)
        if model and stage in EVALUATED:
            spec = replace(model, in_channels=evaluated.pixels.shape[1], mean=(), std=())
        elif len(self.rows["train"]):
            spec = self.training_images(evaluated if self.source.train_transform else training).describe()
        else:
            raise InputError("No training images are left; see what was left out. Add some that the test lacks.")
        split = replace(self.record(recorded(fingerprints, self.rows, record), record), from_format_1=format_1)
        return replace(spec, preprocessing=collection.preprocessing, split=split)

    def _describe_classes(self) -> str:
        counts = Counter(self.listing.labels)
        if len(counts) <= CLASSES_NAMED:
            classes = ", ".join(f"{name} {counts[name]:,}" for name in self.listing.names)
        else:
            classes = f"{min(counts.values()):,} to {max(counts.values()):,} each ({first_few(self.listing.names)})"
        images = f"{counted(len(self.listing), 'image')} in {counted(len(counts), 'class')}"
        return f"data: {self.source.name}, {images}: {classes}"

    def _describe_split(self, known: Identities | None) -> str:
        """Say how large each split is and where it came from. ``known`` is given if a model's record decided it."""
        sizes = []
        for split in SPLITS:
            if len(rows := self.rows.get(split, np.empty(0, int))):
                given = self.listing.origins.get(split) if self.listing.splits[rows[0]] == split else None
                origin = given or ("the rest" if split == "train" else self._describe_origin(rows, known))
                sizes.append(f"{split} {self.describe_size(split)} ({origin})")
        return f"split: {', '.join(sizes)}"

    def _describe_origin(self, rows: np.ndarray, known: Identities | None) -> str:
        if self.listing.class_splits:
            return "as published"
        if known is None:
            return f"drawn with split_seed {self.split_seed}"
        new = int((known.roles[rows] == UNKNOWN).sum())
        if new == len(rows):
            return "all new to the model"
        return "by the model's record" + (f", with {counted(new, 'new image')}" if new else "")

    def describe_size(self, split: str) -> str:
        return f"{len(self.rows[split]):,}"

    def remarks(self) -> list[str]:
        """What else a user should know of the split."""
        return []

    def split_table(self) -> Iterator[tuple[str, str, str]]:
        """Each image's path, class and split."""
        splits = np.full(len(self.listing), "unused")
        for split, rows in self.rows.items():
            splits[rows] = split
        return zip(map(self.listing.name_of, range(len(splits))), self.listing.labels, splits.tolist(), strict=True)


def _left_out(notes: Iterable[str]) -> list[str]:
    return [f"left out: {note}" for note in notes]


def _describe_copies(listing: Listing, known: Identities) -> list[str]:
    pictures = len(np.unique(known.pictures))
    if pictures == len(listing):
        return []
    disputed = len(set(zip(known.pictures.tolist(), listing.labels, strict=True))) - pictures
    labels = f"; {disputed:,} of them under another label" if disputed else ""
    count = len(listing) - pictures
    repeat = "1 image repeats" if count == 1 else f"{count:,} images repeat"
    return [f"copies: {repeat} another{labels}. Copies never cross splits."]
