"""A model whose answers the tests choose: an image's first pixel says which class it names, and how surely."""

from pathlib import Path

import numpy as np
import torch
from lightning import LightningDataModule
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import lightning_autonet as autonet
from lightning_autonet.core.sizing import Stated


class FirstPixel(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.classes, self.unused = classes, nn.Parameter(torch.zeros(1))

    def forward(self, images):
        red, green, blue = (images[:, :, 0, 0] * 255).round().long().T
        return nn.functional.one_hot(red + 256 * green, self.classes) * blue[:, None] / 10 + self.unused


class Scripted(autonet.SupervisedModule):
    kind = "Scripted"

    def build_network(self, spec):
        return FirstPixel(spec.num_classes)


def picture(answer, sureness, random):
    pixels = random.integers(0, 256, (8, 8, 3), dtype=np.uint8)
    pixels[0, 0] = answer % 256, answer // 256, sureness
    return pixels


def scripted_folder(answers, root="set"):
    """``answers`` has, for each class, the class that the model names for each test image. Later ones are surer."""
    random, names = np.random.default_rng(0), sorted(answers)
    for name, given in answers.items():
        for split, labels in (("train", [name] * 2), ("test", given)):
            Path(root, split, name).mkdir(parents=True, exist_ok=True)
            for number, label in enumerate(labels):
                pixels = picture(names.index(label), 10 + number % 200, random)
                Image.fromarray(pixels).save(Path(root, split, name, f"{number:03}.png"))
    return autonet.ImageDataModule(root=root, batch_size=7)


def scripted_loaders(truth, answers, **settings):
    """A user's own DataModule."""
    random = np.random.default_rng(0)
    images = torch.from_numpy(np.stack([picture(answer, 90, random) for answer in answers])).movedim(3, 1) / 255
    test = TensorDataset(images, torch.tensor(truth))
    return LightningDataModule.from_datasets(test_dataset=test, **{"batch_size": 64} | settings)


def with_classes(count):
    return Scripted(stated=Stated(num_classes=count))
