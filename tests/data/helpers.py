from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lightning_autonet import ImageDataModule


def save(path, pixels, dtype="uint8", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.astype(dtype))).save(path, **options)
    return Path(path)


def photo(seed, size=(32, 32)):
    """Smooth colours, different for every seed."""
    coarse = np.random.default_rng(list(str(seed).encode())).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC)


def write_photos(*folders, each=5):
    return [save(f"{folder}/{n}.png", photo(f"{folder}/{n}", (8, 8))) for folder in folders for n in range(each)]


def loaded(root="set", **settings):
    data = ImageDataModule(root=root, **settings)
    data.setup()
    return data


def files_of(data, split):
    return {Path(path) for path, _, own in data.split_table() if own == split}


def pixels_of(data, file):
    """An image [C, H, W] as evaluation gets it."""
    pixels = data.splits["test"].pixels[torch.tensor([data.listing.keys.index(str(Path(file).absolute()))])][0]
    return pixels if pixels.is_floating_point() else pixels / 255


def contents(data):
    data.setup()
    return {split: (images.examples(torch.arange(len(images))), images.labels) for split, images in data.splits.items()}


def assert_same_data(first, second):
    torch.testing.assert_close(contents(first), contents(second), rtol=0, atol=0)
    assert first.spec == second.spec
