"""Labelling image files."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lightning_autonet.core.console import counted
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.data.pictures import DECODERS
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.inference import InferenceModel
from lightning_autonet.deploy.reading import Reader, Support, UnfitTransform, as_batch, image_files

PROBLEMS_NAMED = 10


class Prediction(NamedTuple):
    path: str
    label: str
    probability: float


def classify(
    model: AutonetModule,
    images: str | Path | Iterable[str | Path],
    support: Support | None = None,
    batch_size: int = 32,
    *,
    transform: Transform | None = None,
) -> Iterator[Prediction]:
    """Label images a batch at a time. Any that cannot be read are named in an error after all the others.

    Args:
        model: A trained RandWire, ENASRetrain or MatchingNetwork, or a MatchingNetwork with a pretrained backbone.
        images: A folder, which is searched at any depth; one file; or several files.
        support: Examples of the classes: a folder with one folder or one file per class, or each class's files by
            name. Without it, a RandWire or ENAS model chooses among the classes that it was trained on.
        batch_size: Images in memory at once.
        transform: The evaluation transform that the model was trained with, if it was your own. It gets a PIL image,
            and takes the place of any stated mean and std.
    """
    require_at_least(1, batch_size=batch_size)
    files = image_files(images)
    return _predictions(InferenceModel(model, support, transform), files, batch_size, model.device)


def _predictions(
    network: InferenceModel, files: Iterator[str], batch_size: int, device: torch.device
) -> Iterator[Prediction]:
    problems: list[str] = []
    labelled = 0
    with ThreadPoolExecutor(1 if network.reader.preprocessor.transform else DECODERS) as decoders:
        while batch := list(islice(files, batch_size)):
            results = list(zip(batch, decoders.map(partial(_read, network.reader), batch), strict=True))
            problems += [result for _, result in results if isinstance(result, str)]
            if readable := [(file, result) for file, result in results if not isinstance(result, str)]:
                probabilities, labels = network(as_batch([pixels for _, pixels in readable], device)).max(1)
                labelled += len(readable)
                for (file, _), label, p in zip(readable, labels.tolist(), probabilities.tolist(), strict=True):
                    yield Prediction(file, network.names[label], p)
    if problems:
        summary = f"{counted(len(problems), 'image')} got no label{'; all others did' if labelled else ''}."
        more = [f"And {len(problems) - PROBLEMS_NAMED:,} more."] * (len(problems) > PROBLEMS_NAMED)
        raise InputError("\n".join([summary, *problems[:PROBLEMS_NAMED], *more]))


def _read(reader: Reader, file: str) -> np.ndarray | str:
    """The pixels, or what is wrong."""
    try:
        return reader(file)
    except UnfitTransform:
        raise
    except InputError as error:
        return str(error) if file in str(error) else f"{file}: {error}"
