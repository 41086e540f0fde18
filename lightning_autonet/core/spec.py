"""What a network knows about its data."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_autonet.core.devices import laid_out
from lightning_autonet.core.errors import InputError, require_between
from lightning_autonet.core.preprocessing import Preprocessing, as_pair
from lightning_autonet.core.split_record import SplitRecord, UnrecordedSplit, split_from_dict

MAX_INPUT_CHANNELS = 1024
MAX_CLASSES = 1_000_000
torch.fx.wrap("laid_out")


@dataclass(frozen=True)
class DataSpec:
    """The sizes that a network is built for, and the facts about the training data that are saved with it.

    A DataModule has one as ``spec``, and a module passes it to ``build_network``. For text, the image fields are
    unused.

    Args:
        num_classes: Number of classes, or of words. Zero if they are not known yet, or change with every episode.
        in_channels: Channels of an image.
        image_size: Height and width of an image.
        names: The classes, or the words, in the order of their labels.
        mean: Each channel's mean over the training images.
        std: Each channel's standard deviation.
        text: Whether the data is text.
        class_counts: How many training images each class has, or how often each word is in the training text.
        preprocessing: How a file becomes an input. None if the user's own loaders did something unknown.
        trained_size: Height and width of the training batches, if ``preprocessing`` is None.
        split: The record of which images were used for training, validation and testing.

    Example:
        >>> DataSpec(num_classes=10, in_channels=1, image_size=(28, 28)).example().shape
        torch.Size([1, 1, 28, 28])
        >>> ImageDataModule(root="photos").spec.names
        ('cat', 'dog')
    """

    num_classes: int = 0
    in_channels: int = 3
    image_size: tuple[int, int] = (32, 32)
    names: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    text: bool = False
    class_counts: tuple[int, ...] = ()
    preprocessing: Preprocessing | None = field(default_factory=Preprocessing)
    trained_size: tuple[int, int] | None = None
    split: SplitRecord | UnrecordedSplit | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", as_pair(self.image_size))
        object.__setattr__(self, "trained_size", self.trained_size and as_pair(self.trained_size))
        for name in ("names", "mean", "std", "class_counts"):  # JSON brings lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        require_between(0, MAX_CLASSES, num_classes=self.num_classes)
        require_between(1, MAX_INPUT_CHANNELS, in_channels=self.in_channels)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Rebuild a spec from what ``dataclasses.asdict`` made of it."""
        preprocessing = saved["preprocessing"] and Preprocessing(**saved["preprocessing"])
        fields: dict[str, Any] = saved | {"preprocessing": preprocessing, "split": split_from_dict(saved["split"])}
        return cls(**fields)

    @property
    def shape(self) -> tuple[int, int, tuple[int, int]]:
        return self.num_classes, self.in_channels, self.image_size

    def example(self) -> Tensor:
        """Return a batch of one blank image, or of one token, for finding a network's sizes."""
        if self.text:
            return torch.zeros(1, 1, dtype=torch.long)
        return torch.zeros(1, self.in_channels, *self.image_size)

    def halvings_to(self, side: int) -> int:
        """Count how often the image must be halved to come nearest to ``side`` × ``side`` pixels."""
        area, halvings = self.image_size[0] * self.image_size[1], 0
        while area > 2 * side**2 * 4**halvings:
            halvings += 1
        return halvings


class Normalize(nn.Module):
    """A network's first layer, which standardises each channel by the mean and deviation in a ``DataSpec``.

    The statistics are saved and exported with the weights, so callers just pass pixels in [0, 1], or bytes. A grey
    image is repeated over all channels. The output has the memory layout that is fastest on its device.

    Example:
        >>> normalize = Normalize(DataSpec(in_channels=1, mean=(0.5,), std=(0.25,)))
        >>> normalize(torch.ones(1, 1, 1, 1)).item()
        2.0
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.channels = spec.in_channels
        self.register_buffer("mean", torch.tensor(spec.mean or [0.0] * spec.in_channels).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(spec.std or [1.0] * spec.in_channels).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return laid_out(((as_floats(images, self.channels) - self.mean) / self.std).type_as(self.mean))


@torch.fx.wrap  # torch.fx must not trace into it, since it branches on its input
def as_floats(images: Tensor, channels: int) -> Tensor:
    if images.ndim != 4 or images.shape[1] not in (1, channels):
        raise InputError(
            f"The network takes images shaped [batch, {channels}, height, width], but got {list(images.shape)}. "
            "Convert the images, or build the network with another in_channels."
        )
    return images if images.is_floating_point() else images / 255
