"""Augmentation that works on a whole batch and draws anew for each image.

torchvision's transforms draw once for a batch, so they would have to run image by image.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_autonet.core.devices import sent_to
from lightning_autonet.core.errors import require_between


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training images. All are off by default, since any of them can change an image's class.

    Args:
        shift: Largest shift, as a share of the side. 0.125 is CIFAR's usual four pixels.
        flip: Mirror half of the images left to right.
        rotate: Largest rotation, in degrees.
        zoom: Largest change of scale along each axis, as a share.
        shear: Largest shear, as a slope.
        cutout: Side of one blanked square, as a share of the image's side.

    Example:
        >>> data = ImageDataModule(root="photos", augment=Augmentation(shift=0.125, flip=True))
        >>> images, labels = next(iter(data.train_dataloader()))
    """

    shift: float = 0.0
    flip: bool = False
    rotate: float = 0.0
    zoom: float = 0.0
    shear: float = 0.0
    cutout: float = 0.0

    def __post_init__(self) -> None:
        require_between(0, 0.9, shift=self.shift, zoom=self.zoom, shear=self.shear, cutout=self.cutout)
        require_between(0, 180, rotate=self.rotate)

    def __call__(self, images: Tensor, mean: Tensor) -> Tensor:
        """``images`` is float [N, C, H, W]. Blanks get ``mean`` [C], which normalisation turns into zero."""
        mean = _beside(images, mean)
        if self.flip:
            images = torch.where(_beside(images, torch.rand(len(images), 1, 1, 1) < 0.5), images.flip(3), images)
        if self.rotate or self.zoom or self.shear:
            images = self._warp(images)
        elif self.shift:
            images = self._shift(images, mean)
        return self._cut_out(images, mean) if self.cutout else images

    def _shift(self, images: Tensor, mean: Tensor) -> Tensor:
        """A shift by whole pixels, which does not blur."""
        count, channels, height, width = images.shape
        rows, columns = round(self.shift * height), round(self.shift * width)
        padded = mean.expand(count, height + 2 * rows, width + 2 * columns, channels).clone()
        padded[:, rows : rows + height, columns : columns + width] = images.permute(0, 2, 3, 1)
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)  # [N, top, left, H, W, C]
        top, left = torch.randint(2 * rows + 1, (count,)), torch.randint(2 * columns + 1, (count,))
        return windows[_beside(images, torch.stack([torch.arange(count), top, left])).unbind()].permute(0, 3, 1, 2)

    def _warp(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        angle, shear, zoom_x, zoom_y, shift_x, shift_y = torch.rand(6, count) * 2 - 1
        angle, shear = angle * math.radians(self.rotate), shear * self.shear
        zoom_x, zoom_y = 1 + zoom_x * self.zoom, 1 + zoom_y * self.zoom
        cos, sin = angle.cos(), angle.sin()
        aspect = height / width  # the grid runs from -1 to 1 along both sides
        matrix = torch.stack(
            [
                *(cos * zoom_x, (shear * cos - sin) * zoom_y * aspect, 2 * self.shift * shift_x),
                *(sin * zoom_x / aspect, (shear * sin + cos) * zoom_y, 2 * self.shift * shift_y),
            ],
            dim=1,
        )
        matrix = matrix.to(images.dtype)
        grid = F.affine_grid(_beside(images, matrix).view(count, 2, 3), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _cut_out(self, images: Tensor, mean: Tensor) -> Tensor:
        def band(side: int) -> Tensor:  # [N, side]
            length = round(self.cutout * side)
            offset = torch.arange(side) - torch.randint(side, (len(images), 1)) + length // 2
            return _beside(images, (offset >= 0) & (offset < length))

        square = band(images.shape[2])[:, None, :, None] & band(images.shape[3])[:, None, None, :]
        return torch.where(square, mean.view(-1, 1, 1), images)


def _beside(images: Tensor, drawn: Tensor) -> Tensor:
    """Move random draws to the images' device. They are made on the CPU, so that they are the same on any device."""
    return sent_to(images.device, drawn)
