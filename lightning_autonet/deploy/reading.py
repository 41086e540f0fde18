"""Finding new image files, and reading them as a model's test images were read."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_autonet.core.console import printable
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.preprocessing import Preprocessing
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.data.collection import unknown_preprocessing
from lightning_autonet.data.pictures import stack
from lightning_autonet.data.sources.decoding import header_of
from lightning_autonet.data.sources.folders import list_support
from lightning_autonet.data.sources.listing import class_name
from lightning_autonet.data.sources.tree import read_tree
from lightning_autonet.data.transforms.preprocessor import Preprocessor, Transform

Images = str | Path | Iterable[str | Path]  # a folder, a file, or several files
Support = str | Path | Mapping[str, str | Path | Iterable[str | Path]]  # a folder, or each class's files


class UnfitTransform(InputError):
    """The user's transform gives the wrong size. Unlike an unreadable file, this stops the labelling at once."""


@dataclass(frozen=True)
class Reader:
    """From a file to pixels that only lack the normalisation, or to whatever the user's own transform gives."""

    preprocessor: Preprocessor
    may_resize: bool  # if nothing is known of the preprocessing, a transform has to give the network's size itself

    @classmethod
    def of(cls, spec: DataSpec, transform: Transform | None) -> "Reader":
        if spec.preprocessing is None and transform is None:
            raise unknown_preprocessing()
        known = spec.preprocessing or Preprocessing()
        settings = replace(known, image_size=known.image_size or spec.trained_size or spec.image_size, mean=(), std=())
        if transform is not None:  # which has done any cropping
            settings = replace(settings, crop_share=1.0)
        return cls(Preprocessor(settings, spec.in_channels, transform), spec.preprocessing is not None)

    def __call__(self, file: str) -> np.ndarray:
        picture = self.preprocessor.open(file)
        if self.may_resize:
            return self.preprocessor(picture, file)
        transformed = self.preprocessor.transformed(picture, file)
        if (size := header_of(transformed).size) != self.preprocessor.size:
            raise UnfitTransform(
                f"The transform makes {file} {size}, but the network was trained on {self.preprocessor.size}. Add the "
                "resizing that training had to it, or load the model with preprocessing=Preprocessing(image_size=...)."
            )
        return replace(self.preprocessor, transform=None)(transformed, file)


def as_batch(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    pixels = torch.from_numpy(stack(images)).to(device).permute(0, 3, 1, 2)
    return pixels if pixels.is_floating_point() else pixels / 255


def note(text: str) -> None:
    """Print to standard error, since standard output may be the table of labels."""
    print(printable(text), file=sys.stderr)


def image_files(images: Images) -> Iterable[str]:
    """A folder or a sequence gives a list. Any other iterable stays a stream, and is read as it is needed."""
    if not isinstance(images, str | Path):
        stream = map(os.path.expanduser, images)
        return list(stream) if isinstance(images, Sequence) else stream
    path = Path(images).expanduser()
    if path.is_file():
        return [str(path)]
    tree = read_tree(path) if path.is_dir() else None
    left_out = tree.note_other_files() if tree else []
    if tree is None or not tree.all_files:
        raise InputError(f"There are no images at {path}.{''.join(f' It has {n}.' for n in left_out)} Check the path.")
    for files in left_out:
        note(f"left out: {files}")
    return list(tree.all_files)


def support_examples(support: Support, quiet: bool = False) -> list[tuple[str, str]]:
    """Each example's file and class."""
    if isinstance(support, str | Path):
        examples, notes = list_support(Path(support).expanduser())
        for files in () if quiet else notes:
            note(f"left out of the support set: {files}")
    else:
        examples = []
        for name in sorted(support, key=str):
            given = support[name]
            if not (own := [given] if isinstance(given, str | Path) else list(given)):
                raise InputError(f"The support set has no examples of {name!r}. Add one, or remove the class.")
            examples += [(file, class_name(str(name))) for file in image_files(own)]
    if len({name for _, name in examples}) < 2:
        raise InputError("The support set needs two classes or more. Give one folder, or one file, per class.")
    return examples
