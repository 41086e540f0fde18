"""The images that tasks are drawn from, embedded once by the default backbone."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from benchmarks.common import unpacked
from lightning_autonet.core.files import replacing
from lightning_autonet.deploy.embedding import embed

TUNING_SHARE = 0.4  # of each TrashNet class. The defaults were chosen on these, so the benchmark leaves them out.
SETS = {  # the archive, its class folders, and how many classes and images of each are used
    "trashnet": ("trashnet-small.tar.xz", "trashnet", None, None),
    "cifar10": ("cifar10-jpeg.tar.xz", "test", None, 120),
    "tiny-imagenet": ("tiny-imagenet-100.tar.xz", "train", 40, 55),
}


@dataclass(frozen=True)
class Pool:
    features: Tensor
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        return type(self)(self.features[rows], self.labels[rows])

    def draw(self, shots: int, generator: torch.Generator) -> tuple[Self, Self]:
        """A support set, and all the other images as its queries."""
        order = torch.randperm(len(self.labels), generator=generator)
        is_example = torch.zeros(len(order), dtype=torch.bool)
        for label in self.labels.unique():
            is_example[order[self.labels[order] == label][:shots]] = True
        return self[is_example], self[~is_example]


def files_of(name: str, data: Path, work: Path, tuning: bool = False) -> list[list[Path]]:
    """Each class's files."""
    archive, inside, classes, each = SETS[name]
    folders = sorted((unpacked(data / archive, work) / inside).iterdir())
    lists = [sorted(folder.iterdir()) for folder in random.Random(0).sample(folders, classes or len(folders))]
    lists = [random.Random(0).sample(files, each or len(files)) for files in lists]
    ends = [round(TUNING_SHARE * len(files)) * (name == "trashnet") for files in lists]
    return [files[:end] if tuning else files[end:] for files, end in zip(lists, ends, strict=True)]


def pool_of(name: str, data: Path, work: Path, tuning: bool = False) -> Pool:
    kept = work / "labelling" / f"{name}{'-tuning' * tuning}.pt"
    if not kept.exists():
        lists = files_of(name, data, work, tuning)
        features = embed(None, [file for files in lists for file in files]).features
        labels = torch.tensor([label for label, files in enumerate(lists) for _ in files])
        with replacing(kept) as partial:
            torch.save([features, labels], partial)
    return Pool(*torch.load(kept))
