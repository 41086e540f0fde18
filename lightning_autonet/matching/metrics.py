"""Few-shot accuracy, with an interval that allows for how few classes it rests on."""

import torch
from scipy import stats
from torch import Tensor
from torchmetrics import Metric

from lightning_autonet.core.metrics import Z95, wilson

# A few classes say little about how much classes differ. So the estimate starts from this share of the largest
# possible variance, with the weight of this many classes.
PRIOR_VARIANCE, PRIOR_CLASSES = 0.12, 3


class EpisodeAccuracy(Metric):
    """Accuracy over episodes, with a 95% interval.

    Episodes reuse the same classes, so more episodes do not make up for few classes. If ``classes`` gives their number,
    ``update`` takes each query's guessed and true class, and the interval is for new classes of the same kind.
    Otherwise it takes labels within each episode, and the interval is only over episodes.
    """

    moments: Tensor  # the episodes' count, and the sum and the sum of squares of their accuracies
    asked: Tensor
    errors: Tensor

    def __init__(self, classes: int = 0, with_interval: bool = True) -> None:
        super().__init__()
        self.classes, self.with_interval = classes, with_interval
        for state, size in (("moments", 3), ("asked", classes), ("errors", classes)):
            # Under bf16-true the default type would stop counting at 256.
            self.add_state(state, torch.zeros(size, dtype=torch.float32), dist_reduce_fx="sum")

    def update(self, guesses: Tensor, truth: Tensor) -> None:
        """Both are [episodes, queries]."""
        is_wrong = (guesses != truth).float()
        accuracies = 1 - is_wrong.mean(1)
        self.moments += torch.stack([torch.ones_like(accuracies), accuracies, accuracies.square()]).sum(1)
        if self.classes:  # a mistake is charged to both of the classes that were confused
            self.asked.index_add_(0, truth.flatten(), torch.ones_like(is_wrong).flatten())
            self.errors.index_add_(0, torch.cat([truth, guesses]).flatten(), is_wrong.repeat(2, 1).flatten())

    def compute(self) -> dict[str, Tensor]:
        episodes, total, squares = self.moments.tolist()
        accuracy = total / episodes
        if not self.with_interval:
            return {"accuracy": self.moments.new_tensor(accuracy)}
        if self.classes:
            count = self._effective_count(accuracy)
        else:
            variance = max(0, squares - total**2 / episodes) / max(1, episodes - 1) / episodes
            count = accuracy * (1 - accuracy) / variance if variance > 1e-12 and 0 < accuracy < 1 else episodes
        scores = {"accuracy": accuracy, **wilson(accuracy, count)}
        return {name: self.moments.new_tensor(value) for name, value in scores.items()}

    def _effective_count(self, accuracy: float) -> float:
        """The number of independent right-or-wrong trials whose mean would vary as much."""
        classes, largest = int((self.asked > 0).sum()), accuracy * (1 - accuracy)
        share = PRIOR_VARIANCE
        if classes > 2 and largest > 0:
            residuals = (self.errors - 2 * (1 - accuracy) * self.asked) * classes / self.asked.sum()
            # A class's errors involve the others too, which hides a part of its own effect.
            variance = float(residuals.square().sum()) * (classes - 1) / (classes - 2) ** 2
            share = (PRIOR_CLASSES * share + (classes - 2) * variance / largest) / (PRIOR_CLASSES + classes - 2)
        return min(classes / share, float(self.asked.sum())) * (Z95 / stats.t.ppf(0.975, PRIOR_CLASSES + classes)) ** 2
