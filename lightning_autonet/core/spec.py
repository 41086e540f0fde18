"""What a network knows about its data."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError, require_between

ImageSize = int | tuple[int, int]
MAX_SIDE = 4096
MAX_INPUT_CHANNELS = 1024
MAX_CLASSES = 1_000_000


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


@dataclass(frozen=True)
class DataSpec:
    """The sizes that a network is built for, and the facts about the training data that travel with it.

    For text, ``num_classes`` is the vocabulary size, ``names`` are the words, and the image fields are unused.
    """

    num_classes: int = 0  # zero where the classes are not known yet, or change with every episode
    in_channels: int = 3
    image_size: tuple[int, int] = (32, 32)
    names: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    text: bool = False
    # How the data framed its pictures, for framing new ones alike. The network may be laid out for another size.
    shown_size: tuple[int, int] | None = None
    shown_share: float = 1.0  # of the side that a centred crop keeps

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", as_pair(self.image_size))
        object.__setattr__(self, "shown_size", self.shown_size and as_pair(self.shown_size))
        for field in ("names", "mean", "std"):  # JSON brings lists
            object.__setattr__(self, field, tuple(getattr(self, field)))
        require_between(0, MAX_CLASSES, num_classes=self.num_classes)
        require_between(1, MAX_INPUT_CHANNELS, in_channels=self.in_channels)
        for side in self.image_size:
            require_between(1, MAX_SIDE, image_size=side)

    @property
    def shape(self) -> tuple[int, int, tuple[int, int]]:
        return self.num_classes, self.in_channels, self.image_size

    def example(self) -> Tensor:
        """A batch of one blank image, or of one token."""
        if self.text:
            return torch.zeros(1, 1, dtype=torch.long)
        return torch.zeros(1, self.in_channels, *self.image_size)

    def halvings_to(self, side: int) -> int:
        """How often the image must be halved to come nearest to ``side`` × ``side`` pixels."""
        area, halvings = self.image_size[0] * self.image_size[1], 0
        while area > 2 * side**2 * 4**halvings:
            halvings += 1
        return halvings


class Normalize(nn.Module):
    """A network's first layer. It holds the training split's statistics, so callers pass pixels in [0, 1].

    A grey image broadcasts to all channels. The output is channels-last, which every later layer keeps.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(spec.mean or [0.0] * spec.in_channels).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(spec.std or [1.0] * spec.in_channels).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        channels = len(self.mean)
        if images.ndim != 4 or images.shape[1] not in (1, channels):
            raise InputError(
                f"The network takes images shaped [batch, {channels}, height, width], but got {list(images.shape)}. "
                "Convert the images, or build the network with another in_channels."
            )
        if not images.is_floating_point():
            images = images / 255
        return ((images - self.mean) / self.std).to(memory_format=torch.channels_last)
