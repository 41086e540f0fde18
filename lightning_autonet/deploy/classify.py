"""Labelling image files."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from lightning_autonet.core.console import counted
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.files import output_path
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import generator
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.embedding import naming
from lightning_autonet.deploy.inference import UNKNOWN, InferenceModel, require_support
from lightning_autonet.deploy.reading import Images, Support, image_files, support_examples
from lightning_autonet.deploy.review import Review
from lightning_autonet.matching.module import Attention
from lightning_autonet.matching.transduction import GROUP, transductive_logits


class _Triple(NamedTuple):
    path: str
    label: str
    probability: float


class Prediction(_Triple):
    """It unpacks as ``path, label, probability``. With a support set it also has a ``similarity``."""

    similarity: float | None = None


def classify(
    model: AutonetModule | None,
    images: Images,
    support: Support | None = None,
    batch_size: int = 32,
    *,
    transform: Transform | None = None,
    attention: Attention = "auto",
    reject_unknown: bool = False,
    transductive: bool = False,
    cache: str | Path | None = None,
    report: str | Path | None = None,
) -> Iterator[Prediction]:
    """Label image files, with a trained classifier or from a few examples of each class.

    Args:
        model: A trained RandWire, ENASRetrain or MatchingNetwork; a MatchingNetwork with a pretrained backbone; or
            None for the default backbone.
        images: A folder, which is searched at any depth; one file; or several files.
        support: Examples of the classes: a folder with one folder or one file per class, or each class's files by
            name. Without it, a RandWire or ENAS model chooses among the classes that it was trained on.
        batch_size: Images that are labelled together. The next batch is decoded meanwhile.
        transform: The evaluation transform that the model was trained with, if it was your own. It gets a PIL image,
            and takes the place of any stated mean and std.
        attention: "fitted" or "paper", in place of the model's own rule.
        reject_unknown: Give an empty label to an image that is unlike the examples.
        transductive: Let the images help to label each other. Labels then come only once all are read.
        cache: A folder in which to keep the model's output for each file.
        report: An HTML file to write once the last prediction has been taken.

    Returns:
        An iterator of ``(path, label, probability)``, which labels a batch at a time as it is read. With ``support``,
        each also has a ``similarity`` to the examples. Files that cannot be read are skipped, and named in an
        ``InputError`` after the last prediction.

    Example:
        >>> model = load("model.ckpt")
        >>> for path, label, probability in classify(model, "new_photos"):
        ...     print(path, label, probability)
        >>> sorted({label for _, label, _ in classify(model, "new_photos", support="examples")})
        ['fox', 'owl']
    """
    require_at_least(1, batch_size=batch_size)
    require_support(support, transductive=transductive, report=report)
    if transductive and attention == "paper":
        raise InputError("transductive always fits its attention. Leave out one of the two.")
    files: Iterable[str] = image_files(images)
    if report is not None:
        files = list(files)
        report = output_path(report, [*files, *(file for file, _ in support_examples(support or {}, quiet=True))])
    network = InferenceModel(
        model,
        support,
        transform,
        attention="fitted" if transductive else attention,
        reject_unknown=reject_unknown,
        batch_size=batch_size,
        cache=cache,
    )
    return _Labeller(network, transductive, report).predictions(files)


class _Labeller:
    def __init__(self, network: InferenceModel, transductive: bool, report: Path | None) -> None:
        self.network, self.support, self.transductive = network, network.support, transductive
        self.review = Review(self.support, report) if report and self.support else None
        self.problems: list[str] = []

    def predictions(self, files: Iterable[str]) -> Iterator[Prediction]:
        is_any_labelled = False
        for prediction in (self._together if self.transductive else self._each_alone)(files):
            is_any_labelled = True
            yield prediction
        if self.review and is_any_labelled:
            self.review.write(self.network.familiarity is not None, self.transductive, len(self.problems))
        if self.problems:
            others = "; all others did" if is_any_labelled else ""
            raise naming(f"{counted(len(self.problems), 'image')} got no label{others}.", self.problems)

    def _each_alone(self, files: Iterable[str]) -> Iterator[Prediction]:
        for paths, features in self.network.encoder.batches(files, self.problems):
            yield from self._labelled(paths, features)

    def _together(self, files: Iterable[str]) -> Iterator[Prediction]:
        """Label transductively, in groups that bound the memory. They are random, so that each is like the whole."""
        files = list(files)
        distinct = sorted(set(files))
        found: dict[str, Prediction] = {}
        order = torch.randperm(len(distinct), generator=generator("transductive"))
        groups = order.tensor_split(max(1, math.ceil(len(distinct) / GROUP)))
        for rows in tqdm(groups, unit=" groups", disable=len(groups) == 1 or None):
            if batches := list(self.network.encoder.batches([distinct[row] for row in rows.tolist()], self.problems)):
                paths = [path for batch in batches for path in batch.paths]
                features = torch.cat([batch.features for batch in batches])
                found.update(zip(paths, self._labelled(paths, features), strict=True))
        return (found[file] for file in files if file in found)

    def _labelled(self, paths: list[str], features: Tensor) -> Iterator[Prediction]:
        logits, support, familiarity = self.network.head(features), self.support, self.network.familiarity
        similarity = support.familiarity(features) if support else None
        is_kept = torch.ones(len(paths), dtype=torch.bool)
        if familiarity is not None and similarity is not None:
            is_kept = similarity >= familiarity.threshold
        if support and self.transductive and is_kept.any():  # strangers stay out of the graph
            rows = support.distinct
            logits[is_kept] = transductive_logits(support.features[rows], support.labels[rows], features[is_kept])
        probabilities = logits.softmax(1)
        if self.review and similarity is not None:
            self.review.add(paths, features, probabilities, similarity, is_kept)
        similarities = [None] * len(paths) if similarity is None else similarity.tolist()
        columns = (column.tolist() for column in (*probabilities.max(1), is_kept))
        for path, likeness, probability, label, kept in zip(paths, similarities, *columns, strict=True):
            prediction = Prediction(path, self.network.names[label] if kept else UNKNOWN, probability)
            prediction.similarity = likeness
            yield prediction
