"""Labelling image files."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.data.transforms.preprocessor import Preprocessor as Framing
from lightning_autonet.deploy.inference import Classifier, Support


class Prediction(NamedTuple):
    path: str
    label: str
    probability: float


def classify(
    model: AutonetModule,
    images: str | Path | Iterable[str | Path],
    support: Support | None = None,
    batch_size: int = 32,
) -> Iterator[Prediction]:
    """Label images a batch at a time. Any that cannot be read are named in an error after all the others.

    Args:
        model: A trained RandWire, ENASRetrain or MatchingNetwork, or a MatchingNetwork with a pretrained backbone.
        images: A folder, which is searched at any depth; one file; or several files.
        support: Examples of the classes: a folder with one folder or one file per class, or each class's files by
            name. Without it, a RandWire or ENAS model chooses among the classes that it was trained on.
        batch_size: Images in memory at once.
    """
    require_at_least(1, batch_size=batch_size)
    files = _files(Path(images).expanduser()) if isinstance(images, str | Path) else map(str, images)
    return _predictions(Classifier(model, support), iter(files), batch_size, model.device)


def _files(path: Path) -> list[str]:
    files = [str(path)] if path.is_file() else files_under(path)
    if not files:
        raise InputError(f"There are no images at {path}. Check the path.")
    return files


def _predictions(
    classifier: Classifier, files: Iterator[str], batch_size: int, device: torch.device
) -> Iterator[Prediction]:
    problems: list[str] = []
    with ThreadPoolExecutor(DECODERS) as decoders:
        while batch := list(islice(files, batch_size)):
            results = list(zip(batch, decoders.map(partial(_read, classifier.framing), batch), strict=True))
            problems += [result for _, result in results if isinstance(result, str)]
            if readable := [(file, result) for file, result in results if not isinstance(result, str)]:
                pixels = torch.from_numpy(np.stack([pixels for _, pixels in readable])).to(device).permute(0, 3, 1, 2)
                probabilities, labels = classifier(pixels / 255).max(1)
                for (file, _), label, p in zip(readable, labels.tolist(), probabilities.tolist(), strict=True):
                    yield Prediction(file, classifier.names[label], p)
    if problems:
        raise InputError("\n".join([f"{len(problems)} image(s) got no label; all others did.", *problems[:10]]))


def _read(framing: Framing, file: str) -> np.ndarray | str:
    """The pixels, or what is wrong."""
    try:
        return framing(framing.open(file))
    except InputError as error:
        return str(error)
