"""How an image file becomes the tensor that a network takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from lightning_autonet.core.errors import InputError, require_at_least, require_between

ImageSize = int | tuple[int, int]
FramingName = Literal["crop", "pad", "squeeze"]
Interpolation = Literal["bilinear", "bicubic"]
MAX_SIDE = 4096


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    require_between(1, MAX_SIDE, image_size=height)
    require_between(1, MAX_SIDE, image_size=width)
    return height, width


def within(size: ImageSize, side: int | None) -> tuple[int, int]:
    """Return ``size``, or ``side`` × ``side`` if it exceeds that. ``side`` is what a network resizes images to."""
    return as_pair(size if side is None or max(as_pair(size)) <= side else side)


@dataclass(frozen=True)
class Preprocessing:
    """What is done to an image before a network gets it. State it for a model that trains on your own loaders.

    A checkpoint keeps it, so that ``classify`` and ``export`` treat new files as your transform treated the training
    images. The DataModules of this package record theirs without being asked.

    Args:
        mean: What your transform subtracts from each channel of pixels in [0, 1]. Leave it out if it does not.
        std: What your transform then divides each channel by.
        framing: How a picture gets the network's shape: "squeeze" it, "crop" its centre, or "pad" it with black.
        crop_share: The share of the side that a crop keeps: 0.875 for Resize(256) and CenterCrop(224).
        image_size: Side, or (height, width), that pictures are brought to. By default that of the training batches.
        value_range: The values that become 0 and 1, for images of more than eight bits.
        force_8_bit: Read any image as Pillow shows it: its first page, with 16 bits reduced to eight.
        interpolation: The antialiased filter that resizes a picture: "bilinear" or "bicubic".

    Example:
        For loaders that apply torchvision's ``Resize(256)``, ``CenterCrop(224)`` and ``Normalize(0.5, 0.25)``:

        >>> stated = Preprocessing(mean=(0.5,), std=(0.25,), framing="crop", crop_share=0.875, image_size=224)
        >>> model = RandWire(class_names=["cat", "dog"], preprocessing=stated)
        >>> model.spec.preprocessing.image_size
        (224, 224)
    """

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    framing: FramingName = "squeeze"
    crop_share: float = 1.0
    image_size: ImageSize | None = None
    value_range: tuple[float, float] | None = None
    force_8_bit: bool = False
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", None if self.image_size is None else as_pair(self.image_size))
        object.__setattr__(self, "value_range", self.value_range and tuple(self.value_range))  # JSON brings lists
        for field in ("mean", "std"):
            object.__setattr__(self, field, tuple(map(float, getattr(self, field))))
        for field, choices in (("framing", get_args(FramingName)), ("interpolation", get_args(Interpolation))):
            if getattr(self, field) not in choices:
                raise InputError(f"Unknown {field} {getattr(self, field)!r}. Choose from {', '.join(choices)}.")
        if len(self.mean) != len(self.std):
            raise InputError("Preprocessing needs as many values of std as of mean. Give one of each for a channel.")
        if self.crop_share != 1 and self.framing != "crop":
            raise InputError("crop_share goes with cropping. Set framing to crop.")
        require_at_least(1e-9, std=min(self.std, default=None))
        require_between(0.01, 1, crop_share=self.crop_share)


def are_plain_pixels(images: Tensor) -> bool:
    """Whether images look unnormalised: bytes, or floats in [0, 1] give or take the overshoot of resizing and noise."""
    return not images.is_floating_point() or not bool(((images < -0.2) | (images > 1.2)).any())
