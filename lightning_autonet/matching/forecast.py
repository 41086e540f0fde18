"""What a support set can say of how well it will label new images, by labelling each example from the others."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_autonet.core.metrics import wilson
from lightning_autonet.matching.fitted import FOLDS, Rule, held_out

INDEPENDENT_SHARE = 0.7  # examples label each other, so their errors tell less than as many independent ones
LEARNING_EXPONENT = 0.4  # errors fall about as this power of the number of examples
SURE, UNLIKELY = 0.7, 0.1  # an example is suspect if another class is this probable, and its own no more than that


@dataclass(frozen=True)
class Forecast:
    """The probabilities that examples got while they were held out. A class's only example is never held out."""

    examples: Tensor
    labels: Tensor
    probabilities: Tensor  # [examples, classes]

    @classmethod
    def of(cls, examples: Tensor, labels: Tensor, fit: Callable[[Tensor, Tensor], Rule]) -> "Forecast | None":
        """Cross-validate ``fit``, or return None if each class has one example. ``examples`` are whatever it takes."""
        if len(labels) == len(labels.unique()):
            return None
        rows, logits = held_out(examples, labels, fit, len(labels))
        return cls(examples[rows], labels[rows], logits.softmax(1))

    @property
    def guesses(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def counts(self) -> Tensor:
        return self.labels.bincount(minlength=self.probabilities.shape[1])

    @property
    def hits(self) -> Tensor:
        return self.labels[self.guesses == self.labels].bincount(minlength=self.probabilities.shape[1])

    @property
    def accuracy(self) -> float:
        """The mean of the classes' recalls, since a class's number of examples says nothing of how common it is."""
        return float((self.hits.double() / self.counts).nanmean())

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval. Its upper end is raised, since each fold had fewer examples than the final rule."""
        counts = self.counts[self.counts > 0].float()
        ends = wilson(self.accuracy, INDEPENDENT_SHARE * len(counts) ** 2 / float((1 / counts).sum()))
        kept = float((1 - 1 / counts.clamp(max=FOLDS)).mean())
        return ends["accuracy_low"], 1 - (1 - ends["accuracy_high"]) * kept**LEARNING_EXPONENT

    @property
    def suspects(self) -> Tensor:
        """Places among ``examples`` of those that look mislabelled, the likeliest first."""
        own = self.probabilities.gather(1, self.labels[:, None])[:, 0]
        is_suspect = (own <= UNLIKELY) & (self.probabilities.amax(1) >= SURE) & (self.counts[self.labels] > 2)
        places = torch.nonzero(is_suspect)[:, 0]
        return places[own[places].argsort()]
