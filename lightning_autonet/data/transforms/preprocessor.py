"""Bringing a decoded picture to a network's size, channels and range."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.preprocessing import Preprocessing, as_pair
from lightning_autonet.data.sources.decoding import Picture, header_of, in_eight_bits, read_picture

Transform = Callable[[Any], Any]
TWELVE_BITS, SIXTEEN_BITS = 2**12 - 1, 2**16 - 1
LEAST_DECODED_SIDE = 64  # so that a picture's fingerprint hardly depends on the size that it is wanted at


@dataclass(frozen=True)
class Preprocessor:
    """Carries out a ``Preprocessing`` whose ``image_size`` is set."""

    settings: Preprocessing
    channels: int
    transform: Transform | None = None  # the user's own, which comes first
    random_crop: bool = False

    @cached_property
    def size(self) -> tuple[int, int]:
        assert self.settings.image_size is not None
        return as_pair(self.settings.image_size)

    @property
    def least_side(self) -> int | None:
        """The smallest side that a JPEG may be decoded at, with detail to spare. None asks for the full size."""
        least = max(self.size) * (2 if self.settings.crop_share == 1 else 4)
        if self.transform:
            return None
        return least if self.settings.force_8_bit else max(least, LEAST_DECODED_SIDE)

    def open(self, file: str) -> Picture:
        return read_picture(file, self.least_side, self.settings.force_8_bit)

    def __call__(self, picture: Picture, name: object = "An image") -> np.ndarray:
        """Return the network's input [H, W, C]: bytes, or floats that need no more scaling."""
        picture = self.transformed(picture, name)
        pixels = self._from_tensor(picture, name) if isinstance(picture, Tensor) else self._from_image(picture)
        if not self.settings.mean:
            return pixels
        mean, std = (np.array(values, np.float32) for values in (self.settings.mean, self.settings.std))
        return ((pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels) - mean) / std

    def transformed(self, picture: Picture, name: object) -> Image.Image | Tensor:
        """Scale the picture's values and apply the user's transform, which gets a PIL image if that loses nothing."""
        scaled = self._in_range(picture, name)
        if self.transform is None:
            return scaled
        if isinstance(scaled, Tensor) and scaled.dtype == torch.uint8 and len(scaled) in (1, 3):
            scaled = TF.to_pil_image(scaled)
        if isinstance(scaled, Image.Image):
            scaled = in_eight_bits(scaled).convert("RGB")  # as ImageFolder does
        result = self.transform(scaled)
        if isinstance(result, Tensor) and result.ndim == 3:
            return result.as_subclass(Tensor) if result.dtype == torch.uint8 else result.as_subclass(Tensor).float()
        if not isinstance(result, Image.Image):
            raise InputError(f"The transform gave a {type(result).__name__}. Return a PIL image or a tensor [C, H, W].")
        return result

    def _in_range(self, picture: Picture, name: object) -> Image.Image | Tensor:
        """Bring a picture to the training images' scale of values.

        Eight bits and the full range of sixteen convert into each other, as in a viewer. Any other mixture of depths
        has no common scale, and is refused.
        """
        value_range = self.settings.value_range
        if not isinstance(picture, np.ndarray):
            if value_range is None:
                return picture
            if not TWELVE_BITS < value_range[1] <= SIXTEEN_BITS:
                raise InputError(
                    f"{name} has eight bits, but the training images have values from {value_range[0]:g} to "
                    f"{value_range[1]:g}. Save all images at one depth."
                )
            image = in_eight_bits(picture if isinstance(picture, Image.Image) else TF.to_pil_image(picture))
            picture = np.atleast_3d(np.asarray(image)) * np.float32(257)
        if value_range is not None:
            low, high = value_range
            scaled = (picture.astype(np.float64) - low) / (high - low)
            return torch.from_numpy(scaled.astype(np.float32)).movedim(2, 0)
        if picture.dtype.kind == "f" or not TWELVE_BITS < picture.max() <= SIXTEEN_BITS:
            raise InputError(
                f"{name} has {picture.dtype} values from {picture.min():g} to {picture.max():g}, but the training "
                "images have eight bits. Save all images at one depth."
            )
        return torch.from_numpy((picture / 257).round().astype(np.uint8)).movedim(2, 0)

    def _from_image(self, picture: Image.Image) -> np.ndarray:
        if self.channels not in (1, 3):
            raise InputError(f"An image has 1 or 3 channels, but {self.channels} are needed. Convert the images.")
        image, size = in_eight_bits(picture), self.size[::-1]
        resample = Image.Resampling[self.settings.interpolation.upper()]
        if self.settings.framing == "pad" and not self.random_crop:
            image = ImageOps.pad(image.resize(self._padded_size(image)[::-1], resample), size)
        elif image.size != size or self.settings.crop_share < 1:
            top, left, height, width = self._box(image)
            image = image.resize(size, resample, box=(left, top, left + width, top + height))
        mode = "L" if self.channels == 1 else "RGB"
        return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(*self.size, self.channels)

    def _from_tensor(self, picture: Tensor, name: object) -> np.ndarray:
        if self.channels == 1 and bool((picture == picture[:1]).all()):
            picture = picture[:1]
        if len(picture) != self.channels and (len(picture), self.channels) != (1, 3):
            raise InputError(
                f"{name} has {len(picture)} channel(s), bands or pages, where {self.channels} are needed. "
                "Give all images the same number."
            )
        mode = InterpolationMode(self.settings.interpolation)
        if self.settings.framing == "pad" and not self.random_crop:
            picture = TF.center_crop(TF.resize(picture, list(self._padded_size(picture)), mode), list(self.size))
        elif (box := self._box(picture))[2:] != self.size or picture.shape[1:] != self.size:
            picture = TF.resized_crop(picture, *box, list(self.size), mode)
        return picture.expand(self.channels, -1, -1).permute(1, 2, 0).numpy()

    def _padded_size(self, picture: Picture) -> tuple[int, int]:
        height, width = header_of(picture).size
        scale = min(self.size[0] / height, self.size[1] / width)
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _box(self, picture: Any) -> tuple[int, int, int, int]:
        """Top, left, height and width. Cropping while resizing saves torchvision's second pass over the pixels."""
        if self.random_crop:
            return RandomResizedCrop.get_params(picture, scale=[0.08, 1.0], ratio=[3 / 4, 4 / 3])
        full_height, full_width = header_of(picture).size
        if self.settings.framing == "squeeze":
            return 0, 0, full_height, full_width
        scale = self.settings.crop_share * min(full_height / self.size[0], full_width / self.size[1])
        height, width = (max(1, round(side * scale)) for side in self.size)
        return (full_height - height) // 2, (full_width - width) // 2, height, width
