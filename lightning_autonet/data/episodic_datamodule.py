"""The DataModule for few-shot learning."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_autonet.core.console import counted
from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.preprocessing import ImageSize
from lightning_autonet.core.seeding import seeded
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.core.split_record import ROLE_OF_SPLIT, UNKNOWN, SplitRecord
from lightning_autonet.data.batches import Batches, rank_and_world_size
from lightning_autonet.data.episodes.blanks import Blanks, treebank_blanks
from lightning_autonet.data.episodes.sampling import Episodes, EpisodeSampler
from lightning_autonet.data.episodes.tasksets import TasksetSampler, is_taskset
from lightning_autonet.data.image_base import EVALUATED, ImageDataModuleBase, Rows
from lightning_autonet.data.labelled_images import LabelledImages, scaled
from lightning_autonet.data.pictures import workers_for
from lightning_autonet.data.sources.source import FramingChoice, ImageSource, SourceName
from lightning_autonet.data.splits.by_class import class_roles, split_by_class
from lightning_autonet.data.splits.identity import Identities
from lightning_autonet.data.transfer import batch_of
from lightning_autonet.data.transforms.augmentation import Augmentation

MAX_EPISODES_PER_BATCH = 4096
MAX_EVALUATION_EPISODES = 1_000_000
MAX_BATCH_VALUES = 2**30  # 4 GB of floats, before any layer has run
DEFAULT_WAYS = 5
EVALUATION_BATCH = 32  # episodes
NO_AUGMENTATION = Augmentation()
Sampler = EpisodeSampler | TasksetSampler


class EpisodicDataModule(ImageDataModuleBase):
    """Few-shot episodes, with separate classes for training, validation and testing.

    An episode is a small task: ``n_shot`` labelled examples of each of ``n_way`` classes, called the support set, and
    queries to label from them. A batch unpacks as ``support, support_labels, queries, query_labels``, each with the
    episode as its first axis.

    Args:
        dataset: "folder" for the class folders in ``root``, the name of a known set, a Dataset of (image, label),
            or a learn2learn Taskset. "ptb" is the paper's one-shot language task.
        root: The folder to read. Downloads go here too, or to ./data if it is not given.
        labels: A CSV table of the images in ``root`` and their labels, with an optional split column.
        val_dataset: Validation classes to go with a Dataset; otherwise they are split off.
        test_dataset: Test classes to go with a Dataset; otherwise they are split off.
        n_way: Classes per episode. By default 5, or fewer if a split has fewer.
        n_shot: Support examples per class.
        n_query: Queries per class.
        train_way: Classes per training episode, if not ``n_way``. More make each step teach more.
        train_shot: Support examples per class in training, if not ``n_shot``.
        train_query: Queries per class in training, if not ``n_query``.
        more_test_settings: Further (ways, shots) pairs that a test reports.
        episodes_per_batch: Training episodes per step, on each device.
        train_episodes: Episodes per epoch.
        val_episodes: Episodes per validation.
        test_episodes: Episodes per test, for each setting.
        rotations: Add each class's three quarter turns as new classes, after the split.
        image_size: Side, or (height, width), that images are brought to. By default their median size, at most
            224 × 224 pixels.
        framing: How a picture of another shape gets that size: "crop", "pad" or "squeeze". "auto" keeps all of it.
        channels: 1 for grey or 3 for colour. By default 1 if every image is grey.
        augment: Random changes to training images.
        train_transform: Your own transform of each training image, from a PIL image to one or to a tensor.
        eval_transform: The same for evaluation, and for training if there is no ``train_transform``.
        val_fraction: Share of the classes held out for validation, if the source has no such split.
        test_fraction: Share of the classes held out for testing, if the source has no such split.
        split_seed: Decides the splits and the evaluation episodes, which do not depend on the run's seed.
        max_memory_gb: Sets up to this size are decoded once and kept in memory; larger ones are streamed.
        num_workers: Processes that decode a streamed set. By default one per core, up to eight.
        keep_on_device: Keep training images that are in memory on the training device, and augment them there.

    Example:
        >>> data = EpisodicDataModule("glyphs", n_way=5, n_shot=1, n_query=3)
        >>> support, support_labels, queries, query_labels = next(iter(data.train_dataloader()))
        >>> support.shape, queries.shape
        (torch.Size([1, 5, 1, 28, 28]), torch.Size([1, 15, 1, 28, 28]))
    """

    def __init__(
        self,
        dataset: SourceName | Literal["ptb"] | Dataset = "folder",
        root: str | Path | None = None,
        *,
        labels: str | Path | None = None,
        val_dataset: Dataset | None = None,
        test_dataset: Dataset | None = None,
        n_way: int | None = None,
        n_shot: int = 1,
        n_query: int = 5,
        train_way: int | None = None,
        train_shot: int | None = None,
        train_query: int | None = None,
        more_test_settings: list[tuple[int, int]] | None = None,
        episodes_per_batch: int = 1,
        train_episodes: int = 100,
        val_episodes: int = 200,
        test_episodes: int = 2000,
        rotations: bool = False,
        image_size: ImageSize | None = None,
        framing: FramingChoice = "auto",
        channels: int | None = None,
        augment: Augmentation = NO_AUGMENTATION,
        train_transform: Callable | None = None,
        eval_transform: Callable | None = None,
        val_fraction: float = 0.15,
        test_fraction: float = 0.2,
        split_seed: int = 0,
        max_memory_gb: float = 2.0,
        num_workers: int | None = None,
        keep_on_device: bool = False,
    ) -> None:
        source = ImageSource(
            dataset=dataset,
            root=root,
            labels=labels,
            group_by=None,  # whole classes stay in one split
            val_dataset=val_dataset,
            test_dataset=test_dataset,
            image_size=image_size,
            channels=channels,
            framing=framing,
            train_transform=train_transform,
            eval_transform=eval_transform,
            max_memory_gb=max_memory_gb,
        )
        super().__init__(source, augment, val_fraction, test_fraction, split_seed, num_workers, keep_on_device)
        self.more_test_settings = [(ways, shots) for ways, shots in more_test_settings or []]
        for ways, shots in [(n_way, n_shot), *self.more_test_settings]:
            require_at_least(2, n_way=ways, train_way=train_way)
            require_at_least(1, n_shot=shots, n_query=n_query, train_shot=train_shot, train_query=train_query)
        require_at_least(1, train_episodes=train_episodes)
        require_between(1, MAX_EPISODES_PER_BATCH, episodes_per_batch=episodes_per_batch)
        require_between(1, MAX_EVALUATION_EPISODES, val_episodes=val_episodes, test_episodes=test_episodes)
        if dataset == "ptb" and (rotations or augment != NO_AUGMENTATION):
            raise InputError("Sentences cannot be rotated or augmented. Leave out rotations and augment.")
        self.n_way, self.n_shot, self.n_query = n_way, n_shot, n_query
        self.train_way, self.train_shot, self.train_query = train_way, train_shot or n_shot, train_query or n_query
        self.episodes_per_batch = episodes_per_batch
        self.episode_counts = {"train": train_episodes, "val": val_episodes, "test": test_episodes}
        self.rotations, self.is_text = rotations, dataset == "ptb"
        self._classes: dict[str, list[str]] = {}  # of each split

    def load(self, model: DataSpec | None, stage: str) -> DataSpec:
        if self.source.dataset == "ptb":
            blanks, vocabulary = treebank_blanks(self.source.root, self.split_seed)
            self.splits, spec = dict(blanks), DataSpec(len(vocabulary), names=vocabulary, text=True)
        elif is_taskset(self.source.dataset):
            given = {"train": self.source.dataset, "val": self.source.val_dataset, "test": self.source.test_dataset}
            self.splits = {split: taskset for split, taskset in given.items() if taskset is not None}
            if not all(map(is_taskset, self.splits.values())) or self.more_test_settings or self.rotations:
                raise InputError("A Taskset makes its own episodes. Give Tasksets only, without settings or rotations.")
            tasks = TasksetSampler(self.splits["train"], "statistics", self.train_shot, self.split_seed)
            spec = tasks.draw(range(8)).pool.describe()  # type: ignore[attr-defined]
        else:
            spec = super().load(model, stage)
            if stage not in EVALUATED:
                self._require_batch_to_fit(spec)
        for split in {EVALUATED[stage]} & self.splits.keys() if stage in EVALUATED else self.splits:
            for sampler in self.samplers(split):
                if isinstance(sampler, TasksetSampler):  # impossible episodes are refused before training is spent
                    sampler.draw([0])
        return spec

    def _require_batch_to_fit(self, spec: DataSpec) -> None:
        [sampler] = self.samplers("train")
        assert isinstance(sampler, EpisodeSampler)
        images = self.episodes_per_batch * sampler.n_way * (sampler.n_shot + sampler.n_query)
        if images * spec.in_channels * math.prod(spec.image_size) > MAX_BATCH_VALUES:
            raise InputError(
                f"A batch would have {images:,} images of {spec.image_size}, which take over 4 GB. "
                "Lower episodes_per_batch or image_size."
            )

    def divide(
        self, images: LabelledImages, known: Identities, record: SplitRecord | None, new_to: str | None
    ) -> tuple[Rows, list[str]]:
        roles = class_roles(self.listing, known, record)
        split = split_by_class(self.listing, self.fractions, self.n_way or 2, self.split_seed, known, roles, new_to)
        self._classes = split.names
        return split.rows, split.notes

    def describe_size(self, split: str) -> str:
        return f"{counted(len(self._classes[split]), 'class')} with {len(self.rows[split]):,} images"

    def make_splits(self, evaluated: LabelledImages, training: LabelledImages) -> None:
        self.splits = {}
        for split, names in self._classes.items():
            images = (training if split == "train" else evaluated).subset(torch.from_numpy(self.rows[split]))
            if len(names) >= 2 or split == "train":
                pool = images.with_classes(names)
                self.splits[split] = pool.with_rotations() if self.rotations else pool

    def record(self, images: np.ndarray, earlier: SplitRecord | None) -> SplitRecord:
        roles = dict(earlier.classes if earlier else {})
        for split, names in self._classes.items():
            roles |= {name: max(ROLE_OF_SPLIT[split], roles.get(name, UNKNOWN)) for name in names}
        return SplitRecord.of(images, classes=roles)

    def test_facts(self) -> dict[str, float]:
        if "test" not in self.splits or not isinstance(sampler := self.samplers("test")[0], EpisodeSampler):
            return {}
        pool = sampler.pool
        return {
            "test/classes": len(pool.names) // pool.turns,
            "test/count": len(pool) // pool.turns,
            "test/episodes": self.episode_counts["test"],
        }

    def class_names(self) -> dict[str, tuple[str, ...]]:
        """Return the names of each split's classes."""
        self.ensure_loaded()
        return {split: pool.names for split, pool in self.splits.items() if not is_taskset(pool)}

    def samplers(self, split: str) -> list[Sampler]:
        """Return a sampler for each setting of ways and shots that is run on ``split``, the main setting first."""
        pool, training = self.splits[split], split == "train"
        key = self.order_seed if training else self.split_seed
        if is_taskset(pool):
            return [TasksetSampler(pool, split, self.train_shot if training else self.n_shot, key)]
        sizes = [len(pool.names) for pool in self.splits.values() if len(pool.names) >= 2]
        n_way = self.n_way or max(2, min([DEFAULT_WAYS, *sizes]))
        if training:
            settings = [(self.train_way or n_way, self.train_shot, self.train_query)]
        else:
            pairs = dict.fromkeys([(n_way, self.n_shot), *(self.more_test_settings if split == "test" else [])])
            settings = [(ways, shots, self.n_query) for ways, shots in pairs]
        return [
            EpisodeSampler(
                pool.with_at_least(shots + queries) if isinstance(pool, Blanks) else pool,
                *(split, ways, shots, queries, key),
            )
            for ways, shots, queries in settings
        ]

    def train_dataloader(self) -> DataLoader:
        mean, [sampler] = torch.tensor(self.spec.mean), self.samplers("train")
        if self.keep_on_device and self.trainer and isinstance(pool := self.splits["train"], LabelledImages):
            sampler.pool = pool.to(self.trainer.strategy.root_device)  # type: ignore[union-attr]
        count = math.ceil(self.episode_counts["train"] / self.episodes_per_batch)
        in_memory = isinstance(sampler, EpisodeSampler) and sampler.pool.in_memory
        is_raw = self.feeds_cuda and not in_memory
        make = partial(_training_batch, sampler, self.episodes_per_batch, self.augment, mean, is_raw)
        return self.training_loader(Batches(make, count), workers_for(in_memory, self.num_workers), is_raw)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("test")

    predict_dataloader = test_dataloader

    def _loader(self, split: str) -> DataLoader | list[DataLoader]:
        self.ensure_loaded()
        if split not in self.splits:
            return []
        samplers, episodes = self.samplers(split), self.episode_counts[split]
        # Each setting has a batch for every rank, so that all ranks report the same metrics.
        count = min(episodes, max(math.ceil(episodes / EVALUATION_BATCH), rank_and_world_size()[1]))
        return self.evaluation_loader(
            Batches(partial(_evaluation_batch, samplers, episodes, count), count * len(samplers))
        )


def _training_batch(sampler: Sampler, size: int, augment: Augmentation, mean: Tensor, is_raw: bool, number: int) -> Any:
    episodes = sampler.draw(range(number * size, (number + 1) * size))
    if not isinstance(pool := episodes.pool, LabelledImages):
        return tuple(episodes)
    with nullcontext() if pool.in_memory else seeded(*sampler.key, "reading", number):  # the set may crop at random
        support, queries = (pool.stored(indices.flatten()) for indices in (episodes.support, episodes.queries))
    finish = partial(_augmented, augment, mean, (*sampler.key, "batch", number))
    return batch_of(is_raw, finish, support, episodes.support_labels, queries, episodes.query_labels)


def _augmented(augment: Augmentation, mean: Tensor, key: tuple[Any, ...], *parts: Tensor) -> tuple[Tensor, ...]:
    support, support_labels, queries, query_labels = parts
    with nullcontext() if augment == NO_AUGMENTATION else seeded(*key):
        support, queries = (augment(scaled(part), mean) for part in (support, queries))
    return (
        support.unflatten(0, support_labels.shape),
        support_labels,
        queries.unflatten(0, query_labels.shape),
        query_labels,
    )


def _evaluation_batch(samplers: list[Sampler], episodes: int, count: int, number: int) -> Episodes:
    setting, place = divmod(number, count)
    batch = samplers[setting].draw(range(place * episodes // count, (place + 1) * episodes // count))
    batch.is_main_setting = setting == 0
    return batch
