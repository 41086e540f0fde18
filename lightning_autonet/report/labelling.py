"""The page that shows how a folder was labelled from examples."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_autonet.core.errors import InputError
from lightning_autonet.data.sources.decoding import in_eight_bits, read_picture
from lightning_autonet.report.estimate import Estimate
from lightning_autonet.report.html import image_uri, write_html

CLASSES_SHOWN, EXAMPLES_SHOWN, SUSPECTS_SHOWN = 40, 12, 12
SIDES = {"image": 144, "example": 72}


class Labelled(NamedTuple):
    path: str
    label: str
    probability: float
    runner_up: str
    runner_up_probability: float
    similarity: float
    attended: list[tuple[str, str]]  # examples and their classes


class ClassView(NamedTuple):
    name: str
    examples: list[str]
    labelled: int
    mean_probability: float | None
    surest: list[Labelled]
    least_sure: list[Labelled]


@dataclass(frozen=True)
class Labelling:
    classes: list[ClassView]
    estimate: Estimate
    worth_labelling: list[Labelled]
    rejected: list[Labelled]  # those nearest to being kept
    rejected_count: int
    threshold: float | None
    unreadable: int
    transductive: bool
    is_calibrated: bool


def write_labelling(path: Path, labelling: Labelling) -> None:
    classes = labelling.classes
    if len(classes) > CLASSES_SHOWN:
        classes = sorted(classes, key=lambda own: own.mean_probability or 2)[:CLASSES_SHOWN]
    write_html(
        path,
        "labelling.html",
        title="Labelling from examples",
        labelling=labelling,
        labelled=sum(own.labelled for own in labelling.classes),
        shown=classes,
        most_examples=EXAMPLES_SHOWN,
        suspects=labelling.estimate.suspects[:SUSPECTS_SHOWN],
        picture=cache(lambda file, kind: image_uri(_thumbnail(file, SIDES[kind]))),
        file_name=lambda file: Path(file).name,
    )


def _thumbnail(file: str, side: int) -> Image.Image:
    try:
        picture = read_picture(file, side)
    except InputError:  # it has gone since it was labelled
        return Image.new("L", (1, 1), 200)
    if not isinstance(picture, Image.Image):  # deep or many bands: the first three, or the first, at full contrast
        bands = np.nan_to_num(np.asarray(picture.movedim(0, 2) if isinstance(picture, Tensor) else picture, np.float32))
        bands = bands[..., :3] if bands.shape[2] >= 3 else bands[..., 0]
        picture = Image.fromarray((255 * (bands - bands.min()) / (np.ptp(bands) or 1)).astype(np.uint8))
    picture = in_eight_bits(picture)
    picture.thumbnail((side, side))
    return Image.fromarray(np.asarray(picture))  # without the file's metadata, such as where it was taken
