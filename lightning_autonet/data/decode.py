"""From image files and data set items to pixels of one size."""

import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.spec import ImageSize, as_pair

LARGEST_INFERRED_SIDE = 224
CENTRE_CROP_SHARE = 0.875  # 224 of 256
DECODERS = min(8, os.cpu_count() or 1)
THREADED_PIXELS = 200 * 200  # smaller images spend their time in Python, where threads only hinder each other
FORKED_IMAGES = 4096  # fewer are decoded before processes pay for themselves
Picture = Image.Image | Tensor


@contextmanager
def _opened(file: str | Path | IO[bytes], name: object = None) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {name or file} ({error}). Replace or remove it.") from error


def open_image(file: str | Path | IO[bytes], name: object = None, least_side: int | None = None) -> Image.Image:
    """With ``least_side``, a large JPEG is decoded at a smaller scale, which is several times as fast."""
    with _opened(file, name) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def check_header(file: str) -> None:
    """Refuse a file that is no image, or too large a one, without decoding it."""
    with _opened(file):
        pass


def size_of(picture: Picture) -> tuple[int, int]:
    return (picture.shape[1], picture.shape[2]) if isinstance(picture, Tensor) else picture.size[::-1]


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Grey or RGB, as a viewer would show it on a white page."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")


@dataclass(frozen=True)
class Framing:
    """Scales a picture to cover ``size``, and crops what sticks out."""

    size: tuple[int, int]
    channels: int
    share: float = 1.0  # of the picture's side that a centred crop keeps
    random_crop: bool = False

    def open(self, file: str | Path) -> Image.Image:
        """The image, with more detail than any crop of it needs."""
        return open_image(file, least_side=max(self.size) * (2 if self.share == 1 else 4))

    def __call__(self, picture: Picture) -> np.ndarray:
        """[H, W, C]: bytes, unless ``picture`` is a float tensor."""
        top, left, height, width = self._box(picture)
        if isinstance(picture, Tensor):
            if len(picture) not in (1, self.channels):
                raise InputError(f"An image has {len(picture)} channels, not {self.channels}. Convert the images.")
            fits = picture.shape[1:] == (height, width) == self.size
            pixels = picture if fits else TF.resized_crop(picture, top, left, height, width, list(self.size))
            return pixels.expand(self.channels, -1, -1).permute(1, 2, 0).numpy()
        if self.channels not in (1, 3):
            raise InputError(f"Image files have 1 or 3 channels, but channels is {self.channels}.")
        image = _in_eight_bits(picture).resize(
            self.size[::-1], Image.Resampling.BILINEAR, box=(left, top, left + width, top + height)
        )
        return np.asarray(image.convert("L" if self.channels == 1 else "RGB")).reshape(*self.size, self.channels)

    def _box(self, picture: Picture) -> tuple[int, int, int, int]:
        if self.random_crop:
            return RandomResizedCrop.get_params(picture, scale=[0.08, 1.0], ratio=[3 / 4, 4 / 3])
        full_height, full_width = size_of(picture)
        scale = self.share * min(full_height / self.size[0], full_width / self.size[1])
        height, width = (max(1, round(side * scale)) for side in self.size)
        return (full_height - height) // 2, (full_width - width) // 2, height, width


@dataclass(frozen=True)
class Pictures:
    """Pixels that are decoded when they are asked for."""

    read: Callable[[Any], Picture]
    keys: Sequence[Any]  # what `read` takes, such as paths
    framing: Framing

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.keys), self.framing.channels, *self.framing.size

    def __getitem__(self, rows: Tensor, /) -> Tensor:
        stacked = np.stack([self.framing(self.read(self.keys[row])) for row in rows.tolist()])
        return torch.from_numpy(stacked).permute(0, 3, 1, 2)

    def decoded(self, parallel: bool, file_size: tuple[int, int]) -> Tensor:
        """Everything, decoded a part at a time so that the peak is little above the result."""
        first = self[torch.arange(1)]
        pixels = torch.empty(self.shape, dtype=first.dtype, memory_format=torch.channels_last)
        parts = np.array_split(np.arange(len(pixels)), math.ceil(len(pixels) / 64))
        for rows, part in zip(parts, self._decode(parts, parallel, file_size), strict=True):
            pixels.numpy()[rows] = part.numpy()  # torch's copy would leave its threads spinning on the decoders' cores
        return pixels

    def _decode(self, parts: Sequence[Any], parallel: bool, file_size: tuple[int, int]) -> Iterator[Tensor]:
        if parallel and math.prod(file_size) > THREADED_PIXELS:
            with ThreadPoolExecutor(DECODERS) as threads:
                yield from threads.map(self.__getitem__, parts)
        elif parallel and len(self.keys) >= FORKED_IMAGES and _can_fork():
            # With its own context and generator, it neither fixes the start method nor draws from the global stream.
            apart: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
            yield from DataLoader(self, None, sampler=parts, num_workers=DECODERS, **apart)  # type: ignore[arg-type]
        else:
            yield from map(self.__getitem__, parts)

    def randomly_cropped(self) -> "Pictures":
        return replace(self, framing=replace(self.framing, random_crop=True))


def _can_fork() -> bool:
    """Processes that start any other way take seconds to import torch, and run the user's script again."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon


def infer_framing(sample: Sequence[Picture], image_size: ImageSize | None, channels: int | None) -> Framing:
    """Fill in what the user left open: the median size, scaled down to at most 224 × 224 pixels, and the channels."""
    if image_size is None:
        height, width = (statistics.median_low(sides) for sides in zip(*map(size_of, sample), strict=True))
        scale = min(1.0, LARGEST_INFERRED_SIDE / math.sqrt(height * width))
        image_size = max(1, round(height * scale)), max(1, round(width * scale))
    if channels is None:
        channels = max(len(picture) if isinstance(picture, Tensor) else 3 for picture in sample)
    return Framing(as_pair(image_size), channels)
