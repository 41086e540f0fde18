"""The DataModule for few-shot learning."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_autonet.core.errors import InputError, require_at_least, require_between
from lightning_autonet.core.seeding import generator, seeded
from lightning_autonet.core.spec import DataSpec, ImageSize
from lightning_autonet.data.augment import Augmentation
from lightning_autonet.data.batches import BatchedDataModule, Batches, rank_and_world_size
from lightning_autonet.data.episodes import Episodes, EpisodeSampler
from lightning_autonet.data.images import workers_for
from lightning_autonet.data.imageset import ImageSet
from lightning_autonet.data.published import vinyals_split
from lightning_autonet.data.sources import ImageSource, SourceName

DEFAULT_WAYS = 5
EVALUATION_BATCH = 50  # episodes


class EpisodicDataModule(BatchedDataModule):
    """Few-shot episodes, with separate classes for training, validation and testing.

    A batch unpacks as ``support, support_labels, queries, query_labels``, each with the episode as its first axis.

    Args:
        dataset: "folder" for the class folders in ``root``, the name of a known set, or a Dataset of (image, label).
        root: The folder to read. Downloads go here too, or to ./data if it is not given.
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
        image_size: Side, or (height, width), that images are scaled and cropped to. By default their median size,
            at most 224 × 224 pixels.
        channels: 1 for grey or 3 for colour. By default 1 if every image is grey.
        augment: Random changes to training images.
        val_fraction: Share of the classes held out for validation, if the source has no such split.
        test_fraction: Share of the classes held out for testing, if the source has no such split.
        split_seed: Decides the splits and the evaluation episodes, which do not depend on the run's seed.
        max_memory_gb: Sets up to this size are decoded once and kept in memory; larger ones are streamed.
        num_workers: Processes that decode a streamed set. By default one per core, up to eight.
    """

    def __init__(
        self,
        dataset: SourceName | Dataset = "folder",
        root: str | Path | None = None,
        *,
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
        channels: int | None = None,
        augment: Augmentation = Augmentation(),
        val_fraction: float = 0.15,
        test_fraction: float = 0.2,
        split_seed: int = 0,
        max_memory_gb: float = 2.0,
        num_workers: int | None = None,
    ) -> None:
        super().__init__()
        self.more_test_settings = [(ways, shots) for ways, shots in more_test_settings or []]
        for ways, shots in [(n_way, n_shot), *self.more_test_settings]:
            require_at_least(2, n_way=ways, train_way=train_way)
            require_at_least(1, n_shot=shots, n_query=n_query, train_shot=train_shot, train_query=train_query)
        require_at_least(1, episodes_per_batch=episodes_per_batch, train_episodes=train_episodes)
        require_at_least(1, val_episodes=val_episodes, test_episodes=test_episodes)
        require_between(0, 0.9, val_fraction=val_fraction, test_fraction=test_fraction)
        self.source = ImageSource(dataset, root, val_dataset, test_dataset, image_size, channels, max_memory_gb)
        self.n_way, self.n_shot, self.n_query = n_way, n_shot, n_query
        self.train_way, self.train_shot, self.train_query = train_way, train_shot or n_shot, train_query or n_query
        self.episodes_per_batch = episodes_per_batch
        self.episode_counts = {"train": train_episodes, "val": val_episodes, "test": test_episodes}
        self.rotations = rotations
        self.augment = augment
        self.fractions = {"test": test_fraction, "val": val_fraction}
        self.split_seed = split_seed
        self.num_workers = num_workers
        self.splits: dict[str, ImageSet] = {}

    def load(self) -> DataSpec:
        splits = self._split_by_class(self.source.load())
        statistics = splits["train"].statistics()
        self.splits = {split: _with_rotations(pool) if self.rotations else pool for split, pool in splits.items()}
        for split in self.splits:
            self.samplers(split)  # refuses impossible episodes before any training is spent
        _, channels, height, width = splits["train"].pixels.shape
        return DataSpec(0, channels, (height, width), (), *statistics)

    def _split_by_class(self, splits: dict[str, ImageSet]) -> dict[str, ImageSet]:
        everything = splits["train"]
        if self.source.dataset == "omniglot":
            names = {split: [n for n in everything.names if vinyals_split(n) == split] for split in self.episode_counts}
            return {split: everything.with_classes(names[split]) for split in names}

        order = torch.randperm(len(everything.names), generator=generator(self.split_seed, "classes"))
        training = [everything.names[label] for label in order.tolist()]
        if isinstance(self.source.dataset, str):
            # A folder split for ordinary classification has no unseen classes, so its train folder is split anew.
            splits = {split: pool for split, pool in splits.items() if not set(pool.names) <= set(training)}
        for split, fraction in self.fractions.items():
            if split in splits or not fraction:
                continue
            count = max(round(fraction * len(order)), self.n_way or 2)
            if len(training) - count < 2:
                raise InputError(
                    f"{len(order)} classes are too few to hold out {count} for the {split} split and train on two. "
                    f"Add classes, lower n_way, or set {split}_fraction to 0."
                )
            splits[split], training = everything.with_classes(sorted(training[:count])), training[count:]
        splits["train"] = everything.with_classes(sorted(training))
        _require_disjoint(splits)
        return splits

    def samplers(self, split: str) -> list[EpisodeSampler]:
        """One sampler for each setting that is run on ``split``."""
        pool = self.splits[split]
        n_way = self.n_way or max(2, min(DEFAULT_WAYS, *(len(pool.names) for pool in self.splits.values())))
        if split == "train":
            ways = self.train_way or n_way
            return [EpisodeSampler(pool, split, ways, self.train_shot, self.train_query, self.order_seed)]
        settings = dict.fromkeys([(n_way, self.n_shot), *(self.more_test_settings if split == "test" else [])])
        return [EpisodeSampler(pool, split, ways, shots, self.n_query, self.split_seed) for ways, shots in settings]

    def train_dataloader(self) -> DataLoader:
        mean = torch.tensor(self.spec.mean)
        make = partial(_training_batch, self.samplers("train")[0], self.episodes_per_batch, self.augment, mean)
        count = math.ceil(self.episode_counts["train"] / self.episodes_per_batch)
        return self.training_loader(Batches(make, count), workers_for(self.splits["train"], self.num_workers))

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader | list[DataLoader]:
        return self._loader("test")

    predict_dataloader = test_dataloader

    def _loader(self, split: str) -> DataLoader | list[DataLoader]:
        self.setup()
        if split not in self.splits:
            return []
        samplers, episodes = self.samplers(split), self.episode_counts[split]
        # Each setting has a batch for every rank, so that all ranks report the same metrics.
        count = min(episodes, max(math.ceil(episodes / EVALUATION_BATCH), rank_and_world_size()[1]))
        return self.evaluation_loader(
            Batches(partial(_evaluation_batch, samplers, episodes, count), count * len(samplers))
        )


def _require_disjoint(splits: dict[str, ImageSet]) -> None:
    split_of: dict[str, str] = {}
    for split, pool in splits.items():
        for name in pool.names:
            if split_of.setdefault(name, split) != split:
                raise InputError(
                    f"Class {name!r} is in both the {split_of[name]} and the {split} split, but few-shot evaluation "
                    "needs unseen classes. Keep each class in one split, or give the training data alone."
                )


def _with_rotations(pool: ImageSet) -> ImageSet:
    _, _, height, width = pool.pixels.shape
    if height != width or not pool.in_memory:
        raise InputError("rotations needs square images that fit in memory. Set image_size to one small number.")
    pixels = torch.cat([pool.pixels[pool.rows].rot90(turns, (2, 3)) for turns in range(4)])
    labels = torch.cat([pool.labels + turns * len(pool.names) for turns in range(4)])
    names = tuple(f"{name}/rot{90 * turns:03}" for turns in range(4) for name in pool.names)
    return replace(pool, pixels=pixels, rows=torch.arange(len(labels)), labels=labels, names=names)


def _training_batch(
    sampler: EpisodeSampler, size: int, augment: Augmentation, mean: Tensor, number: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with seeded(*sampler.key, "batch", number):
        support, support_labels, queries, query_labels = sampler.draw(range(number * size, (number + 1) * size))
        support, queries = (augment(part.flatten(0, 1), mean).unflatten(0, (size, -1)) for part in (support, queries))
    return support, support_labels, queries, query_labels


def _evaluation_batch(samplers: list[EpisodeSampler], episodes: int, count: int, number: int) -> Episodes:
    setting, place = divmod(number, count)
    batch = samplers[setting].draw(range(place * episodes // count, (place + 1) * episodes // count))
    return replace(batch, is_main_setting=setting == 0)
