"""What a classifier's answers say about each class, and about pairs of classes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from lightning_autonet.core.metrics import effective_count, wilson
from lightning_autonet.report.evaluation import Predictions

MATRIX_CLASSES = 30  # beyond which a confusion matrix cannot be read
WORST_CLASSES = 20
CONFUSIONS_LISTED = 15


@dataclass(frozen=True)
class ClassFigures:
    name: str
    count: int
    hits: int
    answered: int  # how often the model named this class
    interval: tuple[float, float]  # of the recall
    taken_for: tuple[str, int] | None  # its commonest wrong answer

    @property
    def recall(self) -> float | None:
        return self.hits / self.count if self.count else None

    @property
    def precision(self) -> float | None:
        return self.hits / self.answered if self.answered else None


@dataclass(frozen=True)
class Confusion:
    truth: str
    label: str
    count: int
    out_of: int  # the images of the true class


class ClassAnalysis:
    """Each class's recall and confusions. It keeps only the pairs that occur, since a full matrix may be huge."""

    def __init__(self, predictions: Predictions) -> None:
        self.names = names = predictions.names
        self.pairs = Counter(zip(predictions.truth.tolist(), predictions.labels.tolist(), strict=True))
        self.counts = np.bincount(predictions.truth, minlength=len(names)).tolist()
        self.unanswered = int((predictions.confidence == 0).sum())  # a NaN output is stored as confidence 0
        self.confusions = [
            Confusion(names[truth], names[label], count, self.counts[truth])
            for (truth, label), count in sorted(self.pairs.items(), key=lambda pair: (-pair[1], pair[0]))
            if truth != label
        ]
        taken_for = {pair.truth: (pair.label, pair.count) for pair in reversed(self.confusions)}
        answered = np.bincount(predictions.labels, minlength=len(names)).tolist()
        members = np.split(np.argsort(predictions.truth), np.cumsum(self.counts)[:-1])
        is_right, units = predictions.is_right, predictions.units
        self.classes = [
            ClassFigures(
                *(name, len(own), self.pairs[label, label], answered[label]),
                *(_interval(is_right[own], units[own]), taken_for.get(name)),
            )
            for label, (name, own) in enumerate(zip(names, members, strict=True))
        ]

    @property
    def worst_first(self) -> list[ClassFigures]:
        """The classes that have test images."""
        return sorted((own for own in self.classes if own.count), key=lambda own: (own.recall, -own.count))

    def matrix(self) -> list[tuple[ClassFigures, list[int]]] | None:
        """A row of counts for each class that has test images; None if there are too many classes."""
        if len(self.names) > MATRIX_CLASSES:
            return None
        labels = range(len(self.names))
        return [(self.classes[row], [self.pairs[row, label] for label in labels]) for row in labels if self.counts[row]]


def _interval(is_right: np.ndarray, units: np.ndarray) -> tuple[float, float]:
    if not len(is_right):
        return 0.0, 1.0
    ends = wilson(float(is_right.mean()), effective_count(is_right, units))
    return ends["accuracy_low"], ends["accuracy_high"]
