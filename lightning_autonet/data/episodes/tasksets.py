"""Episodes from a learn2learn Taskset, which decides the ways, the examples and their transforms."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from numpy.random import seed as seed_numpy
from torch import Tensor

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import generator, seed_from
from lightning_autonet.data.episodes.sampling import Episodes
from lightning_autonet.data.labelled_images import LabelledImages


def is_taskset(dataset: object) -> bool:
    return hasattr(dataset, "task_transforms") and hasattr(dataset, "num_tasks")


class TasksetSampler:
    """Of each class in a task, ``n_shot`` examples are the support and the others are queries."""

    def __init__(self, taskset: Any, split: str, n_shot: int, key: int) -> None:
        self.taskset, self.n_shot, self.key = taskset, n_shot, (key, split)

    def draw(self, indices: Sequence[int]) -> Episodes:
        images = torch.stack([self._task(index) for index in indices])  # [episodes, ways, examples, C, H, W]
        count, ways, each = images.shape[:3]
        rows = torch.arange(count * ways * each).view(count, ways, each)
        labels = torch.arange(ways)[:, None].expand_as(rows)
        pool = LabelledImages(images.flatten(0, 2), rows.flatten(), labels.flatten(), tuple(map(str, range(ways))))
        noise = torch.stack([torch.rand(ways * self.n_shot, generator=generator(*self.key, i)) for i in indices])
        episodes = Episodes.of(pool, rows, self.n_shot, noise)
        episodes.knows_classes = False
        return episodes

    def _task(self, index: int) -> Tensor:
        endless = self.taskset.num_tasks < 0
        number = index if endless else index % self.taskset.num_tasks
        seed = seed_from(*self.key, number) % 2**32
        with isolate_rng(include_cuda=False):  # learn2learn draws from the global streams
            for set_seed in (random.seed, seed_numpy, torch.default_generator.manual_seed):
                set_seed(seed)
            # A Taskset remembers its tasks, which would make one depend on whoever drew it first.
            images, labels = self.taskset.get_task(self.taskset.sample_task_description())
        counts = labels.unique(return_counts=True)[1].tolist()
        if images.ndim != 4 or min(counts) != max(counts) or counts[0] <= self.n_shot:
            raise InputError(
                f"A task needs images [C, H, W], and equally many of each class, more than the {self.n_shot} shot(s), "
                f"but has {counts} shaped {list(images.shape[1:])}. Set its KShots to shots plus queries."
            )
        return images[labels.argsort(stable=True)].unflatten(0, (len(counts), -1))
