"""Labelled images, held in memory or read on demand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from lightning_autonet.core.devices import sent_to
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.seeding import generator, seeded
from lightning_autonet.core.spec import DataSpec

STATISTICS_SAMPLE_PIXELS = 20_000_000
STATISTICS_PART_PIXELS = 250_000  # as floats, the whole sample would be the peak of a run's memory


class Pixels(Protocol):
    """A tensor [N, C, H, W], or something that reads its rows when asked."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


def scaled(images: Tensor) -> Tensor:
    """Bytes become floats in [0, 1]."""
    return images if images.is_floating_point() else images / 255


@dataclass(frozen=True)
class LabelledImages:
    """Some rows of ``pixels``, with a label each. Subsets share the pixels."""

    pixels: Pixels
    rows: Tensor
    labels: Tensor  # indices into names
    names: tuple[str, ...]
    turns: int = 1  # 4 if each class's three rotated copies follow as further classes

    @classmethod
    def of(cls, pixels: Pixels, classes: Sequence[str], names: Sequence[str] | None = None) -> Self:
        """All of ``pixels``, given each row's class by name."""
        names = tuple(names or sorted(set(classes)))
        label_of = {name: label for label, name in enumerate(names)}
        return cls(pixels, torch.arange(len(classes)), torch.tensor([label_of[name] for name in classes]), names)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.pixels, Tensor)

    def examples(self, indices: Tensor) -> Tensor:
        """Float images [n, C, H, W]."""
        return scaled(self.stored(indices))

    def stored(self, indices: Tensor) -> Tensor:
        """The images as they are kept, which is usually as bytes."""
        rows = self.rows[indices]
        if not isinstance(self.pixels, Tensor):
            return self.pixels[rows]
        by_pixel = self.pixels.permute(0, 2, 3, 1)  # in the order of memory, each image is one copy
        return by_pixel.index_select(0, sent_to(self.pixels.device, rows)).permute(0, 3, 1, 2)

    def to(self, device: torch.device) -> Self:
        """With its pixels on ``device``, if they are in memory."""
        return replace(self, pixels=self.pixels.to(device)) if isinstance(self.pixels, Tensor) else self

    def subset(self, indices: Tensor) -> Self:
        return replace(self, rows=self.rows[indices], labels=self.labels[indices])

    def shuffled(self, seed: int) -> Self:
        return self.subset(torch.randperm(len(self), generator=generator(seed, "shuffle")))

    def counts(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.names))

    def with_classes(self, names: Sequence[str]) -> Self:
        """The images of the classes in ``names``, labelled by their place there."""
        label_of = {name: label for label, name in enumerate(names)}
        labels = torch.tensor([label_of.get(name, -1) for name in self.names], dtype=torch.long)[self.labels]
        return replace(self, labels=labels, names=tuple(names)).subset(labels >= 0)

    def with_rotations(self) -> Self:
        _, _, height, width = self.pixels.shape
        if height != width or not self.in_memory:
            raise InputError("rotations needs square images that fit in memory. Set image_size to one small number.")
        upright = self.pixels[self.rows]
        pixels = upright.new_empty(4 * len(upright), *upright.shape[1:])
        for turns, part in enumerate(pixels.chunk(4)):
            part.copy_(upright.rot90(turns, (2, 3)))
        labels = torch.cat([self.labels + turns * len(self.names) for turns in range(4)])
        names = tuple(f"{name}/rot{90 * turns:03}" for turns in range(4) for name in self.names)
        return type(self)(pixels, torch.arange(len(labels)), labels, names, turns=4)

    def describe(self) -> DataSpec:
        """Return a spec with the images' sizes and each channel's mean and deviation. A large set is sampled."""
        _, channels, height, width = self.pixels.shape
        count = min(len(self), 1 + STATISTICS_SAMPLE_PIXELS // (height * width))
        sample, parts = self.shuffled(0), torch.arange(count).split(1 + STATISTICS_PART_PIXELS // (height * width))
        with seeded("statistics"):  # the set may crop at random
            of_parts = [torch.stack(torch.var_mean(sample.examples(part), (0, 2, 3), correction=0)) for part in parts]
        variances, means = torch.stack(of_parts).double().unbind(1)  # [parts, channels]
        sizes = torch.tensor([[len(part)] for part in parts])
        mean = (sizes * means).sum(0) / count
        squares = (sizes * (variances + (means - mean).square())).sum(0) * height * width
        std, mean = (squares / max(1, count * height * width - 1)).sqrt().float(), mean.float()
        statistics = tuple(mean.tolist()), tuple(torch.where(std > 0, std, 1).tolist())
        return DataSpec(0, channels, (height, width), (), *statistics)
